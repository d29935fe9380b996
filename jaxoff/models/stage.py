"""A stage: one link of the chain `embed -> block x N -> norm`, described without its weights."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jaxoff.core.compute import Compute
from jaxoff.models.names import Leaves, flatten, refill
from jaxoff.models.parts.layers import Constant, add_adapter
from jaxoff.models.parts.sublayer import Axis, Block, Sublayer


@dataclass(frozen=True)
class Blueprint:
    """All that is static about a stage. Stages with equal blueprints share their compiled functions."""

    module: Callable[..., nnx.Module]  # called with (spec, rngs)
    spec: Hashable
    part: int | None = None  # of a block that is cut: the one sublayer that it runs
    adapted: tuple[tuple[str, int], ...] = ()  # the layers that have a frozen adapter, with its rank
    compute: Compute = Block.compute  # a walk sets these two; see `Block`
    interleaved: int = 1

    @property
    def abstract(self) -> Any:
        """The module, with shapes for weights."""
        return _abstract(self.module, self.spec, self.adapted)

    @property
    def is_block(self) -> bool:
        return isinstance(self.abstract, Block)

    @property
    def sublayers(self) -> tuple[Sublayer, ...]:
        """For their names. To run them, take those of a bound module."""
        sublayers = self.abstract.sublayers() if self.is_block else ()
        return sublayers if self.part is None else sublayers[self.part : self.part + 1]

    @property
    def layers(self) -> tuple[str, ...]:
        """Those that can be quantized, in order of use."""
        return tuple(layer for sublayer in self.sublayers for layer in sublayer.layers)

    @property
    def attentions(self) -> int:
        return sum(sublayer.attends for sublayer in self.sublayers)

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        return _shapes(self)

    @property
    def axes(self) -> Mapping[str, tuple[Axis | None, ...]]:
        """Of the weights that have a logical axis."""
        return _axes(self)

    def bind(self, weights: Mapping[str, Any]) -> Any:
        """The module around `weights`, which go by their names within it."""
        graph, state = nnx.split(self.abstract)
        module = nnx.merge(graph, refill(state, flatten(state) | dict(weights)))
        module.compute, module.interleaved = self.compute, self.interleaved
        return module if self.part is None else module.sublayers()[self.part]

    def adapted_kernel(self, weights: Mapping[str, Any], name: str) -> Any:
        a, b = (weights.get(name.replace(".kernel", f".lora_{letter}")) for letter in "ab")
        return weights[name] if a is None or b is None else add_adapter(weights[name], a, b)


@cache
def _abstract(module_class: Any, spec: Hashable, adapted: tuple[tuple[str, int], ...]) -> Any:
    def build() -> nnx.Module:
        module = module_class(spec, nnx.Rngs(0))
        for layer, rank in ((module.part(name), rank) for name, rank in adapted):
            layer.lora_a = Constant(jnp.zeros((layer.in_features, rank)))
            layer.lora_b = Constant(jnp.zeros((rank, layer.out_features)))
        return module

    return nnx.eval_shape(build)


@cache
def _shapes(blueprint: Blueprint) -> dict[str, tuple[int, ...]]:
    sublayers = () if blueprint.part is None else enumerate(blueprint.abstract.sublayers())
    foreign = tuple(f"{name}." for index, sublayer in sublayers if index != blueprint.part for name in sublayer.parts)
    leaves = flatten(nnx.state(blueprint.abstract))
    return {name: leaf.shape for name, leaf in leaves.items() if not name.startswith(foreign)}


@cache
def _axes(blueprint: Blueprint) -> dict[str, tuple[Axis | None, ...]]:
    axes: dict[str, tuple[Axis | None, ...]] = {}
    if table := getattr(blueprint.module, "token_table", None):
        axes[table] = (Axis("vocabulary", blueprint.shapes[table][0]), None)
    for name, (rows, columns) in (item for sublayer in blueprint.sublayers for item in sublayer.axes.items()):
        own = {"kernel": (rows, columns), "bias": (columns,), "lora_a": (rows, None), "lora_b": (None, columns)}
        axes |= {f"{name}.{leaf}": pair for leaf, pair in own.items()}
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
        return type(self.blueprint.abstract).__name__

    def cut(self) -> list["Stage"]:
        """A block as one stage for each sublayer. Any other stage as it is."""
        parts = range(len(self.blueprint.sublayers))
        return [replace(self, blueprint=replace(self.blueprint, part=part)) for part in parts] or [self]

    def weights(self, leaves: Mapping[str, Any]) -> Leaves:
        """What `blueprint.bind` takes, out of the model's leaves."""
        return {name: leaves[source] for name, source in self.sources.items()} | dict(self.constants)
