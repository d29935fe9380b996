"""The phases of a quantization, each with its own placement."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxoff.fitting.own_text import Writing
from jaxoff.models.params import Params
from jaxoff.runtime.run import Run


@dataclass(frozen=True)
class TuningPhases:
    training: Run
    writing: Writing | None  # if the model writes samples for it

    @property
    def runs(self) -> list[Run]:
        return [self.training, self.writing.run] if self.writing else [self.training]


@dataclass(frozen=True)
class Phases:
    """Only `blocks` is part of every job.

    Attributes:
        tuning: as it is planned, for the provisional grids.
        place_tuning: places it anew for the fitted model, whose grids may have been chosen since.
    """

    blocks: Run
    writing: Writing | None = None
    weighing: Run | None = None
    tuning: TuningPhases | None = None
    place_tuning: Callable[[Params], TuningPhases] | None = None

    @property
    def peaks(self) -> dict[str, int]:
        """The most bytes on the "device", the "host" and the "disk"."""
        usages = [run.usage for run in (*self._fitting_runs, *self._tuning_runs)]
        disk = [run.usage.disk for run in self._fitting_runs]
        # Only E2E-QP runs beside the whole journal of the blocks.
        disk += [run.usage.disk + self.blocks.needs.disk for run in self._tuning_runs]
        return {
            "device": max(usage.device for usage in usages),
            "host": max(usage.host for usage in usages),
            "disk": max(disk),
        }

    @property
    def journal_bytes(self) -> int:
        return sum(run.needs.disk for run in (*self._fitting_runs, *self._tuning_runs))

    @property
    def _fitting_runs(self) -> list[Run]:
        runs = [self.blocks, self.weighing, self.writing.run if self.writing else None]
        return [run for run in runs if run is not None]

    @property
    def _tuning_runs(self) -> list[Run]:
        return self.tuning.runs if self.tuning else []
