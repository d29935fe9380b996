"""The plots of `compare.py`."""

from pathlib import Path
from typing import Any

from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

_COLOURS = {"jaxoff": "C0", "gptq": "C1", "llama.cpp": "C2", "auto-round": "C3"}
_TEXTS = {"wikitext": "text like the calibration's", "technical": "other text"}
_LEGEND_INCHES = 2.3  # of a column
Results = list[dict[str, Any]]


def plot_times(results: Results, path: Path) -> None:
    runs = _runs_of(results)
    widths = sorted({result["target"] for result in results}, reverse=True)
    figure = Figure(figsize=(3 + 4 * len(widths), 4.4), layout="constrained")
    handles = {}
    for axes, bits in zip(figure.subplots(1, len(widths), squeeze=False)[0], widths, strict=True):
        for result in (result for result in results if result["target"] == bits):
            point = result["cpu_seconds"], result["mean"]["kl"]
            handles[result["run"]] = axes.scatter(*point, **_style(result["run"], runs))
        axes.set(title=f"{bits} bits", xlabel="CPU seconds", ylabel="mean KL", xscale="log")
        axes.margins(0.1)
        axes.set_ylim(bottom=0)
        _mark_round_numbers(axes.xaxis)
        axes.grid(alpha=0.3)
    _save(figure, handles, runs, path)


def plot_sizes(results: Results, path: Path) -> None:
    """A column for each model, and a row for each text."""
    runs = _runs_of(results)
    models = list(dict.fromkeys(result["model"] for result in results))
    figure = Figure(figsize=(1 + 3.2 * len(models), 5.6), layout="constrained")
    handles = {}
    for row, (text, title) in zip(
        figure.subplots(2, len(models), squeeze=False), _TEXTS.items(), strict=True
    ):
        row[0].set_ylabel(f"KL, {title}")
        for axes, model in zip(row, models, strict=True):
            own = sorted(
                (result for result in results if result["model"] == model),
                key=lambda each: each["bytes"],
            )
            for run in {result["run"] for result in own}:
                points = [
                    (each["bytes"] / 1e6, each[text]["kl"]) for each in own if each["run"] == run
                ]
                (handles[run],) = axes.plot(*zip(*points, strict=True), **_style(run, runs))
            for result in (result for result in own if result["run"] == "llama.cpp"):
                point = result["bytes"] / 1e6, result[text]["kl"]
                axes.annotate(
                    result["target"],
                    point,
                    (0, 6),
                    textcoords="offset points",
                    fontsize=8,
                    ha="center",
                )
            axes.set(title=Path(model).name, xlabel="file, MB", yscale="log")
            _mark_round_numbers(axes.yaxis)
            axes.margins(0.15)
            axes.grid(alpha=0.3)
    _save(figure, handles, runs, path)


def plot_ladders(results: Results, path: Path) -> None:
    """Of one model: a line for each ladder, and one for llama.cpp."""
    results = [each for each in results if "ladder" in each or each["run"] == "llama.cpp"]
    runs = _runs_of(results)
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.subplots()
    handles = {}
    for run in runs:
        own = sorted((each for each in results if each["run"] == run), key=lambda x: x["bytes"])
        points = {each["target"]: (each["bytes"] / 1e6, each["mean"]["kl"]) for each in own}
        (handles[run],) = axes.plot(*zip(*points.values(), strict=True), **_style(run, runs))
        for target, point in points.items() if run == "llama.cpp" else ():
            axes.annotate(target, point, (5, 4), textcoords="offset points", fontsize=8)
    title = Path(results[0]["model"]).name
    axes.set(title=title, xlabel="file, MB", ylabel="mean KL", yscale="log")
    _mark_round_numbers(axes.yaxis)
    axes.margins(0.08)
    axes.grid(alpha=0.3)
    _save(figure, handles, runs, path)


def _mark_round_numbers(logarithmic: Axis) -> None:
    logarithmic.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    logarithmic.set_major_formatter("{x:g}")


def _runs_of(results: Results) -> list[str]:
    return sorted({result["run"] for result in results})


def _style(run: str, runs: list[str]) -> dict[str, str]:
    tool = run.split()[0]
    return {
        "color": _COLOURS[tool],
        "marker": "os^DvP*X<>ph"[[each for each in runs if each.startswith(tool)].index(run)],
    }


def _save(figure: Figure, handles: dict[str, Any], runs: list[str], path: Path) -> None:
    columns = int(figure.get_figwidth() / _LEGEND_INCHES)
    figure.legend(
        [handles[run] for run in runs],
        runs,
        loc="outside lower center",
        ncols=columns,
        frameon=False,
    )
    figure.savefig(path, dpi=110)
