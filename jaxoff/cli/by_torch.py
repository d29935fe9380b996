"""The commands' parts for a model that its own PyTorch code runs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxoff.cli.arguments import check_spares_inputs, note_adapters
from jaxoff.cli.ladder import ModelSource
from jaxoff.cli.output import Output
from jaxoff.cli.values import Sizes
from jaxoff.core.cache_folders import work_root
from jaxoff.core.cards import halve_device_pool
from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Note
from jaxoff.core.report import Report
from jaxoff.core.sizes import format_bytes


def torch_engine(cfg: Config, *sources: ModelSource) -> Any:
    """The package that runs them, if any of them needs it, or else None. JAX has not started."""
    from jaxoff.jobs.engines import torch_engine_for

    for model, revision, adapter in sources:
        if engine := torch_engine_for(model, cfg, revision, adapter):
            engine.limit_card(halve_device_pool())
            return engine
    return None


def check_one_size(sizes: Sizes) -> None:
    if sizes.are_several:
        raise JaxoffError(
            "A ladder needs a built-in family, and this model is run by its own "
            "PyTorch code. Give one size, by --bits."
        )


def write_quantized(
    engine: Any,
    source: ModelSource,
    out: Path,
    cfg: Config,
    overwrite: bool,
    needs_kl: bool,
    output: Output,
) -> tuple[Report, dict[str, Any], dict[str, str]]:
    """Returns the report, a record for `--json`, and the rows of a table."""
    from jaxoff.formats.destination import check_destination, same_disk
    from jaxoff.formats.registry import FORMATS
    from jaxoff.runtime.folders import bytes_in

    name, revision, adapter = source
    model = engine.open_model(name, cfg, revision, adapter, shapes_will_do=True)
    job = engine.resolve(model, cfg)
    if needs_kl and not (model.generates and job.calibration.count):
        raise JaxoffError("--max-kl needs a model that writes tokens, and samples to measure on.")
    planned = engine.plan_job(job)
    root = work_root(cfg.offload.dir)
    journal_bytes = max(planned.journal_bytes - bytes_in(root), 0) if same_disk(root, out) else 0
    check_spares_inputs(out, cfg)
    needed_bytes = planned.output_bytes + journal_bytes
    check_destination(out.expanduser(), model.assets.folders, overwrite, needed_bytes)
    if not model.has_weights:
        model = engine.open_model(name, cfg, revision, adapter)
    with output.show_events() as listener:
        note_adapters(model.assets, listener)
        listener(Note(f"Plan: {planned.in_brief()}"))
        job = engine.resolve(model, replace(cfg, on_event=listener), job.calibration)
        result = engine.fit(job)
        listener(Note("Writing the export, and checking that transformers loads it"))
    written = result.export(out, overwrite=overwrite)
    size = FORMATS[job.format].weight_bytes(written)
    rows = result.report.summary() | {
        "wrote": f"{out} ({job.format}, {format_bytes(size)})",
        "load it": result.loading_line(str(written)),
    }
    record = {"path": str(out), "format": job.format, "bytes": size}
    return result.report, record | {"report": result.report.to_json()}, rows
