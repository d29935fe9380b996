"""Plain rounding as an ordinary JAX function: `fake_quant`, and `quantize` under a caller's
transformation.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.core.checks import check_kind
from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.fitting.tables import clipped_latent
from jaxoff.jobs.arguments import as_params
from jaxoff.models.custom.nnx_layers import rebuild, state_of
from jaxoff.models.families.gpt2 import is_flax_gpt2, with_flipped_kernels
from jaxoff.models.names import flatten, refill
from jaxoff.planning.kernel_choice import Kernel, custom_kernels, family_kernels, is_custom_model
from jaxoff.quant.grids.base import Grid, Latent
from jaxoff.quant.qarray import (
    QArray,
    from_matrix,
    is_quantized,
    pack_latent,
    plain_latent,
    to_matrix,
)
from jaxoff.quant.rounding import straight_through

Tree = TypeVar("Tree")


def fake_quant(params: Tree, cfg: Config | None = None) -> Tree:
    """`dequantize(quantize(params, cfg))` by the method "rtn", with gradients that pass straight
    through the rounding.

    For quantization-aware training: call it inside your loss. Of `cfg`, only the grid's settings
    and the rules count.
    """
    check_kind("cfg", cfg, Config, optional=True)
    cfg = replace(cfg or Config(), method="rtn")
    if cfg.activation_bits:
        raise JaxoffError(
            "activation_bits is given, and fake_quant returns plain arrays, which round no "
            "activations."
        )
    if not isinstance(params, nnx.Module):
        return _map_kernels(_round_straight_through, params, cfg)
    graph, state = nnx.split(params)
    rounded = _map_kernels(_round_straight_through, state, cfg)
    return nnx.merge(
        graph,
        jax.tree.map(
            _keep_unchanged, state, rounded, is_leaf=lambda x: isinstance(x, nnx.Variable)
        ),
    )


def _keep_unchanged(variable: Any, rounded: Any) -> Any:
    """The module's own variables, so that a call still updates its batch statistics and advances
    its random keys.
    """
    return (
        variable
        if all(map(operator.is_, jax.tree.leaves(variable), jax.tree.leaves(rounded)))
        else rounded
    )


def quantize_traced(params: Tree, cfg: Config) -> Tree:
    if cfg.chosen_method != "rtn":
        raise JaxoffError(
            f"The method {cfg.chosen_method!r} runs the model on data, and cannot be traced by "
            "jit, vmap, grad or "
            'eval_shape. Call quantize outside them, or give method="rtn".'
        )
    quantized = _map_kernels(_round, state_of(params), cfg)
    grids = (leaf.grid for leaf in flatten(quantized).values() if is_quantized(leaf))
    if not is_custom_model(params, cfg) and (
        grid := next((x for x in grids if type(x).fuse is not Grid.fuse), None)
    ):
        raise JaxoffError(
            f"Layers on the grid {grid.kind} are joined for servers on the host. Quantize outside "
            "jit."
        )
    return rebuild(params, flatten(quantized))


def _map_kernels(function: Callable[[jax.Array, Kernel], Any], params: Tree, cfg: Config) -> Tree:
    if cfg.allocates or cfg.measures_peaks or cfg.chosen_epochs:
        raise JaxoffError(
            "A size, E2E-QP and the scales of activations or of a KV cache are all measured on "
            "data, which only quantize does, outside jit, vmap and grad. Give bits or a grid, "
            "and rules."
        )
    if is_custom_model(params, cfg):
        leaves = flatten(params)
        kernels = custom_kernels(params, cfg)
        is_flipped = False
    else:
        source = as_params(params, cfg)
        leaves = flatten(source)
        kernels = family_kernels(source, cfg)
        is_flipped = is_flax_gpt2(flatten(params))
    leaves |= {
        name: function(jnp.asarray(leaves[name], jnp.float32), kernel)
        for name, kernel in kernels.items()
    }
    return refill(params, with_flipped_kernels(leaves) if is_flipped else leaves)


def _latent_of(weights: jax.Array, kernel: Kernel) -> Latent:
    matrix = jax.lax.stop_gradient(to_matrix(weights, kernel.axes.inputs))
    if kernel.is_table:
        return clipped_latent(matrix, kernel.grid)
    return plain_latent(matrix, kernel.grid)


@jax.jit(static_argnums=1)
def _round(weights: jax.Array, kernel: Kernel) -> QArray:
    return kernel.from_matrix(pack_latent(_latent_of(weights, kernel), kernel.grid))


@jax.jit(static_argnums=1)
def _round_straight_through(weights: jax.Array, kernel: Kernel) -> jax.Array:
    rounded = kernel.grid.fake_quant(_latent_of(weights, kernel))
    return straight_through(weights, from_matrix(rounded, kernel.shape, kernel.axes.inputs))
