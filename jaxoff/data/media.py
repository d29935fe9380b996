"""Images, audio and chats that have them, among whatever was passed as `data`.

Nothing is fetched: a chat names files, or holds them as `data:` URLs.
"""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.data.files import suffix_of
from jaxoff.data.json_rows import read_json_rows
from jaxoff.data.limits import Limits
from jaxoff.data.text_files import TextFile

_KINDS = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff"), "image"),
    **dict.fromkeys((".wav", ".flac", ".mp3", ".ogg", ".opus"), "audio"),
}
_PART_KINDS = {"image": "image", "image_url": "image", "audio": "audio"}
_ROWS_LOOKED_AT = 1000  # of a file of chats, to see whether it has any media
_MOST_SECONDS = 30


@dataclass(frozen=True)
class Medium:
    """An "image" or "audio". `source` is a path, a `data:` URL or an image in memory."""

    kind: str
    source: Any
    where: str

    def read_image(self) -> Any:
        images = _library("PIL.Image")
        try:
            is_open = isinstance(self.source, images.Image)
            image = self.source if is_open else images.open(self._file())
            image = _library("PIL.ImageOps").exif_transpose(image).convert("RGBA")
        except (OSError, ValueError, SyntaxError, images.DecompressionBombError) as error:
            raise JaxoffError(f"{self.where} cannot be read as an image: {error}.") from error
        # What is transparent may hide any colour.
        return images.alpha_composite(images.new("RGBA", image.size, "white"), image).convert("RGB")

    def read_audio(self, rate: int) -> np.ndarray:
        """Its start, in one channel at that rate."""
        from scipy.signal import resample_poly

        soundfile = _library("soundfile")
        try:
            with soundfile.SoundFile(self._file()) as file:
                frames = file.read(_MOST_SECONDS * file.samplerate, "float32", always_2d=True)
        except (OSError, ValueError, soundfile.SoundFileError) as error:
            raise JaxoffError(f"{self.where} cannot be read as audio: {error}") from error
        if not len(frames):
            raise JaxoffError(f"{self.where} holds no sound.")
        return resample_poly(frames.mean(axis=1), rate, file.samplerate).astype(np.float32)

    def _file(self) -> io.BytesIO:
        if isinstance(self.source, Path):
            return io.BytesIO(self.source.read_bytes())
        if not (isinstance(self.source, str) and self.source.startswith("data:")):
            raise ValueError("expected a file, since jaxoff fetches no URL")
        with urlopen(self.source) as inline:
            return io.BytesIO(inline.read())


@dataclass(frozen=True)
class MediaChat:
    """Each message's content is a list of strings and `Medium`s."""

    messages: list[dict[str, Any]]
    where: str

    @property
    def media(self) -> list[Medium]:
        parts = (part for message in self.messages for part in message["content"])
        return [part for part in parts if isinstance(part, Medium)]


Item = Medium | MediaChat


def has_media(data: Any) -> bool:
    return any(map(_is_media, _entries(data)))


def split_media(data: Any) -> tuple[list[Item], Any]:
    """The items, none of whose files is read yet, and the rest of the data, or None."""
    if not has_media(data):
        return [], data
    items: list[Item] = []
    rest = []
    for number, entry in enumerate(_entries(data), start=1):
        if _is_media(entry):
            items += _items_in(entry, f"Item {number} of the data")
        else:
            rest.append(entry)
    return items, rest or None


def _entries(data: Any) -> Iterable[Any]:
    if isinstance(data, str | os.PathLike):
        return [data]
    return data if isinstance(data, list | tuple) else ()


def _is_media(entry: Any) -> bool:
    first = _items_in(entry, "The data", _ROWS_LOOKED_AT)
    return any(isinstance(item, Medium) or item.media for item in first)


def _items_in(entry: Any, where: str, most_rows: int | None = None) -> Iterator[Item]:
    if type(entry).__module__.startswith("PIL."):
        yield Medium("image", entry, where)
    elif not isinstance(entry, str | os.PathLike):
        yield from _chats_in([(where, entry)], Path())
    # pathlib raises for a long text.
    elif os.path.exists(name := os.path.expanduser(entry)):  # noqa: PTH110, PTH111
        yield from _items_at(Path(name), most_rows)


def _items_at(path: Path, most_rows: int | None) -> Iterator[Item]:
    if path.is_file() and suffix_of(path) in (".json", ".jsonl"):
        rows = read_json_rows(TextFile(path, Limits(None)), (), suffix_of(path) == ".jsonl")
        placed = ((f"{path}, {place}", row) for place, row in islice(rows, most_rows))
        yield from _chats_in(placed, path.parent)
        return
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        # macOS leaves files such as ._a.png, which are no images.
        is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
        if (kind := _KINDS.get(file.suffix.lower())) and file.is_file() and not is_hidden:
            yield Medium(kind, file, str(file))


def _chats_in(rows: Iterable[tuple[str, Any]], folder: Path) -> Iterator[MediaChat]:
    for where, row in rows:
        messages = row.get("messages") if isinstance(row, Mapping) else row
        if not isinstance(messages, list) or not messages:
            continue
        if not all(isinstance(each, Mapping) and "role" in each for each in messages):
            continue
        # TRL's chats have empty parts, and the images in a column of their own.
        listed = (row.get("images") or [row.get("image")]) if isinstance(row, Mapping) else []
        spare = iter(listed if isinstance(listed, list) else [listed])
        yield MediaChat(
            [
                {"role": each["role"], "content": list(_parts(each, spare, folder, where))}
                for each in messages
            ],
            where,
        )


def _parts(
    message: Mapping[str, Any], spare: Iterator[Any], folder: Path, where: str
) -> Iterator[str | Medium]:
    content = message.get("content") or ""
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, Mapping):
            yield str(part)
        elif kind := _PART_KINDS.get(str(part.get("type"))):
            given = (part.get(key) for key in (kind, "path", "url", "image_url"))
            source = next((each for each in given if each is not None), None)
            source = next(spare, None) if source is None else source
            if isinstance(source, Mapping):
                source = source.get("url") or source.get("path")
            if isinstance(source, str) and not source.startswith(("data:", "http:", "https:")):
                source = folder / Path(source.removeprefix("file://")).expanduser()
            yield Medium(kind, source, f"The {kind} of {where}")
        else:
            yield str(part.get("text") or "")


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise JaxoffError(
            'Images and audio need more packages: pip install "jaxoff[media]"'
        ) from error
