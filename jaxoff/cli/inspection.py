"""What `jaxoff inspect` shows."""

from typing import Any

from jaxoff.core.display import leaf_rows
from jaxoff.core.sizes import format_bytes
from jaxoff.models.params import Params, checked_leaves, grids_of


def describe(params: Params) -> dict[str, Any]:
    leaves, grids = checked_leaves(params), grids_of(params)
    layers = {
        layer: {"grid": grid.kind, "bits": grid.bits, "group_size": grid.group_size, "symmetric": grid.symmetric}
        for layer, grid in grids.items()
    }
    return {
        "model_type": params.architecture.model_type,
        "blocks": len(params.architecture.blocks),
        "weights": sum(int(leaf.size) for leaf in leaves.values()),
        "bytes": params.nbytes,
        "quantized_layers": layers,
        "report": None if params.report is None else params.report.to_json(),
    }


def describe_in_lines(params: Params) -> list[str]:
    facts, rows = describe(params), leaf_rows(checked_leaves(params))
    size = f"{facts['weights']:,} weights in {format_bytes(facts['bytes'])}"
    width = max(len(name) for name, *_ in rows)
    lines = [f"{facts['model_type']}, {facts['blocks']} blocks, {size}", ""]
    lines += [f"{name:<{width}}  {shape}, {storage}" for name, shape, storage in rows]
    if params.report is not None:
        lines += ["", *map(str, filter(None, (*params.report.blocks, params.report.tuned))), "", repr(params.report)]
    return lines
