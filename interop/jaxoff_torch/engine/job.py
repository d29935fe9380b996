"""What a job does, with nothing left open."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from jaxoff.core import effort as efforts
from jaxoff.core.compute import Compute
from jaxoff.core.config import Config
from jaxoff.core.effort import Effort
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import describe_grid
from jaxoff.runtime.machine import Machine
from jaxoff_torch.engine.calibration import Calibration
from jaxoff_torch.engine.layers import Layer, describe_dense
from jaxoff_torch.engine.model import TorchModel

# The most channels of a block of G, in a narrow model and in a wide one.
_NARROW_DIRECTIONS = 1024
_WIDE_DIRECTIONS = 128


@dataclass(frozen=True)
class Job:
    """
    Attributes:
        grids: by layer. Only those of `layers` are quantized.
        dense: by parameter, why it is not.
        steps: of the annealing, or None for plain rounding.
    """

    model: TorchModel
    cfg: Config
    machine: Machine
    layers: list[Layer]
    grids: dict[str, Grid]
    dense: dict[str, str]
    format: str
    calibration: Calibration
    effort: Effort
    width: int
    steps: int | None

    @property
    def is_wide(self) -> bool:
        return self.width >= efforts.LEAST_WIDE

    @property
    def has_second_stream(self) -> bool:
        is_scarce = self.calibration.tokens < self.effort.second_stream_from * self.width
        return self.steps is not None and not is_scarce

    @property
    def most_channels(self) -> int:
        return _WIDE_DIRECTIONS if self.is_wide else _NARROW_DIRECTIONS

    @cached_property
    def compute(self) -> Compute:
        bits = fmean(grid.bits for grid in self.grids.values())
        return self.machine.compute.for_fitting(bits, self.width)

    @cached_property
    def unpacks_on_loading(self) -> bool:
        """Whether transformers can unpack the export at once, so that any code may read a weight.

        For that the stacks of experts must all have one grid, and so must the other layers.
        """
        kinds = {(layer.matrix.expert is None, self.grids[layer.name]) for layer in self.layers}
        return len(kinds) == len(dict(kinds))

    @property
    def method(self) -> str:
        return "rtn" if self.steps is None else "solve"

    @property
    def settings(self) -> dict[str, Any]:
        """Those with which `--config` repeats the run."""
        return replace(self.cfg, method=self.method, e2e_epochs=0, engine="torch").settings()

    @property
    def identity(self) -> list[object]:
        """All that decides the result, beside the weights."""
        grids = {name: describe_grid(grid) for name, grid in self.grids.items()}
        recipe = [self.steps, self.has_second_stream, self.effort.weighed, self.cfg.seed]
        data = [self.calibration.identity, self.cfg.training.validation]
        return ["torch", grids, self.cfg.positive_scales, recipe, data]

    def describe(self) -> dict[str, Any]:
        """For the plan and the report, with the keys that a built-in family's has."""
        return {
            "grids": dict(Counter(map(str, self.grids.values()))),
            "method": self.method,
            "annealing_steps": self.steps,
            "second_stream": self.has_second_stream,
            "block_epochs": 0,
            "samples": self.calibration.count,
            "written_samples": self.calibration.text.written,
            "seq_len": self.calibration.length,
            "e2e_samples": 0,
            "dense": describe_dense(self.model, self.dense),
        }
