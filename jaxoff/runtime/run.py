"""What every job sets up before its work: devices, precision, a placement within the budget,
journal and samples.
"""

import gc
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from dataclasses import replace
from typing import Any, TypeVar

from jaxoff.core.checks import check_kind
from jaxoff.core.compute import Compute
from jaxoff.core.config import Offload, work_root
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener, Note, ignore
from jaxoff.core.parallel import Parallel
from jaxoff.data.samples import Samples, Workload
from jaxoff.fitting.own_text import with_own_text
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params, checked_leaves
from jaxoff.models.stage import Stage
from jaxoff.parallel import hosts
from jaxoff.parallel.choice import parallel_for
from jaxoff.parallel.submesh import submeshes_of, working_device
from jaxoff.planning.footprint import Footprint
from jaxoff.runtime import folders
from jaxoff.runtime.budget import Needs, Usage, place, return_freed_memory
from jaxoff.runtime.device import announce_device
from jaxoff.runtime.identity import Widths, job_folder, stopped_first_release_jobs
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.spill import DamagedSpillError, DiskStore, Spill
from jaxoff.runtime.store import Store
from jaxoff.runtime.tiers import Placement
from jaxoff.runtime.walk import Chain, Head, groups_of

Result = TypeVar("Result")
_ATTEMPTS = 4
_OUT_OF_MEMORY = "The {} memory ran out ({})."
_REMEDIES = (
    "Stop other programs that use it, leave the offload settings at 'auto', or use shorter "
    "samples (--seq-len) or smaller batches (--batch-size). With the same samples and batches, a "
    "job goes on from its finished blocks."
)
_STARTS_AFRESH = (
    "This job starts afresh. An earlier jaxoff left a job on this model in {}, which is kept. "
    "If it was this command's, the samples are now read, chosen or written better, or a size now "
    "chooses among GGUF's types. With data, --own-share 0 may still find it. Stages of your own "
    "are now solved first: give Training(init='rtn')."
)


class Run:
    """`place`, `open_journal` and `walk` each hand on a copy that knows more.

    `on_accelerator` asks for one where this machine has none. Such a run can only be planned.
    """

    needs: Needs  # these three come with `place`
    placement: Placement
    usage: Usage
    journal: Journal  # these two with `open_journal`
    samples: Samples | None = None
    library_bytes = 0  # of the host's memory, for those that the job has loaded
    may_load_tokenizer = True  # just for the openings of the model's own text
    store: Store  # within `walk`: an empty one, from which the others are made

    def __init__(
        self,
        params: Params,
        offload: Offload | None = None,
        parallel: Parallel | None = None,
        on_event: Listener | None = None,
        *,
        seed: int = 0,
        on_accelerator: bool = False,
    ) -> None:
        check_kind("offload", offload, Offload, optional=True)
        self.offload = offload or Offload()
        self.notify = on_event or ignore
        self.seed = seed
        self.root = work_root(self.offload.dir)
        here = Compute.for_device(working_device())
        self.elsewhere = on_accelerator and here.on_cpu
        self.compute = Compute.for_platform("gpu") if self.elsewhere else here
        if not self.elsewhere:
            announce_device(self.notify)
        self.parallel = (
            (parallel or Parallel())
            if self.elsewhere
            else parallel_for(params, parallel, self.notify)
        )

    def replace(self, **changes: Any) -> "Run":
        vars(run := copy(self)).update(changes)
        return run

    def footprint(
        self, params: Params, rows: int, length: int, stages: Sequence[Stage] | None = None
    ) -> Footprint:
        return Footprint(
            params.architecture,
            checked_leaves(params),
            rows,
            length,
            self.compute,
            self.parallel,
            stages,
        )

    def place(self, needs: Needs) -> "Run":
        """Raises if the job cannot fit."""
        return self._placed(replace(needs, host=needs.host + self.library_bytes), {})

    def _placed(self, needs: Needs, failed_at: Mapping[str, int]) -> "Run":
        placement, usage = place(
            needs, self.offload, self.compute.on_cpu, self.elsewhere, failed_at
        )
        hosts.check_same(repr(placement), "Parallel or Offload")
        return self.replace(needs=needs, placement=placement, usage=usage)

    @contextmanager
    def open_journal(
        self,
        params: Params,
        identity: list[Any],
        workload: Workload,
        *,
        blocks: int,
        disk_bytes: int = 0,
        widths: Widths | None = None,
    ) -> Iterator["Run"]:
        """Find the job's earlier work by `identity`, and then the samples, which `params` may have
        to write.

        `widths` are those that the job chooses among, if it does.
        """
        folder = job_folder(self.root, identity, widths)
        folders.check_disk(folder, max(disk_bytes, self.usage.disk))
        with folders.hold_job_folder(folder):
            chooses_types = widths is not None and isinstance(widths.bits[0], str)
            if (workload.count or chooses_types) and not (folder / folders.JOB_FILE).exists():
                for earlier in stopped_first_release_jobs(self.root, params.assets.name):
                    self.notify(Note(_STARTS_AFRESH.format(earlier)))
            journal = Journal(folder, params.assets.name, blocks)
            self.notify(Note(f"Placement: {self.placement}"))
            if journal.blocks:
                self.notify(
                    Note(
                        f"Resuming: {len(journal.blocks)} blocks are finished already, in {folder}"
                    )
                )
            run = self.replace(journal=journal)
            yield run.replace(samples=with_own_text(run, params, workload))

    def record_compute(self, is_resumed: bool) -> None:
        """Say so if the journal's work was done with other arithmetic than the rest will be."""
        now = f"{self.compute.precision} matmuls on {self.compute.platform}"
        if earlier := [
            each for each in self.journal.record_compute(now, is_resumed) if each != now
        ]:
            self.notify(
                Note(f"The job began with {' and '.join(earlier)}, and goes on with {now}.")
            )

    def walk(self, work: Callable[["Run"], Result]) -> Result:
        """Call `work` with a store on the placement's tier; and again, with a smaller placement, if
        memory ran out.
        """
        run = self
        failed_at = dict[str, int]()
        while True:
            try:
                return run._walk_on_tier(work)
            except (RuntimeError, ValueError) as error:
                if not str(error).startswith("RESOURCE_EXHAUSTED"):
                    raise
                cause = str(error).splitlines()[0]
            gc.collect()  # only now is the error gone, whose frames held the walk's arrays
            memory = (
                "host"
                if run.compute.on_cpu
                else "pinned"
                if re.search("host|pinned", cause, re.I)
                else "device"
            )
            failed_at[memory] = getattr(run.usage, memory)
            run = run._placed_smaller(failed_at, _OUT_OF_MEMORY.format(memory, cause))

    def _placed_smaller(self, failed_at: Mapping[str, int], failure: str) -> "Run":
        if hosts.is_multiprocess():  # the others are in the middle of the walk
            raise JaxoffError(
                f"{failure} Give a smaller --device-memory or --host-memory. {_REMEDIES}"
            )
        try:
            run = self._placed(replace(self.needs, unpacked=0), failed_at)
        except JaxoffError:
            raise JaxoffError(
                f"{failure} No smaller placement is left than {self.placement}. {_REMEDIES}"
            ) from None
        if hasattr(run, "journal") and run.placement.activations == "disk":
            folders.check_disk(run.journal.folder, run.usage.disk)
        self.notify(Note(f"{failure} The job goes on with {run.placement}."))
        return run

    def _walk_on_tier(self, work: Callable[["Run"], Result]) -> Result:
        """It starts again if spill got damaged."""
        submesh = submeshes_of(self.placement.parallel)[0]
        tier = self.placement.activations
        journal = getattr(self, "journal", None)
        if tier != "disk":
            return work(self.replace(store=Store(submesh, on_device=tier == "device")))
        with ExitStack() as stack:
            folder = journal.folder if journal else stack.enter_context(folders.scratch(self.root))
            if not journal:
                folders.check_disk(folder, self.usage.disk)
            for _ in range(_ATTEMPTS):
                with closing(Spill(folder / folders.SPILL, self.placement.prefetch)) as spill:
                    try:
                        return work(self.replace(store=DiskStore(submesh, spill)))
                    except DamagedSpillError as damage:
                        if hosts.is_multiprocess():  # the others are in the middle of the walk
                            raise JaxoffError(
                                f"{damage} Run the job again; finished blocks are kept."
                            ) from damage
                        self.notify(Note(f"{damage} They are computed again."))
        raise JaxoffError(
            f"Files in {folder} keep being changed or removed. Choose another offload folder."
        )

    def chain(
        self,
        params: Params,
        stages: Sequence[Stage] | None = None,
        groups: Any = None,
        keeps_tables: bool = False,
    ) -> Chain:
        """By default of all the model's stages, in groups of the placement's size."""
        if self.offload.host_memory is not None:
            # process-wide, so only now that weights begin to move, and never for a plan.
            return_freed_memory()
        groups = groups or groups_of(
            stages or params.architecture.stages, self.placement.blocks_per_group
        )
        return Chain(params, self.placement, self.compute, groups, keeps_tables)

    def head(self, params: Params) -> Head:
        return Head(params, self.placement, self.compute)

    def first_flows(self, architecture: Architecture, batches: Iterable[Any]) -> Store:
        return self.store.empty_like().fill(map(architecture.task.first_flow, batches))

    def split_samples(self, validation: float) -> tuple[Samples, Samples]:
        assert self.samples is not None
        return self.samples.split(validation, self.seed)
