"""The quantized layers of a job, as far as it has come."""

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp

from jaxoff.parallel.moves import to_numpy
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import QArray, round_to_nearest
from jaxoff_torch.engine.checkpoint import Matrix
from jaxoff_torch.engine.layers import Layer
from jaxoff_torch.engine.weights import Weights


class Kernels:
    """A layer that is needed before it is solved is plainly rounded, and stays so.

    That way the quantized stream only ever sees the weights that are exported.

    Attributes:
        finished: by the layer's name, [in, out], on the host or mapped.
    """

    def __init__(
        self, weights: Weights, layers: Iterable[Layer], grids: Mapping[str, Grid]
    ) -> None:
        self._weights = weights
        self.layers = {layer.matrix: layer for layer in layers}
        self.grids = grids
        self.finished: dict[str, QArray] = {}

    def __contains__(self, matrix: Matrix) -> bool:
        return matrix in self.layers

    def of(self, layer: Layer) -> QArray:
        if layer.name not in self.finished:
            rounded = round_to_nearest(self.exact(layer), self.grids[layer.name])
            self.finished[layer.name] = to_numpy(rounded)
        return self.finished[layer.name]

    def as_stored(self, matrix: Matrix) -> QArray:
        layer = self.layers[matrix]
        return self.of(layer).T if layer.inputs_last else self.of(layer)

    def exact(self, layer: Layer) -> jax.Array:
        """[in, out], on the device."""
        return self._weights.exact(layer.matrix, layer.inputs_last, jnp.float32)
