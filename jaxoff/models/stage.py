"""A stage: one link of the chain `embed -> block x N -> norm`, described without its weights."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.models.names import Leaves, flatten, refill
from jaxoff.models.parts.block import Axis, Block, Sublayer
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import dense, is_quantized

INTERLEAVED = ":interleaved"
_ACTIVATION_BITS = ":activation_bits"


@jax.tree_util.register_static
@dataclass(frozen=True)
class Setting:
    """How a block is to use its weights. It travels among them, so that the two cannot part, and is not traced."""

    value: int


def activation_settings(grids: Mapping[str, Grid]) -> Leaves:
    """`grids` go by the kernels' names."""
    return {
        name + _ACTIVATION_BITS: Setting(grid.activation_bits) for name, grid in grids.items() if grid.activation_bits
    }


def unpacked(weights: Leaves) -> Leaves:
    """Dense weights, which still say whose inputs are quantized."""
    return dense(weights) | activation_settings(grids_in(weights))


def grids_in(weights: Leaves) -> dict[str, Grid]:
    return {name: leaf.grid for name, leaf in weights.items() if is_quantized(leaf)}


@dataclass(frozen=True)
class Blueprint:
    """A module's class and sizes. Stages with equal blueprints share their compiled functions."""

    module: Callable[..., nnx.Module]  # called with (spec, rngs)
    spec: Hashable
    part: int | None = None  # of a block that is cut: the one sublayer that it runs

    @property
    def is_block(self) -> bool:
        return isinstance(_abstract(self), Block)

    @property
    def sublayers(self) -> tuple[Sublayer, ...]:
        """For their names. To run them, take those of a bound module."""
        sublayers = _abstract(self).sublayers() if self.is_block else ()
        return sublayers if self.part is None else sublayers[self.part : self.part + 1]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: leaf.shape for name, leaf in _abstract_leaves(self).items()}

    @property
    def axes(self) -> Mapping[str, tuple[Axis | None, ...]]:
        """Of the weights that have a logical axis."""
        return _axes(self)

    def bind(self, weights: Mapping[str, Any]) -> Any:
        """The module, around dense `weights` keyed by their names within it."""
        graph, state = nnx.split(_abstract(self))
        adapted = {name: adapted_weight(weights, name) for name in self.shapes}
        module = nnx.merge(graph, refill(state, flatten(state) | adapted))
        if INTERLEAVED in weights:
            module.interleaved = weights[INTERLEAVED].value
        for name in (name for name in weights if name.endswith(_ACTIVATION_BITS)):
            module.part(name.removesuffix(f".kernel{_ACTIVATION_BITS}")).activation_bits = weights[name].value
        return module if self.part is None else partial(module.through, module.sublayers()[self.part])


def adapted_weight(weights: Mapping[str, jax.Array], name: str) -> jax.Array:
    """The weight, plus the low-rank adapter that `weights` may hold for it."""
    if f"{name}:a" not in weights:
        return weights[name]
    return weights[name] + jnp.matmul(weights[f"{name}:a"], weights[f"{name}:b"], precision="highest")


@cache
def _abstract(blueprint: Blueprint) -> Any:
    return nnx.eval_shape(lambda: blueprint.module(blueprint.spec, nnx.Rngs(0)))


@cache
def _abstract_leaves(blueprint: Blueprint) -> Leaves:
    leaves = flatten(nnx.state(_abstract(blueprint)))
    if blueprint.part is None:
        return leaves
    others = (sublayer for index, sublayer in enumerate(_abstract(blueprint).sublayers()) if index != blueprint.part)
    foreign = tuple(f"{name}." for sublayer in others for name in (sublayer.norm, *sublayer.linears))
    return {name: leaf for name, leaf in leaves.items() if not name.startswith(foreign)}


@cache
def _axes(blueprint: Blueprint) -> dict[str, tuple[Axis | None, ...]]:
    axes: dict[str, tuple[Axis | None, ...]] = {}
    if table := getattr(blueprint.module, "token_table", None):
        axes[table] = (Axis("vocabulary", blueprint.shapes[table][0]), None)
    for sublayer in blueprint.sublayers:
        *inputs, (output, rows) = zip(sublayer.linears, sublayer.axes, strict=True)
        axes[f"{output}.kernel"] = (rows, None)
        for name, columns in inputs:
            axes |= {f"{name}.kernel": (None, columns), f"{name}.bias": (columns,)}
    return axes


@dataclass(frozen=True, eq=False)
class Stage:
    """A blueprint, and where in the model's tree its weights are.

    A weight is at `prefix.name`, unless it is `borrowed` from elsewhere in the tree. Fitting leaves borrowed
    weights alone, since other stages use them too.
    """

    name: str
    blueprint: Blueprint
    prefix: str
    borrowed: Mapping[str, str] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)

    @property
    def token_table(self) -> str | None:
        """A weight that the module uses only to look up the flow's tokens."""
        return getattr(self.blueprint.module, "token_table", None)

    @property
    def own(self) -> dict[str, str]:
        """Name in the module -> name in the model."""
        names = (name for name in self.blueprint.shapes if name not in {**self.borrowed, **self.constants})
        return {name: f"{self.prefix}.{name}" for name in names}

    @property
    def sources(self) -> dict[str, str]:
        return self.own | dict(self.borrowed)

    @property
    def kind(self) -> str:
        """The name of its module's class, which is Hugging Face's for a block."""
        return type(_abstract(self.blueprint)).__name__

    def cut(self) -> list["Stage"]:
        """A block as one stage for each sublayer. Any other stage as it is."""
        parts = range(len(self.blueprint.sublayers))
        return [replace(self, blueprint=replace(self.blueprint, part=part)) for part in parts] or [self]

    def weights(self, leaves: Mapping[str, Any]) -> Leaves:
        """What `blueprint.bind` takes, out of the model's leaves."""
        return {name: leaves[source] for name, source in self.sources.items()} | dict(self.constants)
