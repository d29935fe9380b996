"""A grid of which jaxoff knows nothing passes through every method and store: uneven points, scales
in two levels.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from flax import serialization

import jaxoff
from jaxoff import JaxoffError
from jaxoff.planning import layer_grids
from jaxoff.quant.grids import GRIDS
from jaxoff.quant.grids.base import Grid, Groups, Latent, expand_groups
from jaxoff.quant.packing import pack, packed_rows, unpack
from jaxoff.quant.rounding import straight_through
from tests.tiny import (
    TOKENS,
    VOCABULARY,
    assert_same_leaves,
    assert_same_logits,
    config,
    quantized,
    rounded,
)

POINTS = np.array([-4, -2.4, -1.3, -0.4, 0.4, 1.3, 2.4, 4], np.float32)
SETTINGS = {"bits": 3, "symmetric": True, "format": "dense"}


class Uneven(Grid):
    """Each column has a float scale, and each group a 6-bit multiple of it."""

    kind = "uneven"

    def part_shapes(self, rows, columns):
        return {
            "codes": jax.ShapeDtypeStruct((packed_rows(rows, 3), columns), jnp.uint32),
            "scales": jax.ShapeDtypeStruct((1, columns), jnp.float32),
            "multiples": jax.ShapeDtypeStruct((self.group_count(rows), columns), jnp.uint8),
        }

    def cover(self, weight):
        return Groups(self.storable_scale(jnp.abs(self.split_groups(weight)).max(axis=1) / 4), None)

    def search(self, weight, importance):
        return self.project(weight, self.cover(weight), importance)[1]

    def project(self, weight, groups, importance):
        points = jnp.asarray(POINTS)[self._codes(Latent.of(weight, groups))]
        fit, norm = (
            self.split_groups(importance[:, None] * points * x).sum(axis=1)
            for x in (weight, points)
        )
        scale = self.storable_scale(fit / norm)
        return points * expand_groups(scale, len(weight)), Groups(scale, None)

    def storable_scale(self, scale):
        unit, multiples = self._two_levels(scale)
        return straight_through(scale, unit * multiples)

    def fake_quant(self, latent):
        points = straight_through(latent.steps, jnp.asarray(POINTS)[self._codes(latent)])
        return points * expand_groups(self.storable_scale(latent.groups.scale), len(points))

    def encode(self, latent):
        unit, multiples = self._two_levels(latent.groups.scale)
        return {
            "codes": pack(self._codes(latent), 3),
            "scales": unit,
            "multiples": multiples.astype(jnp.uint8),
        }

    def decode(self, parts, rows):
        points = jnp.asarray(POINTS)[unpack(parts["codes"], 3, rows)]
        return points * expand_groups(parts["scales"] * parts["multiples"], rows)

    def _codes(self, latent):
        return jnp.abs(latent.steps[..., None] - POINTS).argmin(axis=-1)

    def _two_levels(self, scale):
        unit = scale.max(axis=0, keepdims=True) / 63
        return unit, jnp.maximum(jnp.round(scale / unit), 1)


@pytest.fixture(autouse=True)
def _chosen(monkeypatch):
    monkeypatch.setitem(GRIDS, Uneven.kind, Uneven)
    monkeypatch.setattr(layer_grids, "IntGrid", Uneven)


def test_every_method_fits_it_and_every_store_holds_it(tmp_path, llama):
    data = np.random.default_rng(1).integers(3, VOCABULARY, TOKENS.shape)
    # Read back from the journal.
    plain, fitted = rounded(llama, **SETTINGS), quantized(llama, **SETTINGS, data=data)
    assert (
        jaxoff.evaluate(fitted, TOKENS, reference=llama).kl
        < 0.9 * jaxoff.evaluate(plain, TOKENS, reference=llama).kl
    )
    tuned = jaxoff.tune(plain, config(tuning=jaxoff.Tuning(lr=5e-3)), llama).report.tuned
    assert tuned.loss_after < tuned.loss_before

    kernel = fitted["model"]["layers"]["0"]["mlp"]["up_proj"]["kernel"]
    assert (kernel.kind, kernel.nbytes) == ("uneven", 64 * 96 * 3 // 8 + 96 * 4 + 2 * 96)
    assert_same_leaves(jaxoff.load(jaxoff.save(fitted, tmp_path / "saved")), fitted)
    assert_same_leaves(
        serialization.from_bytes(dict(plain), serialization.to_bytes(dict(fitted))), dict(fitted)
    )
    dense = jaxoff.export(fitted, tmp_path / "dense", "dense")
    assert_same_logits(fitted, transformers.AutoModelForCausalLM.from_pretrained(dense))


def test_a_format_for_integers_refuses_it(llama):
    with pytest.raises(JaxoffError, match="cannot hold the grid 'uneven'"):
        rounded(llama, bits=3, format="compressed-tensors")
