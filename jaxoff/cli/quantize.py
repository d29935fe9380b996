"""`jaxoff quantize` and `jaxoff plan`."""

from dataclasses import asdict, replace
from pathlib import Path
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
    SplitSize,
    check_out,
    load_model,
    note_adapters,
    settings_for_out,
)
from jaxoff.cli.by_torch import check_one_size, torch_engine, write_quantized
from jaxoff.cli.export import push_and_print, write_model
from jaxoff.cli.flags import option, takes_config
from jaxoff.cli.gate import MaxKL, check_has_kl, check_max_kl, enforce_max_kl, too_far
from jaxoff.cli.hub import check_repo
from jaxoff.cli.inspection import plot_report
from jaxoff.cli.ladder import ModelSource, ladder_configs, print_plan, write_ladder
from jaxoff.cli.output import Output
from jaxoff.core.cache_folders import work_root
from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Note
from jaxoff.core.ladder import Sizes, configs_by_tag
from jaxoff.core.plots import check_can_draw
from jaxoff.core.report import Report


@takes_config()
def quantize(
    model: Model,
    out: ModelOut,
    cfg: Config,
    sizes: Sizes,
    output: Output,
    adapter: Adapter = None,
    revision: Revision = None,
    overwrite: Overwrite = False,
    split_size: SplitSize = None,
    max_kl: MaxKL = None,
    push_to_hub: PushToHub = None,
    plot: Plot = None,
) -> None:
    """Quantize MODEL, and write it to OUT. After a crash, the same command goes on from the last
    block.

    Without --data, the model writes its own calibration text.
    """
    # Whatever is going to be refused is refused before the weights are downloaded.
    check_max_kl(max_kl)
    source = ModelSource(model, revision, adapter)
    if engine := torch_engine(cfg, source):
        check_one_size(sizes)
        if split_size is not None:
            raise JaxoffError("--split-size is for GGUF files, which need a built-in family.")
    elif configs := ladder_configs(out, cfg, sizes):
        if plot is not None:
            raise JaxoffError("--plot draws one size. A ladder's card has a plot of all.")
        write_ladder(source, configs, out, overwrite, split_size, max_kl, push_to_hub, output)
        return
    if plot is not None:
        check_can_draw(plot)
    cfg = settings_for_out(out, cfg, push_to_hub)
    repo = check_repo(push_to_hub, overwrite)
    if engine:
        written = write_quantized(engine, source, out, cfg, overwrite, max_kl is not None, output)
    else:
        written = _write_family(source, out, cfg, overwrite, split_size, max_kl, output)
    report, record, rows = written
    kls = {str(out): report.held_out_kl}
    try:
        push_and_print(output, record, rows, None if too_far(kls, max_kl) else repo, out)
    finally:
        plot_report(report, plot)
    enforce_max_kl(kls, max_kl)


def _write_family(
    source: ModelSource,
    out: Path,
    cfg: Config,
    overwrite: bool,
    split_size: str | None,
    max_kl: float | None,
    output: Output,
) -> tuple[Report, dict[str, Any], dict[str, str]]:
    """Returns the report, a record for `--json`, and the rows of a table."""
    from jaxoff.formats.destination import same_disk
    from jaxoff.formats.exporting import split_bytes_of
    from jaxoff.formats.loading import load_shapes
    from jaxoff.formats.registry import FORMATS
    from jaxoff.jobs.arguments import as_params, machine_for
    from jaxoff.jobs.plan import plan_job
    from jaxoff.jobs.quantize import quantize_family
    from jaxoff.planning.workloads import workload_of
    from jaxoff.runtime.budget import return_freed_chunks
    from jaxoff.runtime.folders import bytes_in

    model, revision, adapter = source
    shapes = as_params(load_shapes(model, revision, adapter, cfg.ignore_code), cfg)
    root = work_root(cfg.offload.dir)
    workload = workload_of(machine_for(shapes, cfg), shapes, cfg)  # the data is read once
    check_has_kl(max_kl, shapes, workload.count)

    def checked_plan(params: "jaxoff.Params") -> Any:
        planned = plan_job(machine_for(params, cfg), params, cfg, workload)
        split_bytes_of(FORMATS[planned.format], split_size, out.expanduser())
        journal_bytes = (
            max(planned.journal_bytes - bytes_in(root), 0) if same_disk(root, out) else 0
        )
        output_bytes = planned.output_bytes + FORMATS[planned.format].vision_bytes(params)
        check_out(out, cfg, params, overwrite, output_bytes + journal_bytes)
        return planned

    planned = checked_plan(shapes)
    params = as_params(load_model(model, cfg, revision, adapter), cfg)
    # Its config was not all true.
    if (params.architecture, params.nbytes) != (shapes.architecture, shapes.nbytes):
        planned = checked_plan(params)
    if planned.placement.activations == "disk":
        return_freed_chunks()
    with output.show_events() as listener:
        note_adapters(params.assets, listener)
        listener(Note(f"Plan: {planned.in_brief()}"))
        quantized = quantize_family(params, replace(cfg, on_event=listener), workload)
    record, rows = write_model(quantized, out, cfg.format, overwrite, split_size)
    assert quantized.report is not None
    return quantized.report, record, rows


@takes_config()
def plan(
    model: Model,
    cfg: Config,
    sizes: Sizes,
    output: Output,
    accelerator: Annotated[
        bool, option("Plan for a GPU that this machine lacks.", "--accelerator")
    ] = False,
    adapter: Adapter = None,
    revision: Revision = None,
) -> None:
    """Show the memory, disk and time that `quantize` will take. No weights are downloaded."""
    from jaxoff.formats.loading import load_shapes

    if engine := torch_engine(cfg, ModelSource(model, revision, adapter)):
        check_one_size(sizes)
        opened = engine.open_model(model, cfg, revision, adapter, shapes_will_do=True)
        planned = engine.plan(opened, cfg, accelerator)
        output.print_result(asdict(planned), repr(planned))
        return
    shapes = load_shapes(model, revision, adapter, cfg.ignore_code)
    if sizes.are_several:
        print_plan(shapes, configs_by_tag(cfg, sizes), accelerator, output)
        return
    planned = jaxoff.plan(shapes, cfg, accelerator=accelerator)
    output.print_result(asdict(planned), repr(planned))
