"""`jaxoff export`, and the ending of every command that writes a model."""

from pathlib import Path
from typing import Any

import jaxoff
from jaxoff.cli.arguments import (
    Adapter,
    Model,
    ModelOut,
    Overwrite,
    PushToHub,
    Revision,
    SplitSize,
    load_model,
    settings_for_out,
)
from jaxoff.cli.flags import takes_config
from jaxoff.cli.hub import Repo, check_repo
from jaxoff.cli.output import Output
from jaxoff.core.config import Config
from jaxoff.core.display import text_table
from jaxoff.core.sizes import format_bytes


@takes_config("format")
def export(
    model: Model,
    out: ModelOut,
    cfg: Config,
    output: Output,
    adapter: Adapter = None,
    revision: Revision = None,
    overwrite: Overwrite = False,
    split_size: SplitSize = None,
    push_to_hub: PushToHub = None,
) -> None:
    """Write a model in another format."""
    cfg = settings_for_out(out, cfg, push_to_hub)
    repo = check_repo(push_to_hub, overwrite)
    record, rows = write_model(
        load_model(model, cfg, revision, adapter), out, cfg.format, overwrite, split_size
    )
    push_and_print(output, record, rows, repo, out)


def write_model(
    params: "jaxoff.Params",
    out: Path,
    format_name: str,
    overwrite: bool,
    split_size: str | None = None,
) -> tuple[dict[str, Any], dict[str, str]]:
    """Export it.

    Returns what there is to say of that: a record for `--json`, and the rows of a table.
    """
    from jaxoff.formats.registry import DENSE, FORMATS, choose_format, meant_format
    from jaxoff.models.params import grids_of

    format_name = meant_format(format_name, params)
    written = jaxoff.export(params, out, format_name, overwrite=overwrite, split_size=split_size)
    grids = grids_of(params)
    report = params.report
    chosen = choose_format(format_name, params.architecture, grids)
    size = chosen.weight_bytes(written)
    rows = {} if report is None else report.summary()
    rows["wrote"] = f"{out} ({chosen.name}, {format_bytes(size)})"
    if grids and format_name == "auto" and chosen is DENSE:
        advice = [each.instead_of_dense(params.architecture) for each in FORMATS.values()]
        if any(advice):
            rows["note"] = " ".join(filter(None, advice))
    rows["load it"] = chosen.loading_line(params, chosen.location_of(written, str(written)))
    record = {
        "path": str(out),
        "format": chosen.name,
        "bytes": size,
        "report": report and report.to_json(),
    }
    return record, rows


def push_and_print(
    output: Output,
    record: dict[str, Any],
    rows: dict[str, str],
    repo: Repo | None,
    out: Path,
    *subfolders: str,
) -> None:
    """Upload the model or adapter in `out`, and those in its `subfolders`.

    The result is printed even if that fails.
    """
    url = None
    try:
        if repo is not None:
            output.print_note(f"Uploading to {repo.name}")
            url = repo.push(out.expanduser(), subfolders)
    finally:
        output.print_result(
            record | {"url": url}, text_table(rows | ({"pushed": url} if url else {}))
        )
