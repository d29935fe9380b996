"""Putting a new model's files in place of an old one's, without harm to whatever else is in the folder."""

import os
import shutil
import warnings
from contextlib import suppress
from itertools import count
from pathlib import Path

from jaxoff.core.errors import JaxoffWarning
from jaxoff.formats.flax import FLAX_WEIGHTS
from jaxoff.formats.gguf.writer import GGUF_WEIGHTS, MODELFILE
from jaxoff.formats.json_files import entries_of
from jaxoff.formats.record import CARD, RECORD
from jaxoff.formats.source import CHECKPOINT, CHECKPOINT_WEIGHTS, CONFIG, holds_checkpoint
from jaxoff.formats.tensor_files import INDEX, SINGLE
from jaxoff.models.assets import GENERATION_CONFIG, LICENCE_FILES, TOKENIZER_FILES

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_WEIGHTS = (SINGLE, INDEX, "model-*-of-*.safetensors", ADAPTER_WEIGHTS, FLAX_WEIGHTS, GGUF_WEIGHTS)
# What a loader would take for part of the new model, if the old one left it behind. The config is the first to go.
_LOADED = (CONFIG, ADAPTER_CONFIG, MODELFILE, *_WEIGHTS, GENERATION_CONFIG, *TOKENIZER_FILES)
# What `save` puts into a checkpoint's folder of weights, by Orbax or by itself.
_SAVED = ("_CHECKPOINT_METADATA", "commit_success.txt", "orbax.checkpoint", "state", "shards.safetensors")


def paths_at_risk(folder: Path) -> list[Path]:
    """All that a new model may remove or replace."""
    return _stale_paths(folder) + _find_paths(folder, CARD, RECORD, *LICENCE_FILES)


def replace_model(staging: Path, folder: Path) -> None:
    """The old config goes first and the new one comes last, so that no loader accepts a mixture.

    The record comes first, so that a folder whose replacement was interrupted is still known for a model's.
    """
    order = {RECORD: -1, CONFIG: 1, ADAPTER_CONFIG: 1}
    files = sorted((path for path in staging.rglob("*") if path.is_file()), key=lambda path: order.get(path.name, 0))
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
    targets = {path: folder / path.relative_to(staging) for path in files}
    stale, old_model = _stale_paths(folder), _paths_of_model(folder)
    for path in (*stale, *(target for target in targets.values() if target.parent == folder)):
        if path not in old_model:
            _set_aside(path)
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path in stale:
            path.unlink(missing_ok=True)
    if folder / CHECKPOINT in old_model:
        with suppress(OSError):
            (folder / CHECKPOINT_WEIGHTS).rmdir()  # it stays if somebody put a file of their own in it
    for path, target in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)


def _stale_paths(folder: Path) -> list[Path]:
    saved = (CHECKPOINT, *(f"{CHECKPOINT_WEIGHTS}/{name}" for name in _SAVED)) if holds_checkpoint(folder) else ()
    return _find_paths(folder, *_LOADED, *saved)


def _paths_of_model(folder: Path) -> set[Path]:
    """Names such as README.md and config.json are common. They count only where there is a model to belong to."""
    has_config = "model_type" in entries_of(folder / CONFIG)
    if not (has_config or holds_checkpoint(folder) or _find_paths(folder, RECORD, *_WEIGHTS)):
        return set()
    paths = {path for path in paths_at_risk(folder) if not path.is_dir() or path.parent.name == CHECKPOINT_WEIGHTS}
    return paths if has_config else paths - {folder / CONFIG}


def _set_aside(path: Path) -> None:
    if os.path.lexists(path):
        names = (path.with_name(f"kept-{number}-{path.name}") for number in count(1))
        kept = path.rename(next(name for name in names if not os.path.lexists(name)))
        warnings.warn(f"{path} is no part of a model, and was in the way. It is now {kept}.", JaxoffWarning, 1)


def _find_paths(folder: Path, *patterns: str) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]
