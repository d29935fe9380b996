"""The walk that takes the same samples through several models, and once through their reference."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from jaxoff.core.events import Listener
from jaxoff.data.samples import Samples
from jaxoff.models.params import Params
from jaxoff.models.tasks import Batch
from jaxoff.planning.footprint import Footprint
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.run import Run, Walk
from jaxoff.runtime.store import Store
from jaxoff.runtime.walk import Head

Result = TypeVar("Result")
Finals = tuple[Head, Store]  # A model's head, and the flows that reach it.
Scorer = Callable[[Iterable[Batch], Finals, Finals | None, Listener], Result]
_TOKENS_PER_BATCH = 1024


@dataclass(frozen=True)
class Compared:
    """Named models, and perhaps the reference for all of them."""

    models: Sequence[tuple[str, Params]]
    reference: Params | None

    @property
    def everyone(self) -> list[tuple[str, Params]]:
        if self.reference is None:
            return list(self.models)
        return [*self.models, ("the reference", self.reference)]

    def place(self, machine: Machine, samples: int, length: int) -> Run:
        rows = _batch_rows(machine, samples, length)
        # The reference's last store waits while each model walks.
        stores = 2 + (self.reference is not None)
        needs = (
            Footprint.of(machine, params, rows, length).forward(samples, stores)
            for _, params in self.everyone
        )
        return Run.place(machine, max(needs, key=lambda each: each.working + each.block))

    def score(self, machine: Machine, samples: Samples, scorer: Scorer[Result]) -> list[Result]:
        """What `scorer` makes of each model."""
        rows = _batch_rows(machine, len(samples), samples.length)

        def finish(walk: Walk, task: str, model: Params) -> Finals:
            flows = walk.first_flows(model.chain, samples.batches(rows))
            finals = walk.chain(model).forward(flows, task, walk.notify)
            return walk.head(model), finals

        def work(walk: Walk) -> list[Result]:
            target = None
            if self.reference is not None:
                target = finish(walk, "Evaluating the reference", self.reference)
            results = []
            for name, params in self.models:
                task = f"Evaluating {name}" if len(self.models) > 1 else "Evaluating"
                batches = samples.batches(rows)
                results.append(scorer(batches, finish(walk, task, params), target, walk.notify))
            return results

        return self.place(machine, len(samples), samples.length).walk(work)


def _batch_rows(machine: Machine, samples: int, length: int) -> int:
    ways = machine.parallel.data
    return ways * min(max(_TOKENS_PER_BATCH // length, 1), math.ceil(samples / ways))
