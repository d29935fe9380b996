"""What `jaxoff inspect` shows."""

import re
from typing import Any

from jaxoff.params import Params, checked_leaves, schemes_of
from jaxoff.sizes import format_bytes


def describe(params: Params) -> dict[str, Any]:
    leaves, schemes = checked_leaves(params), schemes_of(params)
    layers = {
        layer: {"bits": scheme.bits, "group_size": scheme.group_size, "symmetric": scheme.symmetric}
        for layer, scheme in schemes.items()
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
    facts, leaves, schemes = describe(params), checked_leaves(params), schemes_of(params)
    size = f"{facts['weights']:,} weights in {format_bytes(facts['bytes'])}"
    # Layers that differ only in their block share a line.
    blocks_by_kind: dict[tuple[str, str], list[int]] = {}
    for layer in params.architecture.layers:
        stack, block, rest = re.split(r"\.(\d+)\.", layer, maxsplit=1)
        kernel = leaves[f"{layer}.kernel"]
        storage = f"{kernel.shape[0]} x {kernel.shape[1]}, {schemes.get(layer) or kernel.dtype}"
        blocks_by_kind.setdefault((f"{stack}.{{}}.{rest}", storage), []).append(int(block))
    rows = [(name.format(_spans(blocks)), storage) for (name, storage), blocks in blocks_by_kind.items()]
    width = max(len(name) for name, _ in rows)
    lines = [f"{facts['model_type']}, {facts['blocks']} blocks, {size}", ""]
    lines += [f"{name:<{width}}  {storage}" for name, storage in rows]
    if params.report is not None:
        lines += ["", *map(str, filter(None, (*params.report.blocks, params.report.tuned))), "", repr(params.report)]
    return lines


def _spans(numbers: list[int]) -> str:
    """[0, 1, 2, 5] -> "{0-2,5}"."""
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    spans = (f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=True))
    return "{" + ",".join(spans) + "}"
