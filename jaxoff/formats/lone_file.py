"""An export that is one file under the user's own name for it, such as `out.gguf`.

The folder around it is the user's. It gets no card and no record, and each file that the format
writes for the user to edit has the model's name before its own, as `out.Modelfile` has.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError
from jaxoff.formats.base import Format
from jaxoff.formats.destination import check_room, hold_staging
from jaxoff.formats.registry import FORMATS
from jaxoff.formats.replacing import is_copy
from jaxoff.formats.source import exported_file
from jaxoff.models.assets import Assets


def format_of_file(path: Path) -> Format | None:
    """The format whose files have this suffix. None if the path stands for a folder."""
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on long names
        return None
    for each in FORMATS.values():
        if each.single_file and path.suffix.lower() == each.single_file.suffix:
            return each
    return None


def format_for_path(path: Path, name: str) -> str:
    """The name of the format that is asked for, or for "auto" the one that a suffix stands for."""
    own = format_of_file(path)
    if own is None:
        return name
    if name not in ("auto", own.name):
        raise JaxoffError(
            f"{path} names a file in the format {own.name!r}, but the format {name!r} is asked "
            "for, by name or by a recipe. Give a folder for that."
        )
    return own.name


def check_file_destination(
    path: Path, chosen: Format, source: Assets, overwrite: bool, needed_bytes: int
) -> None:
    if not path.name.isprintable():
        raise JaxoffError(f"The name {path.name!r} is not plain text. Choose another.")
    if path.parent.resolve() / path.name in source.lone_files:
        raise JaxoffError(
            f"{path} is the source model's file, which is never overwritten. Choose another."
        )
    exported = exported_file(path.parent)
    if exported and path.name in exported.reader.part_names(exported.name):
        raise JaxoffError(
            f"{path} is part of the export in {path.parent}. To replace that, give the folder."
        )
    for each in (path, *_files_beside(path, chosen)):
        if os.path.lexists(each) and not overwrite:
            raise JaxoffError(
                f"{each} exists. Choose another name, or pass --overwrite (overwrite=True)."
            )
    check_room(path, path.parent, _work_folder(path), needed_bytes)


@contextmanager
def stage_file(path: Path, chosen: Format) -> Iterator[Path]:
    """A scratch folder for the format's files, which take their names if the block ends well.

    Only the model's own file is replaced. Any other that is in the way is renamed.
    """
    work = _work_folder(path)
    with hold_staging(path, work, work.with_suffix(".lock")):
        written = work / "written"
        named = work / "named"
        written.mkdir()
        named.mkdir()
        yield written
        rename_export(written, named, chosen, path.stem, path.suffix)
        beside = [x for x in _files_beside(path, chosen) if (named / x.name).exists()]
        targets = [path, *beside]
        owned = {path, *(target for target in beside if is_copy(target, named / target.name))}
        leaving = [target for target in targets if os.path.lexists(target)]
        arriving = [Path(target.name) for target in reversed(targets)]
        disk.commit(disk.Replacement(path.parent, named, leaving, owned, arriving, work))


def rename_export(
    written: Path,
    named: Path,
    chosen: Format,
    stem: str,
    suffix: str | None = None,
    vision_stem: str | None = None,
) -> list[str]:
    """Move the format's files between two work folders, and name them for `stem`.

    Returns the new names of the weights. `vision_stem` is that of a vision file which was written
    apart from them, for several models.
    """
    reader = chosen.single_file
    assert reader is not None
    usual = Path(reader.exported_name).stem
    parts = sorted(path.name for path in written.glob(reader.exported_parts))
    names = {part: stem + part.removeprefix(usual) for part in parts}
    names[reader.exported_name] = stem + (suffix or reader.suffix)
    weights = parts or [reader.exported_name]
    for name in weights:
        disk.move_work(written / name, named / names[name])
    mentions = re.compile(b"|".join(re.escape(f"./{name}".encode()) for name in names))
    for name, new_name in names_beside(stem, chosen).items():
        if not (written / name).exists():
            continue
        if name in chosen.optional_files:
            disk.move_work(written / name, named / new_name)
        else:
            # The files are named in the first lines, and a user's template may follow.
            text = (written / name).read_bytes()
            for optional, pattern in chosen.optional_files.items():
                renamed = pattern.format(vision_stem or stem)
                text = text.replace(f"./{optional}".encode(), f"./{renamed}".encode(), 1)
            text = mentions.sub(
                lambda old: f"./{names[old[0].decode()[2:]]}".encode(),
                text,
                count=3 if parts else 1,
            )
            disk.create_with(named / new_name, text)
    return [names[name] for name in weights]


def names_beside(stem: str, chosen: Format) -> dict[str, str]:
    """Those of the files beside a model of that name, by their names in an export's folder."""
    optional = {name: pattern.format(stem) for name, pattern in chosen.optional_files.items()}
    return {name: f"{stem}.{name}" for name in chosen.editable_files} | optional


def _files_beside(path: Path, chosen: Format) -> list[Path]:
    return list(map(path.with_name, names_beside(path.stem, chosen).values()))


def _work_folder(path: Path) -> Path:
    """Each file has its own, since several jobs may write into one folder."""
    digest = hashlib.sha256(os.fsencode(path.name)).hexdigest()
    return path.with_name(f".jaxoff-partial-{digest[:16]}")
