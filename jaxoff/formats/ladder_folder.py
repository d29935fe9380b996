"""A ladder's folder. It grows by one size at a time, and is ready to publish after each."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError
from jaxoff.core.ladder import Ladder, Size
from jaxoff.core.recipes import LADDER_FORMAT
from jaxoff.formats.destination import check_destination, holding_folder
from jaxoff.formats.exporting import Fetch, run_export, write_weights
from jaxoff.formats.importance import Importance
from jaxoff.formats.json_files import entries_of
from jaxoff.formats.ladder_card import write_ladder_card
from jaxoff.formats.licences import licences_among
from jaxoff.formats.lone_file import names_beside, rename_export
from jaxoff.formats.record import LADDER, RECORD, whole_files
from jaxoff.formats.registry import FORMATS
from jaxoff.formats.replacing import replace_model
from jaxoff.formats.runtimes import card_caveats
from jaxoff.formats.upgrades import RECORD_FORMAT
from jaxoff.models.params import Params
from jaxoff.parallel import hosts

_FORMAT = FORMATS[LADDER_FORMAT]
_CONTEXT = 8192  # tokens, for which the card counts a cache
_CACHE_ITEMSIZE = 2
_RUNTIME_SHARE = 0.1  # of the weights and the cache, for the runtime's own buffers
_LONGEST_NAME = 128


def identity_in(folder: Path) -> str | None:
    """That of the ladder in the folder, if it holds one."""
    record = entries_of(folder / RECORD)
    return str(record.get("identity")) if record.get("format") == LADDER else None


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
        self, path: Path, source: Params, identity: str, settings: Mapping[str, Any]
    ) -> None:
        self._path = path
        self._source = source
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
        return hosts.gather_values(bool(self._importance()))[0]

    def add(
        self, tag: str, params: Params, importance: Importance | None, split_bytes: int
    ) -> None:
        """Write a quantized model as the size `tag`, and the documents anew."""

        def write(fetch: Fetch) -> None:
            with self._adding() as (staging, kept):
                size = self._write_size(staging, tag, params, fetch, split_bytes)
                sizes = sorted([*kept, size], key=lambda each: each.nbytes)
                matrix = self._importance()
                if importance is not None and not matrix:
                    path = _FORMAT.write_importance(staging, params.architecture, importance)
                    matrix = {path.name: path.stat().st_size}
                ladder = Ladder(self._path, tuple(sizes), self._context)
                caveats = card_caveats(params, _FORMAT, fetch)
                write_ladder_card(staging, params, _FORMAT, ladder, list(matrix), caveats)
                self._write_record(staging, ladder, matrix)
                files = licences_among(params.assets.files, params.assets.licence)
                replace(params.assets, files=files).write(staging)

        run_export(params, write)

    @contextmanager
    def _adding(self) -> Iterator[tuple[Path, list[Size]]]:
        """A scratch folder whose files join the sizes that are there, and those sizes."""
        with holding_folder(self._path) as staging:
            sizes = self._sizes()
            yield staging, sizes
            kept = [*self._importance()]
            for size in sizes:
                kept += [*size.files, *names_beside(size.stem, _FORMAT).values()]
            replace_model(staging, self._path, kept)

    def _write_size(
        self, staging: Path, tag: str, params: Params, fetch: Fetch, split_bytes: int
    ) -> Size:
        written = staging / "written"
        written.mkdir()
        write_weights(written, params, _FORMAT, fetch, split_bytes)
        names = rename_export(written, staging, _FORMAT, f"{self._name}-{tag}")
        disk.discard_work(written)
        files = {name: (staging / name).stat().st_size for name in names}
        assert params.report is not None
        return Size(tag, files, self._memory_for(sum(files.values())), params.report)

    def _write_record(self, staging: Path, ladder: Ladder, importance: Mapping[str, int]) -> None:
        def given(name: str) -> list[Any] | None:
            values = (size.report.settings[name] for size in ladder.sizes)
            return [value for value in values if value is not None] or None

        record = {
            "format": LADDER,
            "source": self._source.assets.name,
            "report": None,
            "settings": {
                **self._settings,
                "recipe": given("recipe"),
                "max_size": given("max_size"),
            },
            "identity": self._identity,
            "importance": importance,
            "sizes": [size.to_json() for size in ladder.sizes],
        }
        RECORD_FORMAT.write(staging / RECORD, record)

    def _sizes(self) -> list[Size]:
        """Without those whose files are gone, or have changed their length."""
        sizes = self._from_record(lambda record: list(map(Size.from_json, record["sizes"])), [])
        return [x for x in sizes if len(whole_files(self._path, x.files)) == len(x.files) > 0]

    def _importance(self) -> dict[str, int]:
        files = self._from_record(lambda record: dict(record["importance"]), {})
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
