"""A block that is called as in transformers, on a hidden state."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxoff.core.errors import JaxoffError
from jaxoff.models.modules.containers import attributes_named
from jaxoff.models.modules.experts import run_experts
from jaxoff.models.parts.layers import DEFERRED, Flow
from jaxoff.models.parts.layout import check_layout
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
            paths[child] = stage.borrowed.get(name, f"{stage.prefix}.{name}").removesuffix(
                name.removeprefix(child)
            )
    return paths


def borrowed_children(stage: Stage) -> dict[str, str]:
    """Each module that all blocks of a stack share -> the attribute under which one of them holds
    it.
    """
    paths = child_paths(stage)
    return {
        child: paths[child].rpartition(".")[2]
        for child in (name.partition(".")[0] for name in stage.borrowed)
    }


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
        children |= {
            name: self._borrow(name, held, others.pop(name, None)) for name, held in self._borrowed
        }
        block = with_children(self._blueprint, children)
        shared = others.pop(SHARED, {})
        if experts := self._blueprint.experts:
            vars(block)["run_experts"] = lambda *routed: run_experts(
                experts, block.part(experts.module), *routed
            )
        flow = _first_flow(
            jnp.asarray(hidden_states, jnp.float32), attention_mask, position_ids, block.spec.width
        )
        flow |= _take_needs(block.needs, others, shared)
        result = block(flow)
        shared.update({name: value for name, value in result.items() if name not in flow})
        return result["hidden"]

    def _borrow(self, keyword: str, attribute: str, given: Any) -> Any:
        for table in [given] if given is not None else attributes_named(self, attribute):
            return table
        raise JaxoffError(
            f"This block reads the {attribute} of the first one. Pass that module as {keyword}=."
        )


def _first_flow(hidden: jax.Array, mask: Any, positions: Any, width: int) -> Flow:
    if hidden.ndim != 3 or hidden.shape[2] != width:
        raise JaxoffError(
            f"hidden_states has shape {hidden.shape}; expected [batch, length, {width}]."
        )
    batch, length = shape = hidden.shape[:2]
    per_token = partial(_per_token, shape=shape)
    flow = {"hidden": hidden, "mask": per_token("attention_mask", mask, np.ones(shape, bool)) != 0}
    flow["positions"] = per_token(
        "position_ids", positions, np.arange(length, dtype=np.int32)[None]
    )
    return flow | ({"lengths": np.full(batch, length, np.int32)} if mask is None else {})


def _per_token(name: str, given: Any, default: Any, shape: tuple[int, ...]) -> jax.Array:
    value = jnp.asarray(default if given is None else given)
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
    flow = {
        entry: others.get(KEYWORDS[entry]) if entry in KEYWORDS else shared.get(entry)
        for entry in needs
    }
    for entry in (entry for entry in needs if flow[entry] is None and entry != "memory_mask"):
        source = KEYWORDS.get(entry, f"{SHARED}[{entry!r}], which an earlier block leaves there")
        raise JaxoffError(f"This block needs {source}.")
    if "memory" in flow:
        flow["memory"] = memory = jnp.asarray(flow["memory"], jnp.float32)
        shape = memory.shape[:2]
        flow["memory_mask"] = (
            _per_token(KEYWORDS["memory_mask"], flow["memory_mask"], np.ones(shape, bool), shape)
            != 0
        )
    return flow
