"""Which code runs a model: a built-in family's in Flax, or the model's own in PyTorch."""

import re
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from jaxoff.core.config import SKIP, Config
from jaxoff.core.errors import JaxoffError
from jaxoff.data.media import has_media
from jaxoff.formats.json_files import entries_of
from jaxoff.formats.loading import Location, find_with_adapters
from jaxoff.formats.quantization_config import was_run_by_torch
from jaxoff.formats.record import RECORD
from jaxoff.formats.source import Source, holds_checkpoint
from jaxoff.models.families import FAMILIES, is_built_in
from jaxoff.models.multimodal import TOWERS, Multimodal

_PACKAGES = ("torch", "accelerate", "compressed_tensors")


def torch_engine_for(
    source: Location, cfg: Config, revision: str | None = None, adapter: Location | None = None
) -> Any:
    """The package `jaxoff_torch.engine`, or None for a job on a built-in family."""
    reason = "The engine is 'torch'" if cfg.engine == "torch" else None
    # Whatever is wrong with the model, opening it says so, after the checks that are quicker.
    with suppress(JaxoffError):
        reason = reason or _why_torch(find_with_adapters(source, revision, adapter)[0], cfg)
    if reason is None:
        return None
    if not all(map(find_spec, _PACKAGES)):
        raise JaxoffError(
            f"{reason}, so the model's own PyTorch code must run it. Install that with: "
            'pip install "jaxoff[torch]"'
        )
    import jaxoff_torch.engine

    return jaxoff_torch.engine


def _why_torch(found: Source, cfg: Config) -> str | None:
    if found.file is not None or holds_checkpoint(found.folder):
        return None
    model_type = found.config().get("model_type")
    if not isinstance(model_type, str):
        return None
    if model_type not in FAMILIES:
        return f"The model_type {model_type!r} is not built in"
    if not issubclass(FAMILIES[model_type], Multimodal):
        return None
    if not is_built_in(found.config()):
        return f"The class or the language model of this {model_type!r} is not built in"
    if has_media(cfg.data):
        return "The data has images or audio"
    if any(names_tower(pattern) for pattern, action in cfg.rules if action != SKIP):
        return "A rule names another tower than the language model"
    if was_run_by_torch(entries_of(found.folder / RECORD)):
        return "Its other towers may be quantized"
    return None


def names_tower(pattern: str) -> bool:
    return any(re.search(words, pattern) for words in TOWERS.values())
