"""`jaxoff quantize` and `jaxoff plan`."""

from dataclasses import asdict, replace
from typing import Annotated, Any

import jaxoff
from jaxoff.cli.arguments import (
    Adapter,
    Model,
    ModelOut,
    Overwrite,
    Plot,
    PushToHub,
    Revision,
    check_out,
    load_model,
    settings_for_out,
)
from jaxoff.cli.export import push_and_print, write_model
from jaxoff.cli.flags import option, takes_config
from jaxoff.cli.hub import check_repo
from jaxoff.cli.inspection import plot_report
from jaxoff.cli.output import Output
from jaxoff.core.cache_folders import work_root
from jaxoff.core.config import Config
from jaxoff.core.events import Note
from jaxoff.core.plots import check_can_draw


@takes_config()
def quantize(
    model: Model,
    out: ModelOut,
    cfg: Config,
    output: Output,
    adapter: Adapter = None,
    revision: Revision = None,
    overwrite: Overwrite = False,
    push_to_hub: PushToHub = None,
    plot: Plot = None,
) -> None:
    """Quantize MODEL, and write it to OUT. After a crash, the same command goes on from the last
    block.

    Without --data, the model writes its own calibration text.
    """
    from jaxoff.formats.destination import same_disk
    from jaxoff.formats.loading import load_shapes
    from jaxoff.jobs.arguments import as_params, machine_for
    from jaxoff.jobs.plan import plan_job
    from jaxoff.jobs.quantize import quantize_family
    from jaxoff.planning.workloads import workload_of
    from jaxoff.runtime.budget import return_freed_chunks
    from jaxoff.runtime.folders import bytes_in

    # Whatever is going to be refused is refused before the weights are downloaded.
    if plot is not None:
        check_can_draw(plot)
    cfg = settings_for_out(out, cfg, push_to_hub)
    repo = check_repo(push_to_hub, overwrite)
    shapes = as_params(load_shapes(model, revision, adapter, cfg.ignore_code), cfg)
    root = work_root(cfg.offload.dir)
    workload = workload_of(machine_for(shapes, cfg), shapes, cfg)  # the data is read once

    def checked_plan(params: "jaxoff.Params") -> Any:
        planned = plan_job(machine_for(params, cfg), params, cfg, workload)
        journal_bytes = (
            max(planned.journal_bytes - bytes_in(root), 0) if same_disk(root, out) else 0
        )
        check_out(out, cfg, params, overwrite, planned.output_bytes + journal_bytes)
        return planned

    planned = checked_plan(shapes)
    params = as_params(load_model(model, cfg, revision, adapter), cfg)
    # Its config was not all true.
    if (params.architecture, params.nbytes) != (shapes.architecture, shapes.nbytes):
        planned = checked_plan(params)
    if planned.placement.activations == "disk":
        return_freed_chunks()
    with output.show_events() as listener:
        for folder in params.assets.folders[1:]:
            listener(Note(f"Adapter: {folder}, merged into {params.assets.folders[0]}"))
        listener(Note(f"Plan: {planned.in_brief()}"))
        quantized = quantize_family(params, replace(cfg, on_event=listener), workload)
    record, rows = write_model(quantized, out, cfg.format, overwrite)
    try:
        push_and_print(output, record, rows, repo, out)
    finally:
        plot_report(quantized, plot)


@takes_config()
def plan(
    model: Model,
    cfg: Config,
    output: Output,
    accelerator: Annotated[
        bool, option("Plan for a GPU that this machine lacks.", "--accelerator")
    ] = False,
    adapter: Adapter = None,
    revision: Revision = None,
) -> None:
    """Show the memory, disk and time that `quantize` will take. No weights are downloaded."""
    from jaxoff.formats.loading import load_shapes

    shapes = load_shapes(model, revision, adapter, cfg.ignore_code)
    planned = jaxoff.plan(shapes, cfg, accelerator=accelerator)
    output.print_result(asdict(planned), repr(planned))
