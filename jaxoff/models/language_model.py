"""A whole model of a built-in family as one ordinary NNX module."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.core.errors import JaxoffError
from jaxoff.models.names import flatten
from jaxoff.quant.qarray import is_quantized


class Quantized(nnx.Variable):
    """Holds a `QArray`. It is no `nnx.Param`, so `nnx.grad` and optimizers pass it by."""


class _Level(nnx.Module):
    def __init__(self, tree: Mapping[str, Any]) -> None:
        for name, child in tree.items():
            if isinstance(child, Mapping):
                setattr(self, name, _Level(child))
            else:
                setattr(self, name, (Quantized if is_quantized(child) else nnx.Param)(jax.tree.map(jnp.asarray, child)))

    def __getitem__(self, block: int) -> Any:
        return vars(self)[str(block)]


class LanguageModel(_Level):
    """Dense or quantized `Params` on the device, under Hugging Face's names: `model.model.layers[0].mlp`.

    Calling it gives logits, as `jaxoff.apply` does. `jaxoff.Params(nnx.state(model), config)` is the way back.
    """

    def __init__(self, params: Any) -> None:
        if not hasattr(params, "architecture"):
            raise JaxoffError(f"params is a {type(params).__name__}; expected Params, as from jaxoff.load.")
        super().__init__(params)
        self.architecture = nnx.static(params.architecture)

    def __call__(self, input_ids: Any, attention_mask: Any = None, decoder_input_ids: Any = None) -> jax.Array:
        """Each argument is [batch, length]."""
        given = {"input_ids": input_ids, "attention_mask": attention_mask, "decoder_input_ids": decoder_input_ids}
        batch = {name: jnp.asarray(value) for name, value in given.items() if value is not None}
        for name, value in batch.items():
            if value.ndim != 2:
                raise JaxoffError(f"{name} has shape {value.shape}; expected [batch, length] for each input.")
        return self.architecture.logits(flatten(nnx.state(self)), batch)
