"""Finding a job's earlier work, and telling the user what is done with it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from jaxoff.core.events import Note
from jaxoff.formats.json_files import entries_of
from jaxoff.formats.upgrades import is_of_earlier_method
from jaxoff.runtime import folders
from jaxoff.runtime.identity import job_folder
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.run import Run

_STARTS_AFRESH = (
    "This job starts afresh. An earlier jaxoff left a job on this model in {}, which is kept. "
    "If it was this command's, its samples, grids or method are now chosen otherwise. For a small "
    "model with data, --own-share 0 may still find it, and for stages of your own "
    "Training(init='rtn') does."
)


@contextmanager
def open_journal(
    run: Run,
    identity: Sequence[object],
    model: str | None,
    blocks: int = 0,
    disk_bytes: int = 0,
    is_calibrated: bool = False,
) -> Iterator[Journal]:
    """Hold the journal that `identity` names. No other process can run that job meanwhile.

    Args:
        model: the name under which `jaxoff cache` lists it.
        disk_bytes: the most that the job writes, if that is more than this run does.
        is_calibrated: it reads calibration samples, which an earlier release chose otherwise.
    """
    folder = job_folder(run.machine.root, identity)
    folders.check_disk(folder, max(disk_bytes, run.usage.disk))
    with folders.hold_job_folder(folder):
        if is_calibrated and not (folder / folders.JOB_FILE).exists():
            _tell_of_earlier_jobs(run, folder.parent, model)
        journal = Journal(folder, model, blocks)
        run.notify(Note(f"Placement: {run.placement}"))
        if journal.blocks:
            finished = len(journal.blocks)
            run.notify(Note(f"Resuming: {finished} blocks are finished already, in {folder}"))
        yield journal


@contextmanager
def open_kept(
    run: Run, identity: Sequence[object], model: str | None, kind: str
) -> Iterator[Journal]:
    """Hold a journal of one of the kinds of `folders.KEPT`, once no other job does."""
    folder = job_folder(run.machine.root, identity, kind)
    with ExitStack() as stack:
        try:
            stack.enter_context(folders.hold_job_folder(folder))
        except folders.BusyError:
            what = folders.KEPT[kind]
            run.notify(Note(f"Waiting for another job, which is writing {what} in {folder}."))
            stack.enter_context(folders.hold_job_folder(folder, waits=True))
        folders.check_disk(folder, run.usage.disk)
        yield Journal(folder, model, blocks=0)


def record_compute(run: Run, journal: Journal, is_resumed: bool) -> None:
    """Say so if the journal's work was done with other arithmetic than the rest will be."""
    now = f"{run.compute.precision} matmuls on {run.compute.platform}"
    earlier = [each for each in journal.record_compute(now, is_resumed) if each != now]
    if earlier:
        run.notify(Note(f"The job began with {' and '.join(earlier)}, and goes on with {now}."))


def _tell_of_earlier_jobs(run: Run, root: Path, model: str | None) -> None:
    for path in sorted(root.glob(f"{folders.JOB}-*/{folders.JOB_FILE}")):
        job = entries_of(path)
        if job.get("model") == model and is_of_earlier_method(job):
            run.notify(Note(_STARTS_AFRESH.format(path.parent)))
