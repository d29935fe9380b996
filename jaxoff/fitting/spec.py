"""What a job does, with nothing left open.

`Config` is what a user wrote, with gaps. `planning/` fills them, once, and the work
reads only the result.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from jaxoff.core.compute import Compute
from jaxoff.data.samples import Workload
from jaxoff.fitting.choices import Choices
from jaxoff.fitting.harms import Weighing
from jaxoff.fitting.method import Method
from jaxoff.fitting.problems.staged import StageSource
from jaxoff.models.names import Leaves
from jaxoff.quant.grids.base import Grid

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class TuningSpec:
    """E2E-QP.

    Attributes:
        workload: its samples, with the passes over them and the rows of a batch.
        distils: the loss is the KL from a reference, and not that of the next token.
        lr: Adam's peak rate, for batches of that size.
        identity: all that decides the result, beside the models. It names the journal.
    """

    workload: Workload
    distils: bool
    lr: float
    clip: float
    accumulate: int
    validation: float
    seed: int
    identity: tuple[object, ...]


@dataclass(frozen=True)
class Spec:
    """A quantization.

    Attributes:
        grids: by layer. Where there are choices, they are provisional, and of about the final size.
        source: poses the layer problems of the model's stages.
        identity: all that decides the result, beside the weights. It names the journal, so a change
            to its layout orphans the jobs that users have left stopped.
        settings: the user's own, which the report keeps so that `--config` can repeat the run.
        purpose: comes first in the journal's name, for a job that is no plain quantization.
        stream_width: the model's, or None if it has no one width.
        fixed_tables: tables that are quantized already, and that the blocks make up for.
        measures_peaks: of the finished model's activations, for static scales.
        measures_cache: those of its keys and values too.
        shown_names: by leaf, the user's own name for it, where that differs.
    """

    grids: Mapping[str, Grid]
    method: Method
    source: type[StageSource]
    workload: Workload
    seed: int
    identity: tuple[object, ...]
    settings: JsonObject = field(default_factory=dict)
    purpose: tuple[str, ...] = ()
    stream_width: int | None = None
    weighing: Weighing | None = None
    tuning: TuningSpec | None = None
    fixed_tables: Leaves = field(default_factory=dict)
    measures_peaks: bool = False
    measures_cache: bool = False
    shown_names: Mapping[str, str] = field(default_factory=dict)

    @property
    def choices(self) -> Choices | None:
        return self.weighing.choices if self.weighing else None

    def compute_for_blocks(self, compute: Compute) -> Compute:
        """The coarser layers make the error, so a few fine ones do not call for float32."""
        if self.stream_width is None:
            return compute
        bits = fmean(grid.bits for grid in self.grids.values())
        return compute.for_fitting(bits, self.stream_width)

    def describe(self) -> JsonObject:
        """As JSON values, for the plan and the report. It has nothing of the data itself."""
        method = self.method
        described: JsonObject = {
            "grids": dict(Counter(map(str, self.grids.values()))),
            "method": method.name,
            "annealing_steps": method.annealing_steps,
            "second_stream": method.has_second_stream and not method.only_rounds,
            "block_epochs": method.epochs,
            "batch_size": method.rows,
            "samples": self.workload.count,
            "written_samples": self.workload.written,
            "seq_len": self.workload.length,
            "weighed_samples": self.weighing.samples if self.weighing else 0,
            "e2e_samples": 0,
        }
        if method.training is not None and method.training.optimizer is None:
            described["weight_lr"] = method.training.weight_lr
            described["quant_lr"] = method.training.quant_lr
        if self.tuning is not None:
            described["e2e_samples"] = self.tuning.workload.count * self.tuning.workload.passes
            described["e2e_lr"] = self.tuning.lr
        return described
