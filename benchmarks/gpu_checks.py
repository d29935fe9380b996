"""Each fused path against the plain one in float32, on the device at hand. Part of `gpu.py`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxoff
from jaxoff.core.compute import Compute
from jaxoff.models.parts.attention import Attention
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.matmul import matmul
from jaxoff.quant.qarray import round_to_nearest
from jaxoff.quant.symmetric import invert

MOST_ERROR = 0.03  # bf16's is about a tenth of this, and a wrong mask's or code's near 1
Errors = Iterator[tuple[str, float]]
_RANDOM = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return _RANDOM.standard_normal(shape, np.float32)


def distance(fused: Any, plain: Any, inputs: list[np.ndarray], cotangent: np.ndarray) -> float:
    """The worst among two functions' results and gradients, relative to the plain one's."""

    def with_gradients(function: Any, inputs: Any, cotangent: Any) -> list[jax.Array]:
        result, pull_back = jax.vjp(function, *inputs)
        return [result, *pull_back(cotangent)]

    ours = jax.jit(partial(with_gradients, fused))(inputs, cotangent)
    with jax.default_matmul_precision("highest"):
        theirs = jax.jit(partial(with_gradients, plain))(inputs, cotangent)
    pairs = zip(jax.device_get(ours), jax.device_get(theirs), strict=True)
    return float(
        np.max([np.linalg.norm(own - other) / np.linalg.norm(other) for own, other in pairs])
    )


def attention_errors(compute: Compute, length: int) -> Errors:
    lengths = np.array([length, length // 2 + 1], np.int32)
    window = length // 4
    mask = np.arange(length) < lengths[:, None]
    qkv = [normal(2, length, heads, 128) for heads in (8, 2, 2)]
    real = mask[..., None]  # a query that is padding may get anything
    kinds = {"causal": (True, None), "window": (True, window), "both ways": (False, None)}
    kernels = {"chunks": {"mask": mask}} | (
        {"cuDNN": {"mask": mask, "lengths": lengths}} if compute.has_cudnn else {}
    )

    def plain(causal: bool, window: int | None, *qkv: jax.Array) -> jax.Array:
        visible = mask[:, None, None] | np.eye(length, dtype=bool) * causal
        options = {
            "mask": visible,
            "is_causal": causal,
            "local_window_size": window and (window - 1, 0),
        }
        return jnp.where(
            real, jax.nn.dot_product_attention(*qkv, **options).reshape(2, length, -1), 0
        )

    def fused(causal: bool, window: int | None, flow: dict[str, Any], *qkv: jax.Array) -> jax.Array:
        return jnp.where(
            real, Attention(compute, 128**-0.5, causal, window=window)(flow, None, *qkv), 0
        )

    for kernel, flow in kernels.items():
        for kind, settings in kinds.items():
            error = distance(
                partial(fused, *settings, flow),
                partial(plain, *settings),
                qkv,
                normal(2, length, 8 * 128),
            )
            yield f"attention, {kernel}, {kind}", error


def matmul_errors(compute: Compute, width: int) -> Errors:
    for bits, tokens in ((3, 1), (4, 2), (8, 1), (4, 64)):
        packed = round_to_nearest(normal(width, width), IntGrid(bits, 128, bits == 8, "bfloat16"))
        fused = partial(matmul, weight=packed, compute=compute)
        plain = packed.dequantize().__rmatmul__
        yield (
            f"matmul, {bits} bits, {tokens} x",
            distance(fused, plain, [normal(tokens, width)], normal(tokens, width)),
        )


def inverse_error(width: int) -> float:
    matrix = np.eye(width) + 2 * np.corrcoef(normal(width, 64))
    return float(
        np.abs(
            np.asarray(jax.jit(invert)(matrix.astype(np.float32))) @ matrix - np.eye(width)
        ).max()
    )


def decoding_error(params: jaxoff.Params, prompt: np.ndarray, written: np.ndarray) -> float:
    """How far the greedy loop's tokens fall short of the best ones by a plain pass, in the logits'
    deviations.
    """
    with jax.default_matmul_precision("highest"):
        logits = np.asarray(jaxoff.apply(params, np.r_[prompt, written]))[len(prompt) - 1 : -1]
    return float(
        (logits.max(axis=1) - logits[np.arange(len(written)), written]).mean() / logits.std()
    )
