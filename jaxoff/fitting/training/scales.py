"""E2E-QP (EfficientQAT's second phase): the codes stay frozen and packed, and the scales are
trained.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxoff.core.config import Tuning
from jaxoff.fitting.block_ap import FINAL_RATE
from jaxoff.quant.grids.base import Grid, Parts
from jaxoff.quant.qarray import QArray


def state_bytes(scales: int) -> int:
    """The scales, the best ones so far, and Adam's two moments, in float32."""
    return 4 * scales * 4


@jax.jit
def log_scale_gradient(gradient: jax.Array, kernel: QArray) -> jax.Array:
    """From the gradient of the dense matrix."""
    return kernel.grid.log_scale_gradient(kernel.parts, gradient)


class Scales:
    """All the layers' scales as one vector of log-ratios to where they began, with
    its optimizer.
    """

    def __init__(
        self, first: Mapping[str, tuple[Parts, Grid]], tuning: Tuning, steps: int, device: Any
    ) -> None:
        """`first` has each layer's `proportional_parts` and grid."""
        self._first = first
        self._device = device
        self._settings = (tuning.lr, tuning.clip, steps)
        self._ends = np.cumsum([parts["scales"].size for parts, _ in first.values()])
        logs = jax.device_put(np.zeros(self._ends[-1], np.float32), device)
        with jax.default_device(device):
            self.state = jax.device_put((logs, _optimizer(*self._settings).init(logs)), device)

    @property
    def logs(self) -> np.ndarray:
        return np.array(self.state[0])

    def step(self, gradients: Mapping[str, np.ndarray]) -> None:
        """`gradients` are those of `log_scale_gradient`."""
        flat = np.concatenate(
            [gradients[name].ravel() * grid.fineness for name, (_, grid) in self._first.items()]
        )
        self.state = _step(self._settings, self.state, jax.device_put(flat, self._device))

    def restore(self, leaves: list[np.ndarray]) -> None:
        self.state = jax.device_put(
            jax.tree.unflatten(jax.tree.structure(self.state), leaves), self._device
        )

    def scales_at(self, logs: np.ndarray) -> dict[str, Parts]:
        """Each layer's scales at `logs`, in the dtype that they are stored in."""
        scales = {}
        for (name, (first, grid)), own in zip(
            self._first.items(), np.split(logs, self._ends[:-1]), strict=True
        ):
            inputs = jax.device_put((first, own.reshape(first["scales"].shape)), self._device)
            scales[name] = jax.device_get(_scales_at(grid, *inputs))
        return scales


@partial(jax.jit, static_argnums=0)
def _scales_at(grid: Grid, first: Parts, logs: jax.Array) -> Parts:
    return grid.multiply_scales(first, jnp.exp(logs * grid.fineness))


def _optimizer(rate: float, clip: float, steps: int) -> optax.GradientTransformation:
    adam = optax.adam(optax.cosine_decay_schedule(rate, steps, FINAL_RATE), eps=1e-16)
    return optax.chain(optax.clip_by_global_norm(clip or float(jnp.finfo(jnp.float32).max)), adam)


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _step(settings: tuple[float, float, int], state: Any, gradient: jax.Array) -> Any:
    updates, moments = _optimizer(*settings).update(gradient, state[1])
    return optax.apply_updates(state[0], updates), moments
