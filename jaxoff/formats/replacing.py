"""Whose the files in a model's folder are, and which must leave for a new model.

This module only decides. `core.disk` makes the change.
"""

import filecmp
import os
from collections.abc import Collection
from pathlib import Path

from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError
from jaxoff.formats.companions import COMMON_FILES, CONFIG, companion_patterns
from jaxoff.formats.json_files import entries_of
from jaxoff.formats.licences import is_licence
from jaxoff.formats.model_files import (
    BESIDE_WEIGHTS,
    CHECKPOINT_FILES,
    CONFIGS,
    ENTRY_POINTS,
    WEIGHTS,
)
from jaxoff.formats.record import (
    CARD,
    DOCUMENTS,
    RECORD,
    Inventory,
    digests_of,
    is_behind_link,
    ladder_files,
    unchanged_files,
    whole_files,
)
from jaxoff.formats.source import ADAPTER_CONFIG, BASE_FOLDER, holds_checkpoint
from jaxoff.formats.upgrades import is_unrecorded_base


def take_inventory(staging: Path, kept: Inventory | None = None) -> None:
    """Add the list of a new model's files to its record, if it has one.

    `kept` lists those that are in its folder already.
    """
    if not (staging / RECORD).exists():
        return
    base = staging / BASE_FOLDER
    base_files: dict[str, str] = {}
    if (base / RECORD).exists():
        take_inventory(base)
        base_files = digests_of(base, _files_in(base))
    weights = [path.relative_to(staging) for path in _weights(staging)]
    others = []
    for name in _files_in(staging):
        is_weight = name in weights or any(parent in weights for parent in name.parents)
        is_base = bool(base_files) and name.is_relative_to(BASE_FOLDER)
        if not is_weight and not is_base and name != Path(RECORD):
            others.append(name)
    names = sorted(name.as_posix() for name in weights)
    files = digests_of(staging, others)
    if kept is not None:
        names += kept.weights or ()
        files |= kept.files
    Inventory(files, names, base_files).add_to_record(staging)


def paths_at_risk(folder: Path) -> list[Path]:
    """All that a new model may remove, rename or replace."""
    return _stale_paths(folder) + _documents(folder) + owned_paths(folder)


def owned_paths(folder: Path) -> list[Path]:
    """The model in a folder that the user named, less all that may have been edited or added."""
    inventory = Inventory.read(folder)
    weights = _weights(folder)
    if inventory is not None:
        recorded = [folder / RECORD, *unchanged_files(folder, inventory.files)]
        if inventory.weights is not None:
            named = {folder / name for name in inventory.weights}
            return recorded + [path for path in weights if path in named]
    else:
        recorded = []
    # Without a list of all its files, a model is known by their names.
    has_config = "model_type" in entries_of(folder / CONFIG)
    if not (has_config or weights or recorded):
        return []
    settings = _find_paths(folder, *CONFIGS)
    if not has_config:
        settings = [path for path in settings if path.name != CONFIG]
    elif inventory is None:
        settings += _find_paths(folder, *COMMON_FILES)
    return recorded + weights + [path for path in settings if not path.is_dir()]


def check_base(folder: Path) -> None:
    """Raise unless an adapter in `folder` may put its base into the subfolder."""
    _sort_out_base(folder)


def replace_model(staging: Path, folder: Path, kept: Collection[str] = ()) -> None:
    """Put the files of `staging` in place of the model in `folder`, but for the files `kept`.

    The old config leaves first and the new one arrives last, so that no loader accepts a
    mixture. The record leaves last and arrives first, so that it covers what a kill leaves.
    """
    inventory = Inventory.read(folder)
    take_inventory(staging, inventory and inventory.only(kept))
    arriving = sorted(_files_in(staging), key=_arrival_order)
    owned = set(owned_paths(folder))
    leaving = list({*_stale_paths(folder), *owned} - {folder / name for name in kept})
    has_checksums = inventory is not None and bool(inventory.files)
    if owned and not has_checksums and _documents(staging):
        leaving += _documents(folder)  # They may be the old model's.
    if (staging / BASE_FOLDER / RECORD).exists():
        leaving_base, owned_base = _sort_out_base(folder)
        leaving += leaving_base
        owned.update(owned_base)
    for name in arriving:
        path = _obstacle(folder, name)
        if path is None:
            continue
        leaving.append(path)
        if path not in owned and path == folder / name and is_copy(path, staging / name):
            owned.add(path)  # Its bytes come back, so nothing is lost.
    # What is inside a folder that leaves goes with it.
    distinct = set(leaving)
    outermost = [path for path in distinct if distinct.isdisjoint(path.parents)]
    outermost.sort(key=lambda path: _arrival_order(path.relative_to(folder)), reverse=True)
    disk.commit(disk.Replacement(folder, staging, outermost, owned, arriving, folder))


def _sort_out_base(folder: Path) -> tuple[list[Path], list[Path]]:
    """The paths that must leave for a new base, and those of them that may be removed.

    The user named `folder` and not its subfolder, so here only checksums make a file jaxoff's.
    """
    base = folder / BASE_FOLDER
    if not os.path.lexists(base):
        return [], []
    if base.is_dir() and not base.is_symlink():
        inventory = Inventory.read(folder)
        is_lone_export = inventory is None and Inventory.read(base) is not None
        if is_lone_export and is_unrecorded_base(base, folder / ADAPTER_CONFIG):
            return [base], []  # No checksums show that it is unchanged, so it is kept whole.
        owned = []
        if inventory is not None:
            owned = unchanged_files(base, inventory.base)
        weights = _weights(base)
        is_other_model = "model_type" in entries_of(base / CONFIG) and not owned
        if set(weights) <= set(owned) and not is_other_model:
            return _stale_paths(base) + owned, owned
    raise JaxoffError(
        f"The adapter's base would go into {base}, but jaxoff did not write what is there for "
        "this adapter, or it has changed since. Move it, or choose another folder."
    )


def _arrival_order(name: Path) -> tuple[int, Path]:
    if name == Path(RECORD):
        return 0, name
    if name.name not in ENTRY_POINTS:
        return 1, name
    if len(name.parts) > 1:
        return 2, name
    return 3, name


def _obstacle(folder: Path, name: Path) -> Path | None:
    """What has the name of a new file, or is a link or a file where it needs a folder."""
    for parent in reversed(name.parents[:-1]):
        path = folder / parent
        if path.is_symlink() or path.is_file():
            return path
    if os.path.lexists(folder / name):
        return folder / name
    return None


def is_copy(path: Path, new: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    return filecmp.cmp(path, new, shallow=False)


def _stale_paths(folder: Path) -> list[Path]:
    """What a loader would take for part of the new model, if it stayed."""
    patterns = (*CONFIGS, *BESIDE_WEIGHTS, *companion_patterns(folder), RECORD)
    return _weights(folder) + _find_paths(folder, *patterns)


def _documents(folder: Path) -> list[Path]:
    paths = _find_paths(folder, *DOCUMENTS)
    return [path for path in paths if path.name == CARD or is_licence(path.name)]


def _weights(folder: Path) -> list[Path]:
    paths = [path for path in _find_paths(folder, *WEIGHTS) if not path.is_dir()]
    if holds_checkpoint(folder):
        paths += _find_paths(folder, *CHECKPOINT_FILES)
    return paths + whole_files(folder, ladder_files(entries_of(folder / RECORD)))


def _files_in(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


def _find_paths(folder: Path, *patterns: str) -> list[Path]:
    """The paths that match, except those behind a link to another folder."""
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return [path for path in paths if not is_behind_link(folder, path.relative_to(folder))]
