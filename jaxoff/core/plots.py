"""The pictures of a report and of a ladder.

matplotlib is imported late, and without pyplot, whose state is the caller's.
"""

import io
import os
import re
import statistics
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import BlockFitted
from jaxoff.core.sizes import format_bytes

_SUFFIXES = (".png", ".svg", ".pdf")


def check_can_draw(path: str | os.PathLike[str] | None) -> None:
    if not find_spec("matplotlib"):
        raise JaxoffError("Plots need matplotlib. Install jaxoff's `plot` extra.")
    if path is not None and (
        Path(path).suffix.lower() not in _SUFFIXES or not os.access(Path(path).parent, os.W_OK)
    ):
        raise JaxoffError(
            f"The plot's file is {path}; expected a {', '.join(_SUFFIXES)} in a folder that exists."
        )


def draw(
    blocks: Sequence[BlockFitted], memory: Mapping[str, int], path: str | os.PathLike[str] | None
) -> Any:
    check_can_draw(path)
    from matplotlib.figure import Figure

    class Picture(Figure):
        def _repr_png_(self) -> bytes:
            self.savefig(png := io.BytesIO(), format="png")
            return png.getvalue()

    figure = Picture(figsize=(10, 5.4), dpi=90, layout="constrained")
    (losses, tiers), (errors, widths) = figure.subplots(2, 2)
    _draw_losses(losses, blocks)
    bars = tiers.barh(list(memory), list(memory.values()))
    tiers.bar_label(bars, list(map(format_bytes, memory.values())), padding=3)
    tiers.set(title="Planned peak by tier", xticks=[], xlim=(0, 1.25 * max([1, *memory.values()])))
    tiers.invert_yaxis()
    has_outputs = any(
        "output_error" in figures for block in blocks for figures in block.layers.values()
    )
    error, of = ("output_error", "each layer's output") if has_outputs else ("error", "the weights")
    _draw_layers(errors, blocks, error).set_title(f"Relative error of {of}")
    _draw_layers(widths, blocks, "bits").set_title("Bits")
    for axes in (losses, errors, widths):
        axes.set_xlabel("block")
        axes.locator_params(axis="x", integer=True)
    try:
        if path is not None:
            figure.savefig(path)
    except OSError as error:
        raise JaxoffError(f"Writing {path} failed: {error.strerror}.") from error
    return figure


def draw_sizes(points: Mapping[str, tuple[int, float]], file: BinaryIO) -> None:
    """A PNG of each size's bytes and KL, by its tag, from the smallest on."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(7, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.semilogy(*zip(*points.values(), strict=True), "o-")
    for tag, point in points.items():
        axes.annotate(tag, point, (5, 4), textcoords="offset points", fontsize="small")
    axes.set(xlabel="size", ylabel="held-out KL, nats per token")
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.margins(0.12)
    axes.grid(alpha=0.3, which="both")
    figure.savefig(file, format="png")


def _draw_losses(axes: Any, blocks: Sequence[BlockFitted]) -> None:
    axes.set_title("Held-out loss")
    if not any(block.loss_after for block in blocks):
        axes.text(
            0.5, 0.5, "not measured: there was no data", ha="center", transform=axes.transAxes
        )
        return
    axes.semilogy(
        [block.loss_before for block in blocks],
        ".-",
        color="grey",
        label="before: this block rounded",
    )
    axes.semilogy([block.loss_after for block in blocks], ".-", label="after fitting")
    axes.legend(frameon=False)


def _draw_layers(axes: Any, blocks: Sequence[BlockFitted], figure: str) -> Any:
    """A row for each kind of layer, and a column for each block. Experts show as their mean."""
    from matplotlib import colormaps

    cells: dict[str, list[list[float]]] = {}
    for index, block in enumerate(blocks):
        for layer, figures in block.layers.items():
            kind = re.sub(r"^layer\.\d+\.", "", layer.removeprefix(f"{block.name}."))
            kind = re.sub(r"(?<=experts\.)\d+", "*", kind)
            cells.setdefault(kind, [[] for _ in blocks])[index].append(
                figures.get(figure, float("nan"))
            )
    rows = {
        kind: [statistics.mean(cell or [float("nan")]) for cell in row]
        for kind, row in cells.items()
    }
    if rows:
        by_width = {"cmap": colormaps["viridis"].resampled(8), "vmin": 0.5, "vmax": 8.5}
        steps = by_width if figure == "bits" else {"cmap": "Oranges"}
        axes.figure.colorbar(
            axes.imshow(list(rows.values()), aspect="auto", interpolation="nearest", **steps)
        )
        axes.set_yticks(range(len(rows)), list(rows), fontsize="small")
    return axes
