"""`jaxoff inspect`."""

import math
from pathlib import Path
from typing import Annotated, Any

import jaxoff
from jaxoff.cli import cluster
from jaxoff.cli.arguments import Model, Plot, Revision, load_model
from jaxoff.cli.by_torch import torch_engine
from jaxoff.cli.flags import option, takes_output
from jaxoff.cli.ladder import ModelSource
from jaxoff.cli.output import Output
from jaxoff.core.config import Config
from jaxoff.core.display import Contents, leaf_rows
from jaxoff.core.errors import JaxoffError
from jaxoff.core.report import Report
from jaxoff.core.sizes import format_bytes


@takes_output
def inspect(
    model: Model,
    output: Output,
    revision: Revision = None,
    plot: Plot = None,
    ignore_code: Annotated[bool, option("As for quantize.", "--ignore-code")] = False,
) -> None:
    """Show a model's size, its layers' grids, and the figures of the run that made it."""
    cfg = Config(ignore_code=ignore_code)
    if engine := torch_engine(cfg, ModelSource(model, revision, None)):
        contents = engine.contents_of(engine.open_model(model, cfg, revision))
    else:
        contents = _contents_of(load_model(model, cfg, revision))
    output.print_result(_describe(contents), "\n".join(_describe_in_lines(contents)))
    plot_report(contents.report, plot)


def plot_report(report: Report | None, path: Path | None) -> None:
    if path is not None and cluster.prints():
        if report is None:
            raise JaxoffError("The model has no report to draw: jaxoff did not quantize it.")
        report.plot(path)


def _contents_of(params: "jaxoff.Params") -> Contents:
    from jaxoff.models.params import checked_leaves, grids_of

    return Contents(
        model_type=params.architecture.model_type,
        blocks=len(params.chain.blocks),
        leaves=checked_leaves(params),
        grids=grids_of(params),
        nbytes=params.nbytes,
        report=params.report,
    )


def _describe(contents: Contents) -> dict[str, Any]:
    layers = {
        layer: {
            "grid": grid.kind,
            "bits": grid.bits,
            "group_size": grid.group_size,
            "symmetric": grid.symmetric,
        }
        for layer, grid in contents.grids.items()
    }
    return {
        "model_type": contents.model_type,
        "blocks": contents.blocks,
        "weights": sum(math.prod(leaf.shape) for leaf in contents.leaves.values()),
        "bytes": contents.nbytes,
        "quantized_layers": layers,
        "report": None if contents.report is None else contents.report.to_json(),
    }


def _describe_in_lines(contents: Contents) -> list[str]:
    facts = _describe(contents)
    rows = leaf_rows(contents.leaves)
    size = f"{facts['weights']:,} weights in {format_bytes(facts['bytes'])}"
    width = max(len(name) for name, *_ in rows)
    lines = [f"{facts['model_type']}, {facts['blocks']} blocks, {size}", ""]
    lines += [f"{name:<{width}}  {shape}, {storage}" for name, shape, storage in rows]
    if contents.report is not None:
        lines += ["", *contents.report.describe()]
    return lines
