"""The text of a Modelfile: the chat template, where to stop, and how to sample."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxoff.formats.ollama.chat_template import ChatTemplate

MODELFILE = "Modelfile"

# Ollama ignores the settings in a GGUF's header. These are its names for those of transformers.
_PARAMETERS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "typical_p": "typical_p",
    "repetition_penalty": "repeat_penalty",
}
# A model that asks for sampling leaves the other settings at the defaults of transformers.
_SAMPLING_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}


def modelfile(
    files: Iterable[str], template: ChatTemplate, stops: Iterable[str], settings: Mapping[str, Any]
) -> str:
    """`files` names the GGUF files, and `settings` is the model's generation config."""
    remarks = template.remarks
    if template.obstacle:
        remarks.append(f"Do not run this model in Ollama: {template.obstacle}.")
    lines = [f"FROM ./{name}" for name in files]
    lines += [f"# {line}" for remark in remarks for line in textwrap.wrap(remark, 98)]
    all_stops = dict.fromkeys((*stops, *_stop_strings(settings)))
    lines += [f'PARAMETER stop "{stop}"' for stop in all_stops if _can_be_quoted(stop)]
    lines += [f"PARAMETER {name} {value}" for name, value in _sampling(settings)]
    return "\n".join([*lines, template.command]) + "\n"


def _stop_strings(settings: Mapping[str, Any]) -> list[str]:
    given = settings.get("stop_strings")
    listed = given if isinstance(given, list) else [given]
    return [stop for stop in listed if isinstance(stop, str)]


def _can_be_quoted(text: str) -> bool:
    """A Modelfile has no escapes, so a quote could end the value, and the rest become commands."""
    return bool(text) and '"' not in text and text.replace("\n", "").isprintable()


def _sampling(settings: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    # Ollama would penalize repeats by 1.1, which no model was made for unless it says so.
    values: dict[str, float] = {"repetition_penalty": 1.0}
    if settings.get("do_sample"):
        values |= _SAMPLING_DEFAULTS
    values |= {key: settings[key] for key in _PARAMETERS if type(settings.get(key)) in (int, float)}
    if settings.get("do_sample") is False:
        values["temperature"] = 0
    for key, value in values.items():
        yield _PARAMETERS[key], int(value) if key == "top_k" else value
