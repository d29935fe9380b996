"""Putting a new model's files in place of an old one's, without harm to whatever else is in the folder."""

import os
import shutil
import warnings
from contextlib import suppress
from itertools import count
from pathlib import Path

from jaxoff.core.errors import JaxoffWarning
from jaxoff.formats.companions import COMMON_FILES, CONFIG, companion_patterns
from jaxoff.formats.flax import FLAX_WEIGHTS
from jaxoff.formats.gguf.header import GGUF_WEIGHTS
from jaxoff.formats.gguf.writer import MODELFILE
from jaxoff.formats.json_files import entries_of
from jaxoff.formats.record import DOCUMENTS, RECORD, recorded_files
from jaxoff.formats.source import (
    ADAPTER_CONFIG,
    ADAPTER_PICKLE,
    ADAPTER_WEIGHTS,
    CHECKPOINT,
    CHECKPOINT_CARRIED,
    CHECKPOINT_WEIGHTS,
    TREE,
    TREE_WEIGHTS,
    holds_checkpoint,
)
from jaxoff.formats.tensor_files import INDEX, SINGLE
from jaxoff.models.assets import find_files

_WEIGHTS = (
    *(SINGLE, INDEX, "model-*-of-*.safetensors", ADAPTER_WEIGHTS, ADAPTER_PICKLE, FLAX_WEIGHTS, GGUF_WEIGHTS),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin", "tf_model.h5", "rust_model.ot"),
    *("consolidated.safetensors", "consolidated-*-of-*.safetensors", TREE, TREE_WEIGHTS),
)
# Beside a model, files of these names are certain to be its own.
_SETTINGS = (CONFIG, ADAPTER_CONFIG, MODELFILE, "quantize_config.json", "quantization_config.json", *COMMON_FILES)
# What `save` puts into a checkpoint's folder of weights, by Orbax or by itself.
_SAVED = ("_CHECKPOINT_METADATA", "commit_success.txt", "orbax.checkpoint", "state", "shards.safetensors")


def paths_at_risk(folder: Path) -> list[Path]:
    """All that a new model may remove, rename or replace."""
    return _stale_paths(folder) + _find_paths(folder, RECORD, *DOCUMENTS) + (recorded_files(folder) or [])


def replace_model(staging: Path, folder: Path) -> None:
    """The old config goes first and the new one comes last, so that no loader accepts a mixture.

    There is always a record, the old or the new, so that a folder whose replacement was interrupted is still known
    for a model's.
    """
    order = {Path(RECORD): -1, Path(CONFIG): 1, Path(ADAPTER_CONFIG): 1, Path(TREE): 1}
    names = (path.relative_to(staging) for path in staging.rglob("*") if path.is_file())
    files = sorted(names, key=lambda name: order.get(name, 0))
    for name in files:
        with (staging / name).open("rb") as file:
            os.fsync(file.fileno())
    old_model, unclaimed = _sort_out(folder)
    unclaimed = unclaimed if Path(RECORD) in files else []  # an adapter brings no documents
    for path in dict.fromkeys((*_stale_paths(folder), *old_model, *unclaimed, *(folder / name for name in files))):
        if path not in old_model:
            _set_aside(path)
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path != folder / RECORD or Path(RECORD) not in files:
            path.unlink(missing_ok=True)
    for subfolder in {path.parent for path in old_model} - {folder}:
        with suppress(OSError):
            subfolder.rmdir()  # it stays if somebody put a file of their own in it
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)


def _stale_paths(folder: Path) -> list[Path]:
    """What a loader would take for part of the new model, if it stayed. The config is the first to go."""
    return _certain_paths(folder) + _find_paths(folder, *companion_patterns(folder))


def _certain_paths(folder: Path) -> list[Path]:
    saved = (
        (CHECKPOINT, CHECKPOINT_CARRIED, *(f"{CHECKPOINT_WEIGHTS}/{name}" for name in _SAVED))
        if holds_checkpoint(folder)
        else ()
    )
    return _find_paths(folder, *_SETTINGS, *_WEIGHTS, *saved)


def _sort_out(folder: Path) -> tuple[list[Path], list[Path]]:
    """The old model's files, and the documents that may be either its own or the user's.

    Names such as README.md and config.json are common. They count only where there is a model to belong to.
    """
    has_config = "model_type" in entries_of(folder / CONFIG)
    if not (has_config or holds_checkpoint(folder) or _find_paths(folder, RECORD, *_WEIGHTS)):
        return [], []
    recorded = recorded_files(folder)
    unclaimed = find_files(folder, DOCUMENTS) if recorded is None else []
    paths = (*_certain_paths(folder), *(recorded or ()), *_find_paths(folder, RECORD))
    own = (path for path in paths if not path.is_dir() or path.parent.name == CHECKPOINT_WEIGHTS)
    return [path for path in own if has_config or path != folder / CONFIG], unclaimed


def _set_aside(path: Path) -> None:
    if os.path.lexists(path):
        names = (path.with_name(f"kept-{number}-{path.name}") for number in count(1))
        kept = path.rename(next(name for name in names if not os.path.lexists(name)))
        message = f"{path} is no part of a model that jaxoff may remove, and was in the way. It is now {kept}."
        warnings.warn(message, JaxoffWarning, stacklevel=1)


def _find_paths(folder: Path, *patterns: str) -> list[Path]:
    """None behind a link to another folder."""
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return [path for path in paths if path.parent == folder or not path.parent.is_symlink()]
