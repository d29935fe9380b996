"""A grid of which jaxoff knows nothing, with uneven points and scales in two levels.

It is only registered, and then reaches every source of layers, every method and every store.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from flax import serialization

import jaxoff
from jaxoff import Architecture, Config, JaxoffError, QArray
from jaxoff.core.events import BlockFitted
from jaxoff.core.recipes import GRID_NAMES
from jaxoff.models.names import flatten
from jaxoff.quant.grids import GRIDS, register_grid
from jaxoff.quant.grids.base import Grid, Groups, Latent, expand_groups
from jaxoff.quant.packing import pack, packed_rows, unpack
from jaxoff.quant.rounding import straight_through
from tests.tiny import SQUARE, TOKENS, Crash, assert_same_leaves, assert_same_logits, save_tiny

POINTS = np.array([-4, -2.4, -1.3, -0.4, 0.4, 1.3, 2.4, 4], np.float32)
TABLES = ("model.embed_tokens.embedding", "lm_head.kernel")


class Toy(Grid):
    """Each column has a float scale, and each group a 6-bit multiple of it."""

    kind = "toy"
    standard_fields = (3, 32, True, "float32")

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


@pytest.fixture(scope="module", autouse=True)
def _registered():
    register_grid(Toy)


def solved_and_rounded(source, **settings):
    """The solve is stopped after its first block, which it then takes from its journal."""
    fitted = []

    def stop_once(event):
        if isinstance(event, BlockFitted):
            fitted.append(event.name)
            if len(fitted) == 1:
                raise Crash

    cfg = Config(grid="toy", method="solve", on_event=stop_once, **settings)
    with pytest.raises(Crash):
        jaxoff.quantize(source, cfg)
    solved = jaxoff.quantize(source, cfg)
    assert fitted == [block.name for block in jaxoff.report(solved).blocks]
    return solved, jaxoff.quantize(source, Config(grid="toy", method="rtn", **settings))


def gain_in(part, solved, rounded, source):
    """The KL of the solved leaves with `part` in their names, over that of the rounded ones."""

    def kl_of(params):
        leaves = {name: leaf for name, leaf in flatten(params).items() if part in name}
        packed = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, QArray)}
        assert {leaf.kind for leaf in packed.values()} == {"toy"}
        dense = {name: np.asarray(leaf.dequantize()) for name, leaf in packed.items()}
        return jaxoff.evaluate(source.with_leaves(dense), TOKENS, reference=source).kl

    return kl_of(solved) / kl_of(rounded)


def test_dense_layers_and_tables_take_it_through_every_method_and_store(tmp_path):
    source = jaxoff.load(save_tiny(tmp_path / "source", "llama", **SQUARE))
    settings = {"rules": [(table, {"grid": "toy"}) for table in TABLES], "data": TOKENS}
    solved, rounded = solved_and_rounded(source, **settings)
    for part in (".layers.", *TABLES):
        assert gain_in(part, solved, rounded, source) < 0.9, part
    trained = jaxoff.quantize(source, Config(grid="toy", method="block_ap", **settings))
    assert gain_in(".layers.", trained, rounded, source) < 0.9
    tuning = Config(data=TOKENS, tuning=jaxoff.Tuning(lr=5e-3))
    tuned = jaxoff.tune(rounded, tuning, source).report.tuned
    assert tuned.loss_after < tuned.loss_before

    kernel = flatten(solved)["model.layers.0.mlp.up_proj.kernel"]
    assert kernel.nbytes == 64 * 64 * 3 // 8 + 64 * 4 + 2 * 64
    assert_same_leaves(jaxoff.load(jaxoff.save(solved, tmp_path / "saved")), solved)
    restored = serialization.from_bytes(dict(rounded), serialization.to_bytes(dict(solved)))
    assert_same_leaves(restored, dict(solved))
    dense = jaxoff.export(solved, tmp_path / "dense")
    assert_same_logits(solved, transformers.AutoModelForCausalLM.from_pretrained(dense))


def test_routed_experts_take_it(tmp_path):
    source = jaxoff.load(save_tiny(tmp_path / "source", "mixtral", **SQUARE))
    solved, rounded = solved_and_rounded(source, data=TOKENS, rules=[("*.self_attn.*", "skip")])
    assert gain_in(".experts.", solved, rounded, source) < 0.9
    assert_same_leaves(jaxoff.load(jaxoff.save(solved, tmp_path / "saved")), solved)


def test_a_users_own_model_takes_it(tmp_path):
    def layer(weights, x):
        return jnp.tanh(x @ weights["kernel"])

    def run(params):
        return layer(params["second"], layer(params["first"], inputs))

    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((64, 8, 8), np.float32) @ rng.standard_normal((8, 64), np.float32)
    source = {
        name: {"kernel": rng.standard_normal((64, 64), np.float32) / 16}
        for name in ("first", "second")
    }
    model = Architecture.sequential([("first", layer), ("second", layer)])
    solved, rounded = solved_and_rounded(source, model=model, data=inputs)
    assert solved["first"]["kernel"].kind == "toy"
    solved_error, rounded_error = (
        jnp.mean((run(each) - run(source)) ** 2) for each in (solved, rounded)
    )
    assert solved_error < 0.5 * rounded_error
    assert_same_leaves(jaxoff.load(jaxoff.save(solved, tmp_path / "saved"), like=source), solved)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grid": "toy", "format": "compressed-tensors"}, "cannot hold the grid 'toy'"),
        ({"grid": "toy", "bits": 4}, "bits is 4, and the grid toy has 3"),
        ({"rules": [(TABLES[1], {"grid": "fp8"})]}, "cannot hold a quantized embedding or head"),
        ({"rules": [(TABLES[1], {"group_size": 32})]}, "or bits or a grid"),
    ],
)
def test_what_does_not_go_with_a_grid_is_refused(llama, settings, message):
    with pytest.raises(JaxoffError, match=message):
        jaxoff.plan(llama, Config(**settings))


def test_a_built_in_grid_cannot_be_replaced():
    with pytest.raises(JaxoffError, match="kind is 'int'; expected a name that no built-in"):
        register_grid(type("Other", (Toy,), {"kind": "int"}))


def test_the_names_that_are_read_without_jax_are_those_of_the_classes():
    assert sorted(GRID_NAMES) == sorted(
        name for name, kind in GRIDS.items() if issubclass(kind, Grid) and "mlx_" not in name
    )
