"""A user's own optimizer and loss for Block-AP: checked early, and named for the journal."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxoff.core.config import Training
from jaxoff.core.errors import JaxoffError


def describe_training(training: Training, width: int) -> dict[str, Any]:
    """The settings as JSON values.

    A function goes by a digest of its traced code, so that changed code is another job.
    """
    described = training.settings()
    token = jax.ShapeDtypeStruct((width,), jnp.float32)
    matrix = jax.ShapeDtypeStruct((2, 2), jnp.float32)

    def step(variables: Any) -> Any:
        return training.optimizer.update(variables, training.optimizer.init(variables), variables)

    if callable(loss := training.loss):
        gradient = jax.value_and_grad(lambda *pair: jnp.mean(loss(*pair)))
        described["loss"] = _digest(
            f"The loss failed on an output and a target of shape ({width},)", gradient, token, token
        )
    if training.optimizer is not None:
        kinds = {"weight": ("kernels", "vectors"), "quant": ("scales", "zeros")}
        variables = {
            rate: {name: {"layer": matrix} for name in names} for rate, names in kinds.items()
        }
        described["optimizer"] = _digest(
            "The optimizer failed on gradients, its state and params", step, variables
        )
    return described


def _digest(failure: str, function: Callable[..., Any], *arguments: Any) -> str:
    try:
        return hashlib.sha256(jax.jit(function).lower(*arguments).as_text().encode()).hexdigest()
    except Exception as error:  # it is the user's code
        raise JaxoffError(f"{failure}: {error}") from error
