"""A user's stages as an `Architecture`.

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
from jaxoff.models.architecture import Architecture
from jaxoff.models.custom.sequential import Sequential
from jaxoff.models.names import Leaves, flatten, layer_of
from jaxoff.models.params import FLOATS
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint, Stage
from jaxoff.models.tasks import CausalLM
from jaxoff.quant.matmul import values_of
from jaxoff.quant.qarray import from_matrix, to_matrix

InputAxes = Mapping[str, tuple[int, ...]]  # of the kernels that are quantized, by the user's names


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


class Opaque(Architecture):
    model_type = family = "sequential"
    task = _Values()

    def __init__(self, description: Sequential, tree: Any, input_axes: InputAxes) -> None:
        self.text_config = {}
        self.config = {}
        self.tied = True
        # Both by our names.
        self.leaves = Leaves()
        self.own_names = dict[str, str]()
        self._tree = tree
        self._input_axes = input_axes
        self._uses = Counter(
            name for paths, _ in description.stages for name in _leaf_names(tree, paths)
        )
        self.token_stages = tuple(
            self._stage(f"stage{at}", *stage) for at, stage in enumerate(description.stages)
        )

    def _stage(self, prefix: str, paths: tuple[str, ...], function: Any) -> Stage:
        """What is neither quantized nor trained is a constant of the stage, as is all that stages
        share.
        """
        leaves, structure = jax.tree.flatten([_subtree(self._tree, path) for path in paths])
        slots = []
        constants = {}
        for index, (own_name, leaf) in enumerate(
            zip(_leaf_names(self._tree, paths), leaves, strict=True)
        ):
            kind = own_name.rpartition(".")[2]
            leaf = leaf if hasattr(leaf, "dtype") else jnp.asarray(leaf)
            axes = self._input_axes.get(own_name) if self._uses[own_name] == 1 else None
            fitted = axes or (
                kind in ("scale", "bias")
                and self._uses[own_name] == 1
                and leaf.dtype.name in FLOATS
            )
            name = f"{index}.{'kernel' if axes else kind if fitted else 'constant'}"
            value = to_matrix(leaf, axes) if axes else leaf
            slots.append(_Slot(name, value.shape, leaf.shape, axes))
            if fitted:
                self.leaves[f"{prefix}.{name}"] = value
                self.own_names[f"{prefix}.{name}"] = own_name
            else:
                constants[name] = value
        blueprint = _OpaqueBlueprint(function, structure, slots=tuple(slots))
        return Stage(", ".join(paths) or prefix, blueprint, prefix, constants=constants)

    def _describe(self) -> None:
        """The constructor has."""

    @property
    def tables(self) -> tuple[()]:
        return ()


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
