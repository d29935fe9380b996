"""What an export says about itself: `jaxoff.json` for programs, and a model card for people."""

import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path

from jaxoff.core.errors import JaxoffError
from jaxoff.core.report import Report
from jaxoff.formats.json_files import read_versioned, write_json
from jaxoff.models.params import Params, grids_of

RECORD = "jaxoff.json"
RECORD_VERSION = 1
CARD = "README.md"


def write_record(folder: Path, params: Params, format_name: str) -> None:
    report = None if params.report is None else params.report.to_json()
    record = {"version": RECORD_VERSION, "format": format_name, "source": params.assets.name, "report": report}
    write_json(folder / RECORD, record)


def read_record(folder: Path) -> tuple[str | None, Report | None]:
    """The name of the model that the export was made from, and the report. Nones if it is not an export."""
    path = folder / RECORD
    if not path.is_file():
        return None, None
    record = read_versioned(path, RECORD_VERSION)
    try:
        report = None if record["report"] is None else Report.from_json(record["report"])
        return record["source"] and str(record["source"]), report
    except (KeyError, TypeError) as error:
        raise JaxoffError(f"{path} is damaged ({error}). The model loads without it: remove it.") from error


def loading_line(params: Params, format_name: str, location: str) -> str:
    if format_name == "gguf":
        return f"llama-cli -m {shlex.quote(f'{location}/model.gguf')}"
    if format_name == "flax":
        return f"FlaxGPT2LMHeadModel.from_pretrained({location!r})  # transformers 4"
    auto_class = f"AutoModel{params.architecture.task.auto_class}"
    # transformers alone has no GPTQ kernels. auto-round brings some that also run on CPU.
    extra = ", quantization_config=AutoRoundConfig()" if format_name == "gptq" else ""
    asymmetric = format_name == "gptq" and not all(grid.symmetric for grid in grids_of(params).values())
    return f"{auto_class}.from_pretrained({location!r}{extra})" + asymmetric * "  # asymmetric GPTQ needs a GPU kernel"


def write_card(folder: Path, params: Params, format_name: str, title: str) -> None:
    source = params.assets.name
    weights_only = format_name in ("dense", "flax")
    stored = (replace(each, activation_bits=None) if weights_only else each for each in grids_of(params).values())
    grids = Counter(map(str, stored))
    facts = {"format": format_name} | {f"{count} layers": grid for grid, count in grids.items()}
    if params.report is not None:
        facts |= {"method": params.report.settings["method"]} | params.report.summary()
    front_matter = ["library_name: transformers", *params.assets.licence_lines, "tags: [jaxoff]"]
    if source and "/" in source:
        front_matter += [f"base_model: {source}", "base_model_relation: quantized"]
    lines = [
        *("---", *front_matter, "---", ""),
        *(f"# {title}", ""),
        *(f"Made with jaxoff from {source or 'a local model'}, whose licence applies.", ""),
        *("| | |", "|---|---|", *(f"| {label} | {value} |" for label, value in facts.items()), ""),
        *("```", loading_line(params, format_name, title), "```", ""),
        f"`{RECORD}` has the settings, the library versions and each block's figures.",
    ]
    (folder / CARD).write_text("\n".join(lines) + "\n", encoding="utf-8")
