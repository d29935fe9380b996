"""What E2E-QP, EfficientQAT's second phase, trains: the scales. The codes stay packed."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.fitting.training.trainer import Trainable
from jaxoff.models.params import Params, checked_leaves
from jaxoff.parallel.moves import fetch_whole
from jaxoff.parallel.submesh import host_device
from jaxoff.quant.grids.base import Grid, Parts
from jaxoff.quant.matmul import Weight
from jaxoff.quant.qarray import QArray, is_quantized
from jaxoff.runtime.walk import Chain


class Scales(Trainable):
    """The scales of all the blocks' layers, as the logs of their ratios to where they began."""

    def __init__(self, params: Params) -> None:
        self.params = params
        self._grids: dict[str, Grid] = {}
        self._first: dict[str, Parts] = {}
        for name, leaf in checked_leaves(params).items():
            if is_quantized(leaf) and name not in params.chain.all_tables:
                parts = leaf.grid.proportional_parts
                self._grids[name] = leaf.grid
                self._first[name] = {part: fetch_whole(leaf.parts[part]) for part in parts}
        self.wanted = self._grids.keys()
        self._ends = np.cumsum([parts["scales"].size for parts in self._first.values()])

    def start(self) -> np.ndarray:
        return np.zeros(self._ends[-1], np.float32)

    def install(self, chain: Chain, values: np.ndarray) -> None:
        chain.scales = self.at(values)

    def reduce(self, gradient: jax.Array, weight: Weight) -> jax.Array:
        return log_scale_gradient(gradient, weight)

    def join(self, gradients: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate(
            [gradients[name].ravel() * grid.fineness for name, grid in self._grids.items()]
        )

    def at(self, values: np.ndarray) -> dict[str, Parts]:
        """By kernel, its scales at these values, in the dtype that they are stored in."""
        scales = {}
        for name, logs in zip(self._first, np.split(values, self._ends[:-1]), strict=True):
            first = self._first[name]
            inputs = jax.device_put((first, logs.reshape(first["scales"].shape)), host_device())
            scales[name] = jax.device_get(_scales_at(self._grids[name], *inputs))
        return scales


@jax.jit
def log_scale_gradient(gradient: jax.Array, kernel: QArray) -> jax.Array:
    """`gradient` is that of the kernel's dense matrix."""
    return kernel.grid.log_scale_gradient(kernel.parts, gradient)


@partial(jax.jit, static_argnums=0)
def _scales_at(grid: Grid, first: Parts, logs: jax.Array) -> Parts:
    return grid.multiply_scales(first, jnp.exp(logs * grid.fineness))
