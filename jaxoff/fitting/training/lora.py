"""LoRA (Hu et al., 2021): a frozen layer x @ W gains scaling * x @ A @ B, and A and B are trained.

LoRA-GA starts from an A0 and a B0 that are not 0, and takes their product off W. A quantized W
cannot take that shift, so the adapter does, at twice the rank:

    A @ B - A0 @ B0 = [A - A0, A0] @ [B; B - B0]

In this form no two large terms cancel, so the adapter can be rounded to bf16.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np

from jaxoff.core.finetuning import Finetuning
from jaxoff.fitting.training.trainer import Trainable
from jaxoff.models.params import Params
from jaxoff.models.stage import factor_names
from jaxoff.runtime.walk import Chain

Adapters = dict[str, tuple[np.ndarray, np.ndarray]]  # by layer: A [in, rank] and B [rank, out]
Shapes = Mapping[str, tuple[int, ...]]  # by layer: its kernel's


def draw_adapters(shapes: Shapes, rank: int, seed: int) -> Adapters:
    """PEFT's start: A is uniform within 1 / sqrt(in), and B is 0."""
    generator = np.random.default_rng(seed)
    adapters = Adapters()
    for layer, (rows, columns) in shapes.items():
        a = generator.uniform(-1, 1, (rows, rank)) / math.sqrt(rows)
        adapters[layer] = a.astype(np.float32), np.zeros((rank, columns), np.float32)
    return adapters


class Factors(Trainable):
    """The A and B of all the adapted layers. The walks take no gradient of a kernel."""

    def __init__(self, base: Params, start: Adapters, settings: Finetuning) -> None:
        self._start = start
        self._settings = settings
        self.params = base.with_adapters(self.at(self.start()))
        self.wanted = by_factor(start).keys()

    def start(self) -> np.ndarray:
        return _joined(self._start)

    def install(self, chain: Chain, values: np.ndarray) -> None:
        chain.factors = by_factor(self.at(values, self._settings.scaling))

    def join(self, gradients: Mapping[str, np.ndarray]) -> np.ndarray:
        rank = self._settings.rank
        scaling = np.float32(self._settings.scaling)
        trained = Adapters()
        for layer, (a, b) in by_layer(gradients, self._start).items():
            # After LoRA-GA, A is the first half of its factor, and B is in both halves of its own.
            trained[layer] = a[:, :rank], scaling * b.reshape(-1, rank, b.shape[1]).sum(axis=0)
        return _joined(trained)

    def at(self, values: np.ndarray, scaling: float = 1) -> Adapters:
        """The adapters that go on the unchanged base, with `scaling` in B."""
        adapters = Adapters()
        for layer, (a0, b0) in self._start.items():
            a, b, values = np.split(values, [a0.size, a0.size + b0.size])
            a = a.reshape(a0.shape)
            b = b.reshape(b0.shape)
            if self._settings.from_gradients:
                a = np.hstack([a - a0, a0])
                b = np.vstack([b, b - b0])
            adapters[layer] = a, b * np.float32(scaling)
        return adapters


def by_factor(adapters: Adapters) -> dict[str, np.ndarray]:
    """Each A and B under its own name in the model."""
    factors: dict[str, np.ndarray] = {}
    for layer, pair in adapters.items():
        factors.update(zip(factor_names(layer), pair, strict=True))
    return factors


def by_layer(factors: Mapping[str, np.ndarray], layers: Collection[str]) -> Adapters:
    adapters = Adapters()
    for layer in layers:
        a, b = factor_names(layer)
        adapters[layer] = factors[a], factors[b]
    return adapters


def _joined(adapters: Adapters) -> np.ndarray:
    return np.concatenate([factor.ravel() for pair in adapters.values() for factor in pair])
