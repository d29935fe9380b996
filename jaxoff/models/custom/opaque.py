"""A user's stages as a `StageChain`.

They have no sublayers, so their layer problems are found by tracing them. Inside a walk their
kernels are [in, out] matrices like any others, under names of our own. Their flow has a "value",
which the user's stages pass on, and a "mask", [batch], which is false on rows that fill up a batch.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxoff.core.errors import JaxoffError
from jaxoff.models.chain import StageChain
from jaxoff.models.custom.sequential import Sequential
from jaxoff.models.names import Leaves, flatten, layer_of
from jaxoff.models.params import FLOATS
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint, Stage
from jaxoff.models.tasks import CausalLM
from jaxoff.quant.matmul import values_of
from jaxoff.quant.qarray import from_matrix, is_quantized, to_matrix

InputAxes = Mapping[str, tuple[int, ...]]  # of the kernels that are quantized, by the user's names
_CONSTANT = "constant"


class _Slot(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in the walk
    own_shape: tuple[int, ...]
    input_axes: tuple[int, ...] | None


@dataclass(frozen=True)
class _OpaqueBlueprint(Blueprint):
    """`module` is the user's function, and `spec` the structure of its subtrees."""

    slots: tuple[_Slot, ...] = ()

    @property
    def is_block(self) -> bool:
        return any(slot.input_axes for slot in self.slots)

    @property
    def sublayers(self) -> tuple[()]:
        return ()

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(layer_of(slot.name) for slot in self.slots if slot.input_axes)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {slot.name: slot.shape for slot in self.slots}

    @property
    def axes(self) -> dict[str, Any]:
        return {}

    def bind(self, weights: Mapping[str, Any]) -> Callable[[Flow], Flow]:
        leaves = (
            from_matrix(values_of(weights[name]), shape, axes).astype(jnp.float32)
            if axes
            else weights[name]
            for name, _, shape, axes in self.slots
        )
        subtrees = jax.tree.unflatten(self.spec, leaves)
        return lambda flow: flow | {"value": self.module(*subtrees, flow["value"])}


class _Values(CausalLM):
    def first_flow(self, batch: Mapping[str, Any]) -> Flow:
        return dict(batch)


class OwnModel(NamedTuple):
    """Both tables go by our names, and hold the leaves that are quantized or trained."""

    chain: StageChain
    leaves: Leaves
    own_names: dict[str, str]


def own_model(description: Sequential, tree: Any, input_axes: InputAxes) -> OwnModel:
    """What is neither quantized nor trained is a constant of its stage, as is all that stages
    share.
    """
    uses = Counter(name for paths, _ in description.stages for name in _leaf_names(tree, paths))
    stages = []
    fitted = Leaves()
    own_names = {}
    for at, (paths, function) in enumerate(description.stages):
        prefix = f"stage{at}"
        subtrees = [_subtree(tree, path) for path in paths]
        leaves, structure = jax.tree.flatten(subtrees, is_leaf=is_quantized)
        named_leaves = zip(_leaf_names(tree, paths), leaves, strict=True)
        slots = []
        constants = {}
        for index, (own_name, leaf) in enumerate(named_leaves):
            if not hasattr(leaf, "dtype"):
                leaf = jnp.asarray(leaf)
            kind = _CONSTANT
            if uses[own_name] == 1:
                kind = _kind_of(own_name, leaf, input_axes)
            axes = input_axes[own_name] if kind == "kernel" else None
            value = to_matrix(leaf, axes) if axes else leaf
            name = f"{index}.{kind}"
            slots.append(_Slot(name, value.shape, leaf.shape, axes))
            if kind == _CONSTANT:
                constants[name] = value
            else:
                fitted[f"{prefix}.{name}"] = value
                own_names[f"{prefix}.{name}"] = own_name
        blueprint = _OpaqueBlueprint(function, structure, slots=tuple(slots))
        stages.append(Stage(", ".join(paths) or prefix, blueprint, prefix, constants=constants))
    return OwnModel(StageChain("sequential", _Values(), tuple(stages)), fitted, own_names)


def _kind_of(own_name: str, leaf: Any, input_axes: InputAxes) -> str:
    """The last part of our name for a leaf that only one stage reads."""
    if input_axes.get(own_name):
        return "kernel"
    kind = own_name.rpartition(".")[2]
    if kind in ("scale", "bias") and leaf.dtype.name in FLOATS:
        return kind
    return _CONSTANT


def as_tokens(flow: Flow) -> Flow:
    """Any flow with "hidden", [batch, tokens, width], and its "mask"."""
    if "value" not in flow:
        return flow
    value = flow["value"][0] if isinstance(flow["value"], tuple) else flow["value"]
    hidden = value.astype(jnp.float32).reshape(
        len(value), -1, value.shape[-1] if value.ndim > 1 else 1
    )
    return {"hidden": hidden, "mask": jnp.broadcast_to(flow["mask"][:, None], hidden.shape[:2])}


def _leaf_names(tree: Any, paths: tuple[str, ...]) -> list[str]:
    return [
        ".".join(filter(None, (path, name)))
        for path in paths
        for name in flatten(_subtree(tree, path))
    ]


def _subtree(tree: Any, path: str) -> Any:
    for key in filter(None, path.split(".")):
        tree = tree._asdict() if key in getattr(tree, "_fields", ()) else tree
        pairs = (
            tree.items()
            if isinstance(tree, Mapping)
            else enumerate(tree if isinstance(tree, list | tuple) else ())
        )
        children = {str(name): child for name, child in pairs}
        if key not in children:
            raise JaxoffError(
                f"A stage's path is {path!r}, but where {key!r} should be, the params have "
                f"{list(children)}."
            )
        tree = children[key]
    return tree
