"""`jaxoff finetune`."""

from pathlib import Path
from typing import Annotated, Any

import jaxoff
from jaxoff.cli.adapters import push_and_print_adapter
from jaxoff.cli.arguments import (
    SAMPLING,
    Model,
    ModelOut,
    Overwrite,
    PushToHub,
    Revision,
    check_base_out,
    check_out,
    load_model,
    settings_for_out,
)
from jaxoff.cli.export import push_and_print, write_model
from jaxoff.cli.flags import option, takes_config
from jaxoff.cli.hub import check_repo
from jaxoff.cli.output import Output
from jaxoff.core.config import Config
from jaxoff.core.finetuning import Finetuning


@takes_config(*SAMPLING, "tokenizer", "format", "offload", "parallel")
def finetune(
    model: Model,
    out: ModelOut,
    cfg: Config,
    finetuning: Finetuning,
    output: Output,
    merge: Annotated[
        bool, option("Write the merged model, on MODEL's grids if it is quantized.", "--merge")
    ] = False,
    revision: Revision = None,
    overwrite: Overwrite = False,
    push_to_hub: PushToHub = None,
) -> None:
    """Train LoRA adapters for MODEL, quantized or dense, on --data. OUT gets a PEFT adapter, or the
    merged model.

    After a crash, the same command goes on from the last saved step. All of the data is used unless
    --samples is given.
    """
    from jaxoff.formats.registry import meant_format

    if merge:
        cfg = settings_for_out(out, cfg, push_to_hub)
    repo = check_repo(push_to_hub, overwrite)
    params = load_model(model, cfg, revision)
    _check_result(params, out, cfg, finetuning, merge, overwrite)
    with output.show_events() as listener:
        result = jaxoff.finetune(params, cfg, finetuning, will_merge=merge, on_event=listener)
        merged = result.merge() if merge else None
    figures: dict[str, Any] = {
        "rank": result.rank,
        "alpha": result.alpha,
        "layers": list(result.adapters),
    }
    figures |= {"losses": result.losses, "held_out_losses": result.held_out_losses}
    if merged is not None:
        record, rows = write_model(merged, out, meant_format(cfg.format, params), overwrite)
        push_and_print(output, record | figures, result.summary() | rows, repo, out)
        return
    result.save(out, cfg.format, overwrite=overwrite)
    push_and_print_adapter(output, figures, result.summary(), repo, out, params)


def _check_result(
    params: "jaxoff.Params",
    out: Path,
    cfg: Config,
    finetuning: Finetuning,
    merge: bool,
    overwrite: bool,
) -> None:
    """That it can be written. A merged model is stored as its base would be."""
    from jaxoff.formats.exporting import checked_export
    from jaxoff.formats.registry import meant_format
    from jaxoff.jobs.adapters import check_saving, target_layers
    from jaxoff.jobs.merge import merged_shapes
    from jaxoff.models.params import grids_of
    from jaxoff.parallel.hosts import run_on_first

    check_out(out, cfg, params, overwrite, 0)
    if merge:
        merged = params
        if not grids_of(params):  # Its adapted layers may take more bytes than the base's.
            merged = merged_shapes(params, target_layers(params.chain, finetuning.targets))
        format_name = meant_format(cfg.format, params)
        run_on_first(lambda: checked_export(merged, out.expanduser(), format_name, overwrite))
    elif check_saving(params, out.expanduser(), cfg.format, overwrite):
        check_base_out(out, cfg, params)
