"""A ladder's folder. It grows by one size at a time, and is ready to publish after each."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError
from jaxoff.core.ladder import Ladder, Size, Sizes
from jaxoff.formats.base import Format
from jaxoff.formats.destination import check_destination, holding_folder
from jaxoff.formats.exporting import Fetch, run_export, write_export, write_weights
from jaxoff.formats.importance import Importance
from jaxoff.formats.json_files import entries_of
from jaxoff.formats.ladder_card import write_ladder_card
from jaxoff.formats.licences import licences_among
from jaxoff.formats.lone_file import names_beside, rename_export
from jaxoff.formats.record import LADDER, RECORD, SHARED_FILES, Inventory, is_ladder, whole_files
from jaxoff.formats.replacing import replace_model, take_inventory
from jaxoff.formats.runtimes import card_caveats
from jaxoff.formats.upgrades import RECORD_FORMAT
from jaxoff.models.params import Params, checked_leaves
from jaxoff.parallel import hosts

_CONTEXT = 8192  # tokens, for which the card counts a cache
_CACHE_ITEMSIZE = 2
_RUNTIME_SHARE = 0.1  # of the weights and the cache, for the runtime's own buffers
_LONGEST_NAME = 128
_OF_SOURCE = "source:"  # before the name of a leaf at full precision

SharedFiles = dict[str, dict[str, int]]  # by each of `SHARED_FILES`, the bytes of each such file


def identity_in(folder: Path) -> str | None:
    """That of the ladder in the folder, if it holds one."""
    record = entries_of(folder / RECORD)
    return str(record.get("identity")) if is_ladder(record) else None


def check_may_hold_ladder(
    folder: Path, source: Params, overwrite: bool, needed_bytes: int = 0
) -> None:
    """All that can be checked before the model's weights are read."""

    def on_first() -> None:
        may_write = overwrite or identity_in(folder) is not None
        check_destination(folder, source.assets.folders, may_write, needed_bytes)

    hosts.run_on_first(on_first)


class LadderFolder:
    """Of several processes all call each method, and the first one looks and writes.

    Args:
        source: the model at full precision.
        identity: stands for that model, its data and `settings`. Sizes that share it belong
            together, and any others are replaced.
        settings: those that all sizes share.
    """

    def __init__(
        self, path: Path, source: Params, chosen: Format, identity: str, settings: Mapping[str, Any]
    ) -> None:
        self._path = path
        self._source = source
        self._format = chosen
        self._identity = identity
        self._settings = settings
        self._context = min(_CONTEXT, source.architecture.positions.trained)

    def check(self, overwrite: bool, needed_bytes: int) -> None:
        found = hosts.gather_values(identity_in(self._path))[0]
        if found not in (None, self._identity) and not overwrite:
            raise JaxoffError(
                f"{self._path} holds a ladder of another model, other data or other settings. To "
                "add a size, give the same as before. To replace all its sizes, pass --overwrite "
                "(overwrite=True)."
            )
        check_may_hold_ladder(self._path, self._source, overwrite, needed_bytes)

    def read(self) -> Ladder:
        """The sizes that are there already."""
        found: list[Any] = []
        hosts.run_on_first(lambda: found.extend(size.to_json() for size in self._sizes()))
        sizes = map(Size.from_json, hosts.gather_values(found)[0])
        return Ladder(self._path, tuple(sizes), self._context)

    @property
    def has_importance(self) -> bool:
        return hosts.gather_values(bool(self._shared("importance")))[0]

    def add(
        self, tag: str, params: Params, importance: Importance | None, split_bytes: int
    ) -> None:
        """Write a quantized model as the size `tag`, and the documents anew."""

        def write(fetch: Fetch) -> None:
            with self._adding() as (staging, kept):
                size = self._write_size(staging, tag, params, fetch, split_bytes)
                sizes = sorted([*kept, size], key=lambda each: each.nbytes)
                shared = self._write_shared(staging, fetch, importance)
                ladder = Ladder(self._path, tuple(sizes), self._context)
                caveats = card_caveats(params, self._format, fetch)
                matrix = list(shared["importance"])
                write_ladder_card(
                    staging, params, self._format, ladder, matrix, caveats, self._name
                )
                self._write_record(staging, ladder, shared)
                files = licences_among(params.assets.files, params.assets.licence)
                replace(params.assets, files=files).write(staging)

        leaves = checked_leaves(self._source).items()
        run_export(params, write, {_OF_SOURCE + name: leaf for name, leaf in leaves})

    @contextmanager
    def _adding(self) -> Iterator[tuple[Path, list[Size]]]:
        """A scratch folder whose files join the sizes that are there, and those sizes."""
        with holding_folder(self._path) as staging:
            sizes = self._sizes()
            yield staging, sizes
            kept = [name for key in SHARED_FILES for name in self._shared(key)]
            inventory = Inventory.read(self._path)
            listed = inventory.files if inventory else {}
            for size in sizes:
                kept += [*size.files, *names_beside(size.stem, self._format).values()]
                kept += [name for name in listed if name.startswith(f"{size.path}/")]
            replace_model(staging, self._path, kept)

    def _write_size(
        self, staging: Path, tag: str, params: Params, fetch: Fetch, split_bytes: int
    ) -> Size:
        stem = f"{self._name}-{tag}"
        written = staging / stem
        written.mkdir()
        if self._format.single_file:
            write_weights(written, params, self._format, fetch, split_bytes)
            names = rename_export(written, staging, self._format, stem, vision_stem=self._name)
            disk.discard_work(written)
        else:
            write_export(written, params, self._format, fetch, stem, shard_bytes=split_bytes)
            take_inventory(written)
            names = [f"{stem}/{path.name}" for path in self._format.weight_paths(written)]
        files = {name: (staging / name).stat().st_size for name in names}
        assert params.report is not None
        return Size(tag, files, self._memory_for(sum(files.values())), params.report)

    def _write_shared(
        self, staging: Path, fetch: Fetch, importance: Importance | None
    ) -> SharedFiles:
        """Write those that are not there yet, from the source, so that they favour no size."""
        params = self._source

        def fetch_source(name: str) -> Any:
            return fetch(_OF_SOURCE + name)

        shared = {key: self._shared(key) for key in SHARED_FILES}
        new: dict[str, Path | None] = {}
        if importance is not None and not shared["importance"]:
            matrix = self._format.write_importance(staging, params.architecture, importance)
            new["importance"] = matrix
        if not shared["vision"]:
            new["vision"] = self._format.write_vision(staging, params, fetch_source, self._name)
        return shared | {key: {x.name: x.stat().st_size} for key, x in new.items() if x}

    def _write_record(self, staging: Path, ladder: Ladder, shared: SharedFiles) -> None:
        def given(name: str) -> list[Any] | None:
            values = (size.report.settings[name] for size in ladder.sizes)
            return [value for value in values if value is not None] or None

        record = {
            "format": self._format.name + LADDER,
            "source": self._source.assets.name,
            "report": None,
            "settings": {**self._settings, **{name: given(name) for name in Sizes._fields}},
            "identity": self._identity,
            **shared,
            "sizes": [size.to_json() for size in ladder.sizes],
        }
        RECORD_FORMAT.write(staging / RECORD, record)

    def _sizes(self) -> list[Size]:
        """Without those whose files are gone, or have changed their length."""
        sizes = self._from_record(lambda record: list(map(Size.from_json, record["sizes"])), [])
        return [x for x in sizes if len(whole_files(self._path, x.files)) == len(x.files) > 0]

    def _shared(self, key: str) -> dict[str, int]:
        files = self._from_record(lambda record: dict(record.get(key, {})), {})
        return files if whole_files(self._path, files) else {}

    def _from_record(self, read: Callable[[Mapping[str, Any]], Any], otherwise: Any) -> Any:
        if identity_in(self._path) != self._identity:
            return otherwise
        path = self._path / RECORD
        try:
            return read(RECORD_FORMAT.read(path))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise JaxoffError(f"{path} is damaged ({error}). Choose another folder.") from error

    @property
    def _name(self) -> str:
        """The source's, in characters that any file system and the Hub take."""
        name = (self._source.assets.name or "").rpartition("/")[2]
        name = re.sub(r"[-.](b?f16|f32)(-\d{5}-of-\d{5})?$", "", name, flags=re.IGNORECASE)
        return re.sub(r"[^\w.]+", "-", name, flags=re.ASCII).strip("-.")[:_LONGEST_NAME] or "model"

    def _memory_for(self, file_bytes: int) -> int:
        architecture = self._source.architecture
        each = architecture.sizes.cache_bytes(self._context, _CACHE_ITEMSIZE)
        cache = each * len(architecture.chain.blocks)
        return int((1 + _RUNTIME_SHARE) * (file_bytes + cache))
