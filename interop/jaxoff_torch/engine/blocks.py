"""A job's blocks on their way into its journal."""

import math
import time
from collections.abc import Mapping, Sequence

import numpy as np

from jaxoff.core.events import BlockFitted, Listener, Note, Progress, Task
from jaxoff.fitting.layer_errors import Errors
from jaxoff.fitting.loss import relative_distance
from jaxoff.runtime.budget import trim_heap
from jaxoff.runtime.journal import Journal
from jaxoff_torch.engine.kernels import Kernels
from jaxoff_torch.engine.layers import Layer
from jaxoff_torch.engine.survey import Rank


class Blocks:
    """It gives `kernels` those that the journal has already."""

    def __init__(
        self, layers: Sequence[Layer], kernels: Kernels, journal: Journal, notify: Listener
    ) -> None:
        self.kernels = kernels
        self._journal = journal
        self._notify = notify
        self._waiting: dict[str, list[Layer]] = {}
        for layer in layers:
            self._waiting.setdefault(layer.block, []).append(layer)
        self._count = len(self._waiting)
        self._ranks: Mapping[Layer, Rank] = {}
        self._ends: dict[str, float] = {}
        self._errors = Errors()
        self._losses: dict[str, np.ndarray] = {}
        self._started = time.perf_counter()
        for index, block in enumerate(journal.blocks):
            kernels.finished |= journal.block(index)
            del self._waiting[block.name]

    def start(self, ranks: Mapping[Layer, Rank]) -> None:
        """Blocks end in the order of their last layers. One that no pass reaches is last."""
        self._ranks = ranks
        for name, layers in self._waiting.items():
            places = (ranks[layer][0] for layer in layers)
            self._ends[name] = max(filter(math.isfinite, places), default=math.inf)
        self._waiting = dict(sorted(self._waiting.items(), key=lambda item: self._ends[item[0]]))
        self._notify(Progress(Task.BLOCKS, len(self._journal.blocks), self._count))
        self._started = time.perf_counter()

    def add_solved(
        self, group: Sequence[Layer], errors: Errors, losses: Mapping[str, np.ndarray]
    ) -> None:
        """Runtimes may join the layers of a group, which must then share what their grid asks."""
        self._errors |= errors
        self._losses.update(losses)
        finished = self.kernels.finished
        kernels = [finished[name] for name in errors]
        if len(kernels) > 1 and len({each.grid for each in kernels}) == 1:
            fused = kernels[0].grid.fuse([each.parts for each in kernels])
            for name, kernel, parts in zip(errors, kernels, fused, strict=True):
                finished[name] = kernel.with_parts(parts)

    def finish_before(self, layer: Layer | None) -> None:
        """Those that the passes have left when they reach that layer. For None, all."""
        if layer is not None and layer.block not in self._waiting:
            self._started = time.perf_counter()  # a replayed block's time is in the journal
            return
        unmeasured = []
        for name in list(self._waiting):
            if layer is not None and not self._ends[name] < self._ranks[layer][0]:
                break
            unmeasured += self._finish(name, self._waiting.pop(name))
        if unmeasured and (self._errors or self._journal.blocks[0].loss_after is not None):
            more = f" and {len(unmeasured) - 1} more" if unmeasured[1:] else ""
            self._notify(
                Note(f"Plainly rounded, since no whole product reads it: {unmeasured[0]}{more}")
            )

    def _finish(self, name: str, layers: list[Layer]) -> list[str]:
        """Returns the layers that were not solved."""
        kernels = self.kernels
        figures = {}
        unmeasured = [layer.name for layer in layers if layer.name not in self._errors]
        for layer in layers:
            errors = self._errors.get(layer.name) or {
                "error": float(relative_distance(kernels.of(layer), kernels.exact(layer)))
            }
            figures[layer.name] = {"bits": kernels.grids[layer.name].bits} | errors
        losses = [self._losses.pop(layer.name) for layer in layers if layer.name in self._losses]
        before, after = np.mean(losses, axis=0).tolist() if losses else (None, None)
        seconds = time.perf_counter() - self._started
        block = BlockFitted(name, before, after, seconds, figures)
        self._journal.add_block({layer.name: kernels.of(layer) for layer in layers}, block)
        done = len(self._journal.blocks)
        kernels.finished |= self._journal.block(done - 1)
        trim_heap()
        self._notify(block)
        self._notify(Progress(Task.BLOCKS, done, self._count))
        self._started = time.perf_counter()
        return unmeasured
