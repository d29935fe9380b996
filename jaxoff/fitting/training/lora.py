"""LoRA (Hu et al., 2021): a frozen layer x @ W gains scaling * x @ A @ B, and AdamW trains A and B.

LoRA-GA starts from an A0 and a B0 that are not 0, and takes their product off W. A quantized W
cannot take that shift, so the adapter does, at twice the rank:

    A @ B - A0 @ B0 = [A - A0, A0] @ [B; B - B0]

In this form no two large terms cancel, so the adapter can be rounded to bf16.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxoff.core.finetuning import Finetuning

Adapters = dict[str, tuple[np.ndarray, np.ndarray]]  # by layer: A [in, rank] and B [rank, out]
Shapes = Mapping[str, tuple[int, ...]]  # by layer: its kernel's


def host_bytes(shapes: Shapes, settings: Finetuning) -> int:
    """The factors and Adam's two moments; what a walk reads and returns, and a step's or a save's
    copies of those.
    """
    return (
        4 * settings.rank * sum(map(sum, shapes.values())) * (16 if settings.from_gradients else 10)
    )


def draw_adapters(shapes: Shapes, rank: int, seed: int) -> Adapters:
    """PEFT's start: A is uniform within 1 / sqrt(in), and B is 0."""
    generator = np.random.default_rng(seed)

    def draw(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
        a = generator.uniform(-1, 1, (rows, rank)) / math.sqrt(rows)
        return a.astype(np.float32), np.zeros((rank, columns), np.float32)

    return {layer: draw(*shape) for layer, shape in shapes.items()}


def rate_at(settings: Finetuning, step: int, steps: int) -> float:
    """transformers' linear schedule. `step` counts from 0."""
    rising = int(settings.warmup * steps)
    return settings.peak_rate * (
        step / rising if step < rising else (steps - step) / (steps - rising)
    )


class Factors:
    """All the layers' A and B as one vector, with its optimizer."""

    def __init__(self, start: Adapters, settings: Finetuning, device: Any) -> None:
        self._settings = settings
        self._device = device
        self._shapes = {layer: (a.shape, b.shape) for layer, (a, b) in start.items()}
        self._start = start if settings.from_gradients else None
        values = jax.device_put(_join(start), device)
        optimizer = _optimizer(settings.clip, settings.weight_decay)
        with jax.default_device(device):
            self._state = jax.device_put((values, optimizer.init(values)), device)

    def adapters(self, scaling: float = 1) -> Adapters:
        """Those that go on the unchanged base, with `scaling` in B."""
        values = np.array(self._state[0])
        end = 0
        adapters = Adapters()
        for layer, shapes in self._shapes.items():
            a, b = (
                values[end : (end := end + math.prod(shape))].reshape(shape) for shape in shapes
            )
            if self._start is not None:
                a0, b0 = self._start[layer]
                a = np.hstack([a - a0, a0])
                b = np.vstack([b, b - b0])
            b *= np.float32(scaling)
            adapters[layer] = a, b
        return adapters

    def step(self, gradients: Adapters, rate: float) -> None:
        """`gradients` are those of `adapters(settings.scaling)`."""
        settings = self._settings
        rank = self._settings.rank

        def of_trained(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return a[:, :rank], np.float32(settings.scaling) * b.reshape(-1, rank, b.shape[1]).sum(
                axis=0
            )

        joined = _join({layer: of_trained(*gradients[layer]) for layer in self._shapes})
        inputs = jax.device_put((joined, np.float32(rate)), self._device)
        self._state = _step(settings.clip, settings.weight_decay, self._state, *inputs)

    def saved(self) -> list[np.ndarray]:
        return jax.device_get(jax.tree.leaves(self._state))

    def restore(self, saved: list[np.ndarray]) -> None:
        self._state = jax.device_put(
            jax.tree.unflatten(jax.tree.structure(self._state), saved), self._device
        )


def _join(adapters: Adapters) -> np.ndarray:
    return np.concatenate([factor.ravel() for pair in adapters.values() for factor in pair])


def _optimizer(clip: float, weight_decay: float) -> optax.GradientTransformation:
    """At a rate of 1."""
    clipping = optax.clip_by_global_norm(clip or float(jnp.finfo(jnp.float32).max))
    return optax.chain(clipping, optax.adamw(1.0, weight_decay=weight_decay))


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _step(
    clip: float, weight_decay: float, state: Any, gradient: jax.Array, rate: jax.Array
) -> Any:
    values, moments = state
    updates, moments = _optimizer(clip, weight_decay).update(gradient, moments, values)
    return values + rate * updates, moments
