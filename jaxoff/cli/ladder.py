"""`jaxoff quantize` and `jaxoff plan`, where they are given several sizes."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jaxoff
from jaxoff.cli.arguments import check_spares_inputs, load_model, note_adapters
from jaxoff.cli.gate import check_has_kl, enforce_max_kl, too_far
from jaxoff.cli.hub import Repo, check_repo
from jaxoff.cli.output import Output
from jaxoff.core.config import Config
from jaxoff.core.display import text_columns, text_table
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener, Note
from jaxoff.core.ladder import Ladder, Sizes, configs_by_tag, listed
from jaxoff.core.recipes import RECIPE_LADDER, WIDTH_LADDER
from jaxoff.core.sizes import format_bytes, format_seconds

if TYPE_CHECKING:
    from jaxoff.jobs.ladder import LadderJob


class ModelSource(NamedTuple):
    model: str
    revision: str | None
    adapter: str | None


def ladder_configs(out: Path, cfg: Config, sizes: Sizes) -> dict[str, Config]:
    """By tag. It is empty for a single size, unless that is to join a ladder in `out`."""
    from jaxoff.formats.ladder_folder import identity_in
    from jaxoff.parallel.hosts import gather_values

    if sizes.are_several:
        return configs_by_tag(cfg, sizes)
    one = Sizes()
    if cfg.format in ("auto", RECIPE_LADDER):
        one = Sizes(listed(cfg.recipe), listed(cfg.max_size))
    elif cfg.format == WIDTH_LADDER:
        bits = [] if cfg.allocates else [cfg.chosen_bits]
        one = Sizes((), listed(cfg.max_size), bits, listed(cfg.average_bits))
    if any(one) and gather_values(identity_in(out.expanduser()))[0]:
        defaults = {name: getattr(Config, name) for name, own in one._asdict().items() if own}
        return configs_by_tag(replace(cfg, **defaults), one)
    return {}


def write_ladder(
    source: ModelSource,
    configs: Mapping[str, Config],
    out: Path,
    overwrite: bool,
    split_size: str | None,
    max_kl: float | None,
    push_to_hub: str | None,
    output: Output,
) -> None:
    """Each size is uploaded when it is ready, unless a later one may yet fail `max_kl`."""
    from jaxoff.formats.ladder_folder import check_may_hold_ladder, identity_in
    from jaxoff.formats.loading import load_shapes
    from jaxoff.jobs.arguments import as_params
    from jaxoff.jobs.ladder import LadderJob
    from jaxoff.parallel.hosts import gather_values
    from jaxoff.runtime.budget import return_freed_chunks

    model, revision, adapter = source
    cfg = next(iter(configs.values()))
    path = out.expanduser()
    repo = check_repo(push_to_hub, overwrite, gather_values(identity_in(path))[0])
    shapes = as_params(load_shapes(model, revision, adapter, cfg.ignore_code), cfg)
    job = LadderJob.plan(shapes, configs, split_size)
    check_has_kl(max_kl, shapes, job.workload.count)
    check_spares_inputs(out, cfg)
    check_may_hold_ladder(path, shapes, overwrite)
    params = as_params(load_model(model, cfg, revision, adapter), cfg)
    # Its config was not all true.
    if (params.architecture, params.nbytes) != (shapes.architecture, shapes.nbytes):
        job = LadderJob.plan(params, configs, split_size, job.workload)
    if any(plan.placement.activations == "disk" for plan in job.plans.values()):
        return_freed_chunks()
    with output.show_events() as listener:
        note_adapters(params.assets, listener)
        listener(Note(f"Plan: {_in_brief(job, params)}"))
        for step, ladder in enumerate(job.run(params, path, overwrite, listener)):
            is_last = job.configs.keys() <= {size.tag for size in ladder.sizes}
            if repo is not None and step and max_kl is None and not is_last:
                _try_to_push(repo, ladder, listener)
    _finish(ladder, out, repo, max_kl, output)


def _finish(
    ladder: Ladder, out: Path, repo: Repo | None, max_kl: float | None, output: Output
) -> None:
    """The result is printed even if the upload fails."""
    kls = {size.tag: size.report.held_out_kl for size in ladder.sizes}
    url = None
    try:
        if repo is not None and not too_far(kls, max_kl):
            output.print_note(f"Uploading to {repo.name}")
            url = repo.push(ladder.folder, ())
    finally:
        sizes = [size.to_json() | {"bytes": size.nbytes} for size in ladder.sizes]
        rows = ladder.summary() | {"wrote": str(out)} | ({"pushed": url} if url else {})
        output.print_result({"path": str(out), "sizes": sizes, "url": url}, text_table(rows))
    enforce_max_kl(kls, max_kl)


def print_plan(
    shapes: "jaxoff.Params", configs: Mapping[str, Config], accelerator: bool, output: Output
) -> None:
    from jaxoff.jobs.arguments import as_params
    from jaxoff.jobs.ladder import LadderJob

    shapes = as_params(shapes, next(iter(configs.values())))
    job = LadderJob.plan(shapes, configs, accelerator=accelerator)
    columns = [
        {
            "size": tag,
            "output": format_bytes(plan.output_bytes),
            "method": plan.spec["method"],
            "time alone": format_seconds(plan.seconds),
        }
        for tag, plan in job.plans.items()
    ]
    record = {
        "sizes": {tag: asdict(plan) for tag, plan in job.plans.items()},
        "disk_bytes": job.work_bytes(shapes, job.plans),
        "seconds": job.seconds,
    }
    output.print_result(record, f"{text_columns(columns)}\n\nIn all: {_in_brief(job, shapes)}")


def _in_brief(job: "LadderJob", params: "jaxoff.Params") -> str:
    plans = job.plans.values()
    amounts = {
        "device memory": max(plan.device_bytes for plan in plans),
        "host memory": max(plan.host_bytes for plan in plans),
        "work folder": job.work_bytes(params, job.plans),
        "output": sum(plan.output_bytes for plan in plans),
    }
    listed = ", ".join(f"{format_bytes(size)} {label}" for label, size in amounts.items())
    return f"{listed}, roughly {format_seconds(job.seconds)}"


def _try_to_push(repo: Repo, ladder: Ladder, notify: Listener) -> None:
    """A lost connection must not stop hours of work."""
    notify(Note(f"Uploading to {repo.name}"))
    try:
        repo.push(ladder.folder, ())
    except JaxoffError as error:
        notify(Note(f"{error.__cause__ or error} It is tried again after the next size."))
