"""The interface of a source whose layers are those of one stage of the model's chain."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jaxoff.data.samples import Samples
from jaxoff.fitting.loss import Sensitivity
from jaxoff.fitting.problems.base import Matrices, ProblemSource, Tree
from jaxoff.fitting.streams import Streams, advance
from jaxoff.models.names import Leaves
from jaxoff.models.params import Params
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint, Stage
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import QArray
from jaxoff.runtime.run import Walk
from jaxoff.runtime.shared import Shared
from jaxoff.runtime.store import Store
from jaxoff.runtime.tiers import to_host
from jaxoff.runtime.walk import Visit

Sensitivities = Mapping[Stage, jax.Array | np.ndarray]


class Survey(NamedTuple):
    """What is measured once, before the first block.

    Attributes:
        scarcity: of the training tokens, as `scarcity_of` gives it.
        sensitivities: [width, width], for each stage that has one: how much each direction of its
            output matters to the model's.
    """

    scarcity: float
    sensitivities: Sensitivities


class StageSource(ProblemSource):
    """A subclass need only pose `problems`. The walk does the rest.

    Attributes:
        grids: by the kernel's name within the stage. Kernels without one stay as they are.
        reference: the training samples before the stage, at full precision.
        quantized: the same samples through the blocks that are quantized so far.
        targets: the samples after the stage, at full precision.
        weights: those to be quantized. The kernels among them wait on the host.
        packed: the same, with the kernels that are solved so far.
    """

    def __init__(
        self,
        visit: Visit,
        grids: Mapping[str, Grid],
        streams: Streams,
        scarcity: jax.Array,
        sensitivity: Sensitivity,
    ) -> None:
        self.blueprint = visit.blueprint
        self.submesh = visit.submesh
        self.grids = grids
        self.reference = streams.reference
        self.quantized = streams.quantized
        self.scarcity = scarcity
        self.sensitivity = sensitivity
        self.targets = self.run_reference(visit.weights)
        self.weights = with_kernels_on_host(self.rescaled(visit.weights), grids)
        self.packed = dict(self.weights)

    @classmethod
    def survey(
        cls, walk: Walk, params: Params, samples: Samples, flows: Store, solves: bool
    ) -> Survey:
        """`flows` are the training `samples` before the first stage."""
        return Survey(1, {})

    @classmethod
    def sharing(cls, shared: Shared, steps: int | None) -> Callable[..., "StageSource"]:
        """What makes the source for a block with that entry, and for a solve of so many steps."""
        return cls

    @classmethod
    def is_measured(cls, shared: Shared) -> bool:
        """Whether it can pose the problems of the block with that entry without any samples."""
        return False

    @classmethod
    def layer_inputs(cls, blueprint: Blueprint, weights: Leaves, flow: Flow) -> Leaves:
        """For the report: by kernel, what it reads of one batch, [tokens, in], with
        0 as padding.
        """
        return {}

    def run_reference(self, weights: Leaves) -> Store:
        return advance(self.blueprint, weights, self.reference)

    def rescaled(self, weights: Leaves) -> Leaves:
        """Weights that compute the same, and may round better."""
        return weights

    def outputs(self) -> Store | None:
        """The quantized stream after the solved stage, if the source is part of the way there."""
        return None

    def accept(self, name: str, kernel: QArray) -> None:
        self.packed[name] = kernel

    def spread(self, matrices: Matrices) -> Matrices:
        return self.submesh.by_columns(matrices)

    def gather(self, name: str, result: Tree) -> Tree:
        return self.submesh.weight(self.blueprint.axes.get(name, ()), result)


def with_kernels_on_host(weights: Leaves, kernels: Collection[str]) -> Leaves:
    """Each of them is needed only for a moment, and the fitting needs their room."""
    return weights | to_host({name: weights[name] for name in kernels})
