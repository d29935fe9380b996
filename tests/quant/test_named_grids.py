"""Every grid that `Config(grid=...)` names, by the same properties."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxoff.core.recipes import GRID_NAMES
from jaxoff.formats.gguf.blocks import (
    READ_TYPES,
    from_blocks,
    ggml_type,
    grid_of_type,
    row_bytes,
    to_blocks,
)
from jaxoff.formats.gguf.recipes import RELATIVE_ERRORS
from jaxoff.quant import small_floats
from jaxoff.quant.grids import GRIDS
from jaxoff.quant.grids.base import Latent
from jaxoff.quant.grids.codebook import CodebookGrid
from jaxoff.quant.grids.mlx import Affine
from jaxoff.quant.qarray import QArray, round_to_nearest
from tests.tiny import case

ROWS, ORDINARY = 512, 24
RNG = np.random.default_rng(0)
RAMP, SPIKE = (
    np.linspace(1, 2, ROWS),
    np.where(np.arange(ROWS) == 5, 300, 0.02) * RNG.normal(size=ROWS),
)
ODD = np.stack([0 * RAMP, 0 * RAMP + 0.3, 0 * RAMP - 0.3, RAMP, -RAMP, 1e-9 * RAMP, SPIKE], axis=1)
WEIGHT = np.hstack([0.05 * RNG.standard_t(8, (ROWS, ORDINARY)), ODD]).astype(np.float32)
X = RNG.normal(size=ROWS).astype(np.float32)
NAMED = {name: GRIDS[name].standard() for name in GRID_NAMES[1:]}
NAMED["fp8 in blocks"] = replace(NAMED["fp8"], group_size=128)
NAMED["mlx_nvfp4"] = GRIDS["mlx_nvfp4"].standard()
NAMED |= {f"affine {bits}": Affine(bits, 64, False, "bfloat16") for bits in (2, 8)}
every_grid = pytest.mark.parametrize("grid", NAMED.values(), ids=NAMED)


@cache
def fitted(grid):
    """One compilation for all the tests of a grid."""

    def fit(weight):
        importance = jnp.ones(ROWS)
        projected, groups = grid.project(weight, grid.search(weight, importance), importance)
        latent = Latent.of(projected, groups)
        parts = grid.encode(latent)
        return {
            "parts": parts,
            "projected": projected,
            "trained": grid.fake_quant(latent),
            "stored": grid.decode(parts, ROWS),
            "plain": round_to_nearest(weight, grid).dequantize(),
            "doubled": grid.decode(parts | grid.multiply_scales(parts, jnp.float32(2)), ROWS),
        }

    return jax.device_get(jax.jit(fit)(WEIGHT))


def error_of(values, columns=slice(ORDINARY)):
    return ((values - WEIGHT)[:, columns] ** 2).sum(axis=0)


@every_grid
def test_what_is_fitted_and_trained_is_what_is_stored(grid):
    result = fitted(grid)
    np.testing.assert_array_equal(result["trained"], result["stored"])
    np.testing.assert_array_equal(result["projected"], result["stored"])
    assert QArray.on_grid(result["parts"], WEIGHT.shape, grid).is_well_formed()


@every_grid
def test_a_search_beats_plain_rounding_and_odd_columns_survive_both(grid):
    result = fitted(grid)
    if grid == NAMED["fp8 in blocks"]:  # A block has one scale, so there is nothing to search.
        np.testing.assert_array_equal(result["stored"], result["plain"])
    else:
        assert error_of(result["stored"]).sum() < 0.98 * error_of(result["plain"]).sum()
    # A codebook has few entries with a large point, and may have no zero to stand beside a spike.
    share = 0.6 if isinstance(grid, CodebookGrid) else 0.15
    for values in (result["stored"], result["plain"]):
        errors = error_of(values, slice(ORDINARY, None))
        assert (errors <= share * (ODD**2).sum(axis=0) + 1e-7).all()


@pytest.mark.parametrize("name", ["iq1_s", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"])
def test_the_short_search_of_a_codebook_is_nearly_as_good_as_trying_all_entries(name):
    grid = NAMED[name]
    book = grid.book
    entries = np.asarray(book.values(book.word_of(jnp.arange(2**grid.index_bits)[None])))[0]
    noise = np.random.default_rng(0).normal(size=(book.run, 4000)) * grid.typical_point
    runs = np.hstack([entries, noise if min(book.levels) < 0 else np.abs(noise)]).astype("float32")
    nearest = jax.jit(lambda runs: book.values(book.nearest(runs, jnp.ones((1, book.run, 1)))))
    errors = ((np.asarray(nearest(runs[None]))[0] - runs) ** 2).sum(axis=0)
    least = ((runs[:, :, None] - entries[:, None]) ** 2).sum(axis=0).min(axis=1)
    assert not errors[: entries.shape[1]].any()
    assert errors.sum() < 1.04 * least.sum()


@every_grid
def test_tuned_scales_multiply_the_weights(grid):
    result = fitted(grid)
    np.testing.assert_array_equal(result["doubled"], 2 * result["stored"])


# One function multiplies them all. These have offsets, groups shorter than a run of codes, a table
# of points, and a scale for each channel.
@pytest.mark.parametrize(
    "name",
    [
        case(name, in_ci=name in ("q4_k", "q3_k", "nf4", "fp8"))
        for name, grid in NAMED.items()
        if not isinstance(grid, CodebookGrid)
    ],
)
def test_a_packed_product_is_that_of_the_weights(name):
    grid = NAMED[name]
    result = fitted(grid)
    multiply = jax.jit(grid.multiply, static_argnums=2)
    for on_cpu in (True, False):
        product = multiply(X, result["parts"], on_cpu)
        np.testing.assert_allclose(product, X @ result["stored"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", READ_TYPES)
def test_the_gguf_package_reads_our_blocks_and_we_read_any(name):
    import gguf

    grid, kind = grid_of_type(name), gguf.GGMLQuantizationType[name]
    kernel = QArray.on_grid(fitted(grid)["parts"], WEIGHT.shape, grid)
    blocks = to_blocks("layer", kernel)
    assert (ggml_type(grid), blocks.shape[1]) == (name, row_bytes(grid, ROWS))
    np.testing.assert_array_equal(gguf.dequantize(blocks, kind).T, fitted(grid)["stored"])

    noise = np.random.default_rng(1).integers(0, 256, blocks.shape, np.uint8)
    read = from_blocks(name, noise)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(noise, kind).T
    ordinary = (np.abs(expected) > 1e-30) & (np.abs(expected) < 1e30)  # XLA flushes subnormals
    assert ordinary.mean() > 0.5
    np.testing.assert_array_equal(np.asarray(read.dequantize())[ordinary], expected[ordinary])
    if grid.kind != "int":  # whose writer refuses the NaNs among these scales
        np.testing.assert_array_equal(to_blocks("layer", read), noise)


def test_the_types_errors_are_as_the_allocation_takes_them():
    errors = {
        name: error_of(fitted(grid_of_type(name))["stored"]).sum()
        for name in (*RELATIVE_ERRORS, "Q4_0")
    }
    for name, taken in RELATIVE_ERRORS.items():
        # The solve gains less on a codebook than on other grids, and the table allows for that.
        allowance = 1.12 if isinstance(grid_of_type(name), CodebookGrid) else 1
        assert allowance * errors[name] / errors["Q4_0"] == pytest.approx(taken, rel=0.1), name


@pytest.mark.parametrize(
    ("name", "dtype"), [("e2m1", ml_dtypes.float4_e2m1fn), ("e4m3", ml_dtypes.float8_e4m3fn)]
)
def test_small_floats_are_numpys(name, dtype):
    nearest, encode, decode = (
        jax.jit(getattr(small_floats, f"{verb}_{name}")) for verb in ("round", "encode", "decode")
    )
    most = float(ml_dtypes.finfo(dtype).max)
    values = np.concatenate(
        [np.arange(-32, 33) / 4, RNG.normal(size=999) * np.logspace(-4, 3, 999)]
    ).astype(np.float32)
    expected = values.clip(-most, most).astype(dtype)
    np.testing.assert_array_equal(nearest(values), expected.astype(np.float32))
    np.testing.assert_array_equal(decode(expected.view(np.uint8)), expected.astype(np.float32))
    np.testing.assert_array_equal(
        decode(encode(nearest(values)).astype(jnp.uint8)), expected.astype(np.float32)
    )
