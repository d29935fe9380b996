"""E2E-QP (EfficientQAT's second phase): the codes stay frozen and packed, and the scales are trained."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxoff.algorithms.block_ap import FINAL_RATE
from jaxoff.core.config import Tuning
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.qarray import QArray


@jax.jit
def log_scale_gradient(gradient: jax.Array, kernel: QArray) -> jax.Array:
    """From the gradient of the dense matrix."""
    return kernel.grid.log_scale_gradient(kernel.parts, gradient)


class Scales:
    """All the layers' scales as one vector of log-ratios to where they began, with its optimizer."""

    def __init__(self, kernels: Mapping[str, QArray], tuning: Tuning, steps: int) -> None:
        self._kernels = kernels
        self._first = {name: fetch_whole(kernel.scales) for name, kernel in kernels.items()}
        ends = np.cumsum([kernel.scales.size for kernel in kernels.values()]).tolist()
        self._spans = {
            name: slice(end - kernels[name].scales.size, end) for name, end in zip(kernels, ends, strict=True)
        }
        self._settings = (tuning.lr, tuning.clip, steps)
        # At 70B this state is gigabytes, and its arithmetic is slight. It lives on the CPU.
        try:
            self._cpu = jax.local_devices(backend="cpu")[0]
        except RuntimeError:  # JAX_PLATFORMS leaves it out
            self._cpu = jax.local_devices()[0]
        logs = jax.device_put(np.zeros(ends[-1], np.float32), self._cpu)
        with jax.default_device(self._cpu):
            self.state = jax.device_put((logs, _optimizer(*self._settings).init(logs)), self._cpu)

    @property
    def logs(self) -> np.ndarray:
        return np.array(self.state[0])

    def step(self, gradients: Mapping[str, np.ndarray]) -> None:
        """`gradients` are those of `log_scale_gradient`."""
        flat = np.concatenate(
            [gradients[name].ravel() * kernel.grid.fineness for name, kernel in self._kernels.items()]
        )
        self.state = _step(self._settings, self.state, jax.device_put(flat, self._cpu))

    def restore(self, leaves: list[np.ndarray]) -> None:
        self.state = jax.device_put(jax.tree.unflatten(jax.tree.structure(self.state), leaves), self._cpu)

    def stored(self, logs: np.ndarray) -> dict[str, np.ndarray]:
        """Each layer's scales at `logs`, in the dtype that they are stored in."""
        scales = {}
        for name, kernel in self._kernels.items():
            first = self._first[name]
            with np.errstate(over="ignore", invalid="ignore"):  # a diverged state loses on held-out data
                ratios = np.exp(logs[self._spans[name]].reshape(first.shape) * kernel.grid.fineness)
                scales[name] = (first.astype(np.float32) * ratios).astype(first.dtype)
        return scales


def _optimizer(rate: float, clip: float, steps: int) -> optax.GradientTransformation:
    adam = optax.adam(optax.cosine_decay_schedule(rate, steps, FINAL_RATE), eps=1e-16)
    return optax.chain(optax.clip_by_global_norm(clip or float(jnp.finfo(jnp.float32).max)), adam)


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _step(settings: tuple[float, float, int], state: Any, gradient: jax.Array) -> Any:
    updates, moments = _optimizer(*settings).update(gradient, state[1])
    return optax.apply_updates(state[0], updates), moments
