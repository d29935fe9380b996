"""Encodings in which models are published. jaxoff reads them, as the full precision of a model, and
fits none.
"""

import jax
import jax.numpy as jnp

from jaxoff.quant.grids.base import Encoding, Parts
from jaxoff.quant.packing import packed_shape, unpack
from jaxoff.quant.small_floats import decode_e2m1, decode_e4m3


class PublishedEncoding(Encoding):
    """Small floats under scales. The last group of rows may be short."""

    @property
    def columns_per_scale(self) -> int:
        return 1

    def values(self, codes: jax.Array) -> jax.Array:
        return decode_e4m3(codes)

    def part_shapes(self, rows: int, columns: int) -> Parts:
        scales = -(-rows // (self.group_size or rows)), -(-columns // self.columns_per_scale)
        codes = packed_shape(rows, columns, self.bits)
        return {"codes": codes, "scales": jax.ShapeDtypeStruct(scales, jnp.dtype(self.scale_dtype))}

    def decode(self, parts: Parts, rows: int) -> jax.Array:
        values = self.values(unpack(parts["codes"], self.bits, rows))
        scales = (
            parts["scales"]
            .astype(jnp.float32)
            .repeat(self.columns_per_scale, 1)[:, : values.shape[1]]
        )
        return values * scales.repeat(self.group_size or rows, 0)[:rows]

    def __str__(self) -> str:
        return f"{self.kind.removeprefix('published_')}, as published"


class FP8(PublishedEncoding):
    kind = "published_fp8"


class BlockFP8(PublishedEncoding):
    """A scale for each square block."""

    kind = "published_block_fp8"

    @property
    def columns_per_scale(self) -> int:
        return self.group_size or 1


class MXFP4(PublishedEncoding):
    kind = "published_mxfp4"

    def values(self, codes: jax.Array) -> jax.Array:
        return decode_e2m1(codes)
