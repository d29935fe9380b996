"""A block that is called as in transformers, on a hidden state."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxoff.core.errors import JaxoffError
from jaxoff.models.parts.layers import DEFERRED, Flow
from jaxoff.models.parts.layout import attributes_named, check_layout
from jaxoff.models.stage import Blueprint, Stage

# The keyword by which a block takes an entry of the flow. Entries that pass between blocks are in
# `SHARED`.
KEYWORDS = {
    "memory": "encoder_hidden_states",
    "memory_mask": "encoder_attention_mask",
    "per_layer": "per_layer_inputs",
}
SHARED = "shared_kv_states"


def with_children(blueprint: Blueprint, children: Mapping[str, Any]) -> Any:
    """The stage's module as a walk has it, but around the very modules that the user holds.

    It is for one call.
    """
    module = object.__new__(type(blueprint.abstract))
    vars(module).update(vars(blueprint.abstract) | dict(children), compute=DEFERRED)
    return module


def child_paths(stage: Stage) -> dict[str, str]:
    """Each attribute of the stage's module that holds weights -> its path in the model."""
    paths = {}
    for name in stage.blueprint.shapes:
        if name not in stage.constants:
            child = name.partition(".")[0]
            path = stage.borrowed.get(name, f"{stage.prefix}.{name}")
            paths[child] = path.removesuffix(name.removeprefix(child))
    return paths


def borrowed_children(stage: Stage) -> dict[str, str]:
    """Each module that all blocks of a stack share -> the attribute under which one holds it."""
    paths = child_paths(stage)
    children = (name.partition(".")[0] for name in stage.borrowed)
    return {child: paths[child].rpartition(".")[2] for child in children}


class TransformerBlock(nnx.Module):
    """Its children have Hugging Face's names. Its formula is that of the family's `Block`."""

    def __init__(self, stage: Stage) -> None:
        self._blueprint = stage.blueprint
        self._borrowed = tuple(borrowed_children(stage).items())
        self._children = tuple(
            child for child in child_paths(stage) if child not in dict(self._borrowed)
        )
        # Static, so that `nnx.state` holds only the weights.
        self._constants = tuple(
            (name, value.item()) for name, value in stage.constants.items() if not value.ndim
        )

    def __call__(
        self,
        hidden_states: Any,
        attention_mask: Any = None,
        position_ids: Any = None,
        **others: Any,
    ) -> jax.Array:
        """[batch, length, width] -> the same. The mask and RoPE's positions are [batch, length].

        `others` are what the model passes to the blocks of T5 and Gemma 4.
        """
        check_layout(self)
        children = {name: getattr(self, name) for name in self._children}
        children |= {name: np.array(value, np.int32) for name, value in self._constants}
        for keyword, attribute in self._borrowed:
            children[keyword] = others.pop(keyword, None)
            if children[keyword] is None:
                children[keyword] = self._own_table(keyword, attribute)
        block = with_children(self._blueprint, children)
        shared = others.pop(SHARED, {})
        hidden = jnp.asarray(hidden_states, jnp.float32)
        flow = _first_flow(hidden, attention_mask, position_ids, block.spec.width)
        flow |= _take_needs(block.needs, others, shared)
        result = block(flow)
        shared.update({name: value for name, value in result.items() if name not in flow})
        return result["hidden"]

    def _own_table(self, keyword: str, attribute: str) -> nnx.Module:
        if tables := attributes_named(self, attribute):
            return tables[0]
        raise JaxoffError(
            f"This block reads the {attribute} of the first one. Pass that module as {keyword}=."
        )


def _first_flow(hidden: jax.Array, mask: Any, positions: Any, width: int) -> Flow:
    if hidden.ndim != 3 or hidden.shape[2] != width:
        raise JaxoffError(
            f"hidden_states has shape {hidden.shape}; expected [batch, length, {width}]."
        )
    batch, length, _ = hidden.shape
    if positions is None:
        positions = np.arange(length, dtype=np.int32)[None]
    flow: Flow = {
        "hidden": hidden,
        "mask": _as_mask("attention_mask", mask, (batch, length)),
        "positions": _per_token("position_ids", positions, (batch, length)),
    }
    if mask is None:
        flow["lengths"] = np.full(batch, length, np.int32)
    return flow


def _as_mask(name: str, given: Any, shape: tuple[int, ...]) -> jax.Array:
    if given is None:
        return jnp.ones(shape, bool)
    return _per_token(name, given, shape) != 0


def _per_token(name: str, given: Any, shape: tuple[int, ...]) -> jax.Array:
    value = jnp.asarray(given)
    if value.shape not in (shape, (1, shape[1])):
        raise JaxoffError(
            f"{name} has shape {value.shape}; expected [batch, length], which is {shape}."
        )
    return jnp.broadcast_to(value, shape)


def _take_needs(
    needs: tuple[str, ...], others: Mapping[str, Any], shared: Mapping[str, Any]
) -> Flow:
    """The entries of the flow that the block reads beside the usual ones."""
    if unused := others.keys() - {KEYWORDS.get(entry) for entry in needs}:
        raise JaxoffError(f"This block takes no {min(unused)}.")
    flow = Flow()
    for entry in needs:
        if entry in KEYWORDS:
            source = KEYWORDS[entry]
            flow[entry] = others.get(source)
        else:
            source = f"{SHARED}[{entry!r}], which an earlier block leaves there"
            flow[entry] = shared.get(entry)
        if flow[entry] is None and entry != "memory_mask":
            raise JaxoffError(f"This block needs {source}.")
    if "memory" in flow:
        flow["memory"] = jnp.asarray(flow["memory"], jnp.float32)
        shape = flow["memory"].shape[:2]
        flow["memory_mask"] = _as_mask(KEYWORDS["memory_mask"], flow["memory_mask"], shape)
    return flow
