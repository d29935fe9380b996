"""A model as its stages in order, which is all that a walk needs to know of it."""

from collections.abc import KeysView, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jaxoff.models.head import HEAD
from jaxoff.models.names import kernel_of
from jaxoff.models.parts.experts import ExpertsSpec
from jaxoff.models.parts.sublayer import Axis
from jaxoff.models.stage import Stage, factor_names
from jaxoff.models.tasks import CausalLM


@dataclass(frozen=True, eq=False, repr=False)
class StageChain:
    """It knows nothing of quantization, configs or files.

    Attributes:
        name: what messages call the model.
        task: how a batch becomes the flow that enters the first stage.
        token_stages: every new token passes these, and their residual stream reaches the head.
        prompt_stages: an encoder, which reads the prompt once. Its output joins the flow.
        tables: the leaves that have an entry for each token. The last of them makes the logits.
        own_head_shape: [width, vocabulary] of a head that is not tied, and so is in no stage.
    """

    name: str
    task: CausalLM
    token_stages: tuple[Stage, ...]
    prompt_stages: tuple[Stage, ...] = ()
    tables: tuple[str, ...] = ()
    own_head_shape: tuple[int, int] | None = None

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.prompt_stages + self.token_stages

    @property
    def blocks(self) -> tuple[Stage, ...]:
        return tuple(stage for stage in self.stages if stage.blueprint.is_block)

    @cached_property
    def further_tables(self) -> tuple[str, ...]:
        """Other leaves with an entry for each token. They can be rounded, but not solved."""
        found = (stage.sources[stage.token_table] for stage in self.stages if stage.token_table)
        return tuple(name for name in found if name not in self.tables)

    @property
    def all_tables(self) -> tuple[str, ...]:
        return self.tables + self.further_tables

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every leaf's shape, in order of use."""
        shapes = {}
        for stage in self.stages:
            for full, name in stage.leaves.items():
                shape = stage.blueprint.shapes[name]
                if name in stage.stacks:
                    shape = shape[1:]  # each expert is a leaf of its own
                shapes[full] = shape
        if self.own_head_shape:
            shapes[HEAD] = self.own_head_shape
        return shapes

    @cached_property
    def axes(self) -> dict[str, tuple[Axis | None, ...]]:
        """Every leaf's logical axes. They are empty if it has none."""
        axes: dict[str, tuple[Axis | None, ...]] = {}
        for stage in self.stages:
            for full, name in stage.leaves.items():
                axes[full] = () if name in stage.stacks else stage.blueprint.axes.get(name, ())
        # Between walks each expert is split by itself, since it is a leaf of its own.
        for name in map(kernel_of, self.expert_layers):
            axes[name] = (None, Axis("mlp", self.shapes[name][1]))
        if self.own_head_shape:
            axes[HEAD] = (None, Axis("vocabulary", self.own_head_shape[1]))
        return axes

    @cached_property
    def layers(self) -> KeysView[str]:
        """The names of the layers that can be quantized, in order of use."""
        return dict.fromkeys(layer for stage in self.blocks for layer in stage.layers).keys()

    @cached_property
    def expert_layers(self) -> KeysView[str]:
        """The names of the routed experts' layers, in order of use."""
        return dict.fromkeys(layer for stage in self.blocks for layer in stage.expert_layers).keys()

    @cached_property
    def experts(self) -> ExpertsSpec | None:
        """All blocks that have routed experts have the same kind."""
        return next(filter(None, (stage.blueprint.experts for stage in self.blocks)), None)

    @property
    def layers_by_input(self) -> list[list[str]]:
        """The layers that runtimes fuse: those that read the same inputs, and all of a block's
        routed experts.
        """
        fused = []
        for stage in self.blocks:
            for sublayer in stage.blueprint.sublayers:
                for problems in sublayer.problems:
                    for names in problems.layers:
                        fused.append([f"{stage.prefix}.{name}" for name in names])
        return fused + [stage.expert_layers for stage in self.blocks if stage.stacks]

    def with_adapters(self, adapters: Mapping[str, tuple[Any, Any]]) -> "StageChain":
        """A copy whose layers add A @ B to their kernels. `adapters` go by layer name."""

        def adapt(stage: Stage) -> Stage:
            ranks = []
            factors = dict(stage.constants)
            for name in stage.blueprint.layers:
                if pair := adapters.get(f"{stage.prefix}.{name}"):
                    factors.update(zip(factor_names(name), pair, strict=True))
                    ranks.append((name, len(pair[1])))
            return replace(
                stage, blueprint=replace(stage.blueprint, adapted=tuple(ranks)), constants=factors
            )

        return replace(
            self,
            prompt_stages=tuple(map(adapt, self.prompt_stages)),
            token_stages=tuple(map(adapt, self.token_stages)),
        )
