"""A stage: one link of the chain `embed -> block x N -> norm`, described without its weights."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxoff.core.compute import Compute
from jaxoff.models.names import Leaves, flatten, kernel_of, layer_of, refill
from jaxoff.models.parts.experts import ExpertsSpec, RoutedExperts
from jaxoff.models.parts.layers import Constant, add_adapter
from jaxoff.models.parts.sublayer import Axis, Block, Sublayer

FIRST_EXPERT = "first_expert"  # among a bank's weights. It is traced, so that banks compile once.


@dataclass(frozen=True)
class Blueprint:
    """All that is static about a stage.

    Stages with equal blueprints share their compiled functions.
    """

    module: Callable[..., nnx.Module]  # called with (spec, rngs)
    spec: Hashable
    part: int | None = None  # of a block that is cut: the one sublayer that it runs
    adapted: tuple[tuple[str, int], ...] = ()  # the layers that have an adapter, with its rank
    compute: Compute = Block.compute  # a walk sets these two; see `Block`
    interleaved: int = 1
    bank: int | None = None  # of a part that is routed experts: how many of them it holds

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
        """Those that can be quantized, in order of use, but for the routed experts'."""
        return tuple(layer for sublayer in self.sublayers for layer in sublayer.layers)

    @property
    def experts(self) -> ExpertsSpec | None:
        return next((each.spec for each in self.sublayers if isinstance(each, RoutedExperts)), None)

    @property
    def stacked(self) -> tuple[str, ...]:
        """The weights that have a leading axis of experts."""
        experts = self.experts
        return (
            ()
            if experts is None
            else tuple(name for name in self.shapes if name.startswith(f"{experts.module}."))
        )

    @property
    def kernels(self) -> tuple[str, ...]:
        """All that can be quantized."""
        return tuple(
            kernel_of(layer)
            for layer in (*self.layers, *(self.experts.layers if self.experts else ()))
        )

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
        module = nnx.merge(graph, refill(state, flatten(state) | stack_experts(weights)))
        module.compute = self.compute
        module.interleaved = self.interleaved
        if self.part is None:
            return module
        sublayer = module.sublayers()[self.part]
        return sublayer if self.bank is None else replace(sublayer, first=weights[FIRST_EXPERT])

    def adapted_kernel(self, weights: Mapping[str, Any], name: str) -> Any:
        a, b = map(weights.get, factor_names(layer_of(name)))
        return weights[name] if a is None or b is None else add_adapter(weights[name], a, b)


def factor_names(layer: str) -> tuple[str, str]:
    """Of its adapter's A and B."""
    return f"{layer}.lora_a", f"{layer}.lora_b"


def stack_experts(weights: Mapping[str, Any]) -> Leaves:
    """A tuple of leaves, one for each expert, becomes one leaf.

    A `QArray` then has the leading axis on its parts.
    """

    def stack(*parts: Any) -> Any:
        return (np if all(isinstance(part, np.ndarray) for part in parts) else jnp).stack(parts)

    return {
        name: jax.tree.map(stack, *leaf) if type(leaf) is tuple else leaf
        for name, leaf in weights.items()
    }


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
    foreign = tuple(
        f"{name}."
        for index, sublayer in sublayers
        if index != blueprint.part
        for name in sublayer.parts
    )
    leaves = flatten(nnx.state(blueprint.abstract))
    shapes = {
        name: leaf.shape for name, leaf in leaves.items() if not f"{name}.".startswith(foreign)
    }
    if blueprint.bank is None or blueprint.experts is None:
        return shapes
    stack = f"{blueprint.experts.module}."
    return {
        name: (blueprint.bank, *shape[1:])
        for name, shape in shapes.items()
        if name.startswith(stack)
    }


@cache
def _axes(blueprint: Blueprint) -> dict[str, tuple[Axis | None, ...]]:
    axes: dict[str, tuple[Axis | None, ...]] = {}
    if table := getattr(blueprint.module, "token_table", None):
        axes[table] = (Axis("vocabulary", blueprint.shapes[table][0]), None)
    for name, (rows, columns) in (
        item for sublayer in blueprint.sublayers for item in sublayer.axes.items()
    ):
        own = {
            "kernel": (rows, columns),
            "bias": (columns,),
            "lora_a": (rows, None),
            "lora_b": (None, columns),
        }
        axes |= {f"{name}.{leaf}": pair for leaf, pair in own.items()}
    return axes | {
        name: (Axis("experts", blueprint.shapes[name][0]),) for name in blueprint.stacked
    }


@dataclass(frozen=True, eq=False)
class Stage:
    """A blueprint, and where in the model's tree its weights are.

    A weight is at `prefix.name`, unless it is `borrowed` from elsewhere in the tree. Fitting leaves
    borrowed weights alone, since other stages use them too.
    """

    name: str
    blueprint: Blueprint
    prefix: str
    borrowed: Mapping[str, str] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    first_expert: int = 0  # of a bank

    @property
    def token_table(self) -> str | None:
        """A weight that the module uses only to look up the flow's tokens."""
        return getattr(self.blueprint.module, "token_table", None)

    @property
    def own(self) -> dict[str, str]:
        """Name in the module -> name in the model, of all but the stacks."""
        others = {*self.borrowed, *self.constants, *self.blueprint.stacked}
        return {
            name: f"{self.prefix}.{name}" for name in self.blueprint.shapes if name not in others
        }

    @cached_property
    def stacks(self) -> dict[str, tuple[str, ...]]:
        """Name in the module -> each expert's name in the model."""
        if (experts := self.blueprint.experts) is None:
            return {}
        numbers = range(
            self.first_expert, self.first_expert + (self.blueprint.bank or experts.count)
        )
        return {
            name: tuple(f"{self.prefix}.{experts.of_expert(name, number)}" for number in numbers)
            for name in self.blueprint.stacked
        }

    @cached_property
    def factors(self) -> dict[str, str]:
        """Name in the module -> name in the model, of its adapters' A and B, which are among the
        constants.
        """
        names = (name for layer in self.blueprint.layers for name in factor_names(layer))
        return {name: f"{self.prefix}.{name}" for name in names if name in self.constants}

    @property
    def leaves(self) -> dict[str, str]:
        """Name in the model -> name in the module, of all that it reads."""
        stacked = {full: name for name, names in self.stacks.items() for full in names}
        return {full: name for name, full in self.sources.items()} | stacked

    @property
    def layers(self) -> list[str]:
        """Those that can be quantized, by their names in the model, in order of use."""
        names = [f"{self.prefix}.{name}" for name in self.blueprint.layers]
        return names + self.expert_layers

    @property
    def expert_layers(self) -> list[str]:
        stacks = (self.stacks[name] for name in self.blueprint.kernels if name in self.stacks)
        return [layer_of(name) for expert in zip(*stacks, strict=True) for name in expert]

    @property
    def sources(self) -> dict[str, str]:
        return self.own | dict(self.borrowed)

    @property
    def kind(self) -> str:
        """The name of its module's class, which is Hugging Face's for a block."""
        return type(self.blueprint.abstract).__name__

    @property
    def is_last_bank(self) -> bool:
        experts = self.blueprint.experts
        return (
            experts is not None and self.first_expert + (self.blueprint.bank or 0) == experts.count
        )

    def cut(self) -> list["Stage"]:
        """A whole block as one stage for each sublayer. Any other stage as it is."""
        parts = range(len(self.blueprint.sublayers) if self.blueprint.part is None else 0)
        return [replace(self, blueprint=replace(self.blueprint, part=part)) for part in parts] or [
            self
        ]

    def in_banks(self, size: int) -> list["Stage"]:
        """A block with routed experts is cut, and these become a stage for every `size` of them."""

        def banks(part: Stage) -> list[Stage]:
            if (experts := part.blueprint.experts) is None:
                return [part]
            blueprint = replace(part.blueprint, bank=size)
            return [
                replace(part, blueprint=blueprint, first_expert=first)
                for first in range(0, experts.count, size)
            ]

        return (
            [bank for part in self.cut() for bank in banks(part)]
            if self.blueprint.experts
            else [self]
        )

    def weights(self, leaves: Mapping[str, Any]) -> Leaves:
        """What `blueprint.bind` takes, out of the model's leaves. A stack is still a tuple."""
        weights = {name: leaves[source] for name, source in self.sources.items()}
        weights |= {
            name: tuple(leaves[each] for each in names) for name, names in self.stacks.items()
        }
        if self.blueprint.bank:
            return weights | {FIRST_EXPERT: np.int32(self.first_expert)}
        # Of a block that is cut, the other sublayers' adapters stay behind.
        foreign = {
            name for layer, _ in self.blueprint.adapted for name in factor_names(layer)
        } - self.factors.keys()
        return weights | {
            name: value for name, value in self.constants.items() if name not in foreign
        }

    def unstack(
        self, name: str, stacked: Any, places: Iterable[int] | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Each expert's name in the model, and its slice of every array of `stacked`.

        With `places`, that has only those of the stage's experts.
        """
        names = self.stacks[name] if places is None else [self.stacks[name][at] for at in places]
        return ((full, jax.tree.map(itemgetter(at), stacked)) for at, full in enumerate(names))
