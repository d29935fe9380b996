"""`jaxoff inspect`."""

from pathlib import Path
from typing import Annotated, Any

import jaxoff
from jaxoff.cli import cluster
from jaxoff.cli.arguments import Model, Plot, Revision, load_model
from jaxoff.cli.flags import option, takes_output
from jaxoff.cli.output import Output
from jaxoff.core.config import Config
from jaxoff.core.display import leaf_rows
from jaxoff.core.errors import JaxoffError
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
    params = load_model(model, Config(ignore_code=ignore_code), revision)
    output.print_result(_describe(params), "\n".join(_describe_in_lines(params)))
    plot_report(params, plot)


def plot_report(params: "jaxoff.Params", path: Path | None) -> None:
    if path is not None and cluster.prints():
        if params.report is None:
            raise JaxoffError("The model has no report to draw: jaxoff did not quantize it.")
        params.report.plot(path)


def _describe(params: "jaxoff.Params") -> dict[str, Any]:
    from jaxoff.models.params import checked_leaves, grids_of

    leaves = checked_leaves(params)
    grids = grids_of(params)
    layers = {
        layer: {
            "grid": grid.kind,
            "bits": grid.bits,
            "group_size": grid.group_size,
            "symmetric": grid.symmetric,
        }
        for layer, grid in grids.items()
    }
    return {
        "model_type": params.architecture.model_type,
        "blocks": len(params.chain.blocks),
        "weights": sum(int(leaf.size) for leaf in leaves.values()),
        "bytes": params.nbytes,
        "quantized_layers": layers,
        "report": None if params.report is None else params.report.to_json(),
    }


def _describe_in_lines(params: "jaxoff.Params") -> list[str]:
    from jaxoff.models.params import checked_leaves

    facts = _describe(params)
    rows = leaf_rows(checked_leaves(params))
    size = f"{facts['weights']:,} weights in {format_bytes(facts['bytes'])}"
    width = max(len(name) for name, *_ in rows)
    lines = [f"{facts['model_type']}, {facts['blocks']} blocks, {size}", ""]
    lines += [f"{name:<{width}}  {shape}, {storage}" for name, shape, storage in rows]
    if params.report is not None:
        lines += ["", *params.report.describe()]
    return lines
