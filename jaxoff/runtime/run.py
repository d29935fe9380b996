"""One phase of a job, placed within its machine's budgets, and the walks that it makes."""

import gc
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from jaxoff.core.compute import Compute
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Event, Note
from jaxoff.models.chain import StageChain
from jaxoff.models.params import Params
from jaxoff.models.stage import Stage
from jaxoff.models.tasks import Batch
from jaxoff.parallel import hosts
from jaxoff.parallel.submesh import submeshes_of
from jaxoff.runtime import folders
from jaxoff.runtime.budget import Needs, Usage, place, return_freed_memory
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.spill import DamagedSpillError, DiskStore, Spill
from jaxoff.runtime.store import Store
from jaxoff.runtime.tiers import Placement
from jaxoff.runtime.walk import Chain, Head, groups_of

Result = TypeVar("Result")
_ATTEMPTS = 4  # at a walk whose spill keeps being damaged
_REMEDIES = (
    "Stop other programs that use it, leave the offload settings at 'auto', or use shorter samples "
    "(--seq-len) or smaller batches (--batch-size). With the same samples and batches, a job goes "
    "on from its finished blocks."
)


@dataclass(frozen=True)
class Run:
    """What a phase needs, the fastest placement that has room for it, and what that uses."""

    machine: Machine
    needs: Needs
    placement: Placement
    usage: Usage

    @staticmethod
    def place(machine: Machine, needs: Needs) -> "Run":
        """Raises if the phase cannot fit."""
        return _placed(machine, replace(needs, host=needs.host + machine.reserved_bytes), {})

    @property
    def compute(self) -> Compute:
        return self.machine.compute

    def notify(self, event: Event) -> None:
        self.machine.notify(event)

    def chain(
        self,
        params: Params,
        stages: Sequence[Stage] | None = None,
        groups: Sequence[Sequence[Stage]] | None = None,
        keeps_tables: bool = False,
    ) -> Chain:
        """By default it has all the model's stages, in groups of the placement's size."""
        if self.machine.offload.host_memory is not None:
            # This is process-wide, so it waits until weights begin to move, and a plan skips it.
            return_freed_memory()
        stages = stages or params.chain.stages
        groups = groups or groups_of(stages, self.placement.blocks_per_group)
        return Chain(params, self.placement, self.compute, groups, keeps_tables)

    def head(self, params: Params) -> Head:
        return Head(params, self.placement, self.compute)

    def walk(self, work: Callable[["Walk"], Result], journal: Journal | None = None) -> Result:
        """Call `work`, and if memory runs out, call it again with a smaller placement.

        Activations that wait on disk do so in the journal's folder, or else in a scratch folder.
        """
        run = self
        failed_at: dict[str, int] = {}
        while True:
            try:
                return run._walk_on_tier(work, journal)
            except (RuntimeError, ValueError) as error:
                if not str(error).startswith("RESOURCE_EXHAUSTED"):
                    raise
                cause = str(error).splitlines()[0]
            gc.collect()  # only now is the error gone, whose frames held the walk's arrays
            memory = _exhausted_memory(cause, run.compute)
            failed_at[memory] = getattr(run.usage, memory)
            run = run._smaller(failed_at, f"The {memory} memory ran out ({cause}).", journal)

    def walk_once(
        self, work: Callable[["Walk"], dict[str, np.ndarray]], journal: Journal, name: str
    ) -> dict[str, np.ndarray]:
        """The journal's entry of that name. `work` makes it, unless an earlier run has."""
        return journal.once(name, lambda: self.walk(work, journal))

    def _smaller(
        self, failed_at: Mapping[str, int], failure: str, journal: Journal | None
    ) -> "Run":
        if hosts.is_multiprocess():  # the others are in the middle of the walk
            raise JaxoffError(
                f"{failure} Give a smaller --device-memory or --host-memory. {_REMEDIES}"
            )
        try:
            run = _placed(self.machine, replace(self.needs, unpacked=0), failed_at)
        except JaxoffError:
            raise JaxoffError(
                f"{failure} No smaller placement is left than {self.placement}. {_REMEDIES}"
            ) from None
        if journal is not None and run.placement.activations == "disk":
            folders.check_disk(journal.folder, run.usage.disk)
        self.notify(Note(f"{failure} The job goes on with {run.placement}."))
        return run

    def _walk_on_tier(self, work: Callable[["Walk"], Result], journal: Journal | None) -> Result:
        def work_with(store: Store) -> Result:
            return work(Walk(self.machine, self.needs, self.placement, self.usage, store))

        submesh = submeshes_of(self.placement.parallel)[0]
        tier = self.placement.activations
        if tier != "disk":
            return work_with(Store(submesh, on_device=tier == "device"))
        with ExitStack() as stack:
            if journal is not None:
                folder = journal.folder
            else:
                folder = stack.enter_context(folders.scratch(self.machine.root))
                folders.check_disk(folder, self.usage.disk)
            for _ in range(_ATTEMPTS):
                placement = self.placement
                spill = Spill(folder / folders.SPILL, placement.prefetch, placement.rows_on_disk)
                with closing(spill):
                    try:
                        return work_with(DiskStore(submesh, spill))
                    except DamagedSpillError as damage:
                        if hosts.is_multiprocess():  # the others are in the middle of the walk
                            raise JaxoffError(
                                f"{damage} Run the job again; finished blocks are kept."
                            ) from damage
                        self.notify(Note(f"{damage} They are computed again."))
        raise JaxoffError(
            f"Files in {folder} keep being changed or removed. Choose another offload folder."
        )


@dataclass(frozen=True)
class Walk(Run):
    """A run that is under way. `store` is an empty one on its tier, from which others are made."""

    store: Store

    def first_flows(self, chain: StageChain, batches: Iterable[Batch]) -> Store:
        return self.store.empty_like().fill(map(chain.task.first_flow, batches))


def _placed(machine: Machine, needs: Needs, failed_at: Mapping[str, int]) -> Run:
    on_cpu = machine.compute.on_cpu
    placement, usage = place(needs, machine.offload, on_cpu, machine.elsewhere, failed_at)
    hosts.check_same(repr(placement), "Parallel or Offload")
    return Run(machine, needs, placement, usage)


def _exhausted_memory(cause: str, compute: Compute) -> str:
    """The field of `Usage` that XLA's message is about."""
    if compute.on_cpu:
        return "host"
    return "pinned" if re.search("host|pinned", cause, re.IGNORECASE) else "device"
