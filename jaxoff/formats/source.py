"""Find a model's files, in a folder or on the Hugging Face Hub."""

import fnmatch
import glob
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.formats.companions import ADAPTER_CONFIG, CONFIG, FIXED_FILES, companion_patterns
from jaxoff.formats.flax import FLAX_WEIGHTS, read_msgpack
from jaxoff.formats.hub import download
from jaxoff.formats.json_files import entries_of, read_json
from jaxoff.formats.licences import read_licence, read_licence_files
from jaxoff.formats.own_code import check_own_code
from jaxoff.formats.record import CARD, DOCUMENTS, RECORD, is_ladder
from jaxoff.formats.registry import FORMATS
from jaxoff.formats.single_file import SingleFile
from jaxoff.formats.tensor_files import (
    INDEX,
    SINGLE,
    check_file,
    map_tensors,
    read_shards,
    shard_contents,
)
from jaxoff.models.assets import Assets, published_name, read_files, without_spare_vocabularies
from jaxoff.models.settings_files import check_numbers

ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_PICKLE = "adapter_model.bin"
CHECKPOINT = "checkpoint.json"
CHECKPOINT_WEIGHTS = "weights"
CHECKPOINT_CARRIED = "carried.safetensors"
BASE_FOLDER = "base"  # The subfolder for a base that is written with its adapter.
# A checkpoint of a user's own model.
TREE = "jaxoff-tree.json"
TREE_WEIGHTS = "jaxoff-tree.safetensors"
# The readers of models that are one file, by the name of their format.
_FILE_READERS = {name: each.single_file for name, each in FORMATS.items() if each.single_file}
_FILE_ON_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)/((?:\w[\w.-]*/)*\w[\w.+-]*)")
_PICKLE = "pytorch_model.bin"
_PICKLE_INDEX = "pytorch_model.bin.index.json"


class ModelFile(NamedTuple):
    """A file in a folder that is a whole model, or its first part."""

    name: str
    reader: type[SingleFile]


@dataclass(frozen=True)
class Source:
    """A model or an adapter whose small files are at hand.

    Weights on the Hub are fetched only when asked for.
    """

    folder: Path
    hub_id: str | None
    file: ModelFile | None = None  # It is None where the folder itself is the model.

    @classmethod
    def find(cls, source: str | os.PathLike[str], revision: str | None = None) -> "Source":
        if not isinstance(source, str | os.PathLike):
            raise JaxoffError(
                f"The model is given as a {type(source).__name__}; expected a Hub id or a folder."
            )
        path = Path(source).expanduser()
        if path.exists() and str(source):
            if revision is not None:
                kind = "folder" if path.is_dir() else "file"
                raise JaxoffError(
                    f"{source} is a {kind}, and revision={revision!r} applies only to Hub ids."
                )
            if (path / TREE).exists():
                raise JaxoffError(
                    f"{source} holds a model of your own. Open it in Python: jaxoff.load(folder, "
                    "like=model)."
                )
            if path.is_dir():
                folder = _model_folder(path)
                return cls(folder, None, _model_file_in(folder))
            for reader in _FILE_READERS.values():
                if reader.is_one(path):
                    return cls(path.parent, None, ModelFile(path.name, reader))
            labels = " or ".join(reader.label for reader in _FILE_READERS.values())
            raise JaxoffError(
                f"{source} is a file; expected the model's folder, with its {CONFIG}, or a "
                f"{labels} file."
            )
        for reader in _FILE_READERS.values():
            if str(source).endswith(reader.suffix):
                return cls._find_file_on_hub(source, revision, reader)
        if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
            raise JaxoffError(
                f"There is no folder {str(source)!r}. Expected a model's folder, or a Hub id."
            )
        patterns = [CONFIG, ADAPTER_CONFIG, INDEX, _PICKLE_INDEX, RECORD, *DOCUMENTS, *FIXED_FILES]
        patterns.append("LICENSE")  # Where the Hub gives no listing, a glob finds nothing.
        folder = download(source, revision, patterns)
        while named := [
            pattern for pattern in companion_patterns(folder) if pattern not in patterns
        ]:
            download(source, folder.name, named)  # a snapshot is named by its commit
            patterns += named
        if (folder / CONFIG).is_file():
            return cls(folder, source)
        return cls(folder, source, exported_file(folder))

    @classmethod
    def _find_file_on_hub(
        cls, source: str | os.PathLike[str], revision: str | None, reader: type[SingleFile]
    ) -> "Source":
        match = _FILE_ON_HUB.fullmatch(source) if isinstance(source, str) else None
        if not match or Path(source).parent.is_dir():
            raise JaxoffError(
                f"There is no file {str(source)!r}. One on the Hub is given as "
                f"OWNER/REPOSITORY/FILE{reader.suffix}."
            )
        hub_id, name = match.groups()
        return cls(download(hub_id, revision, [CARD]), hub_id, ModelFile(name, reader))

    @cached_property
    def single_file(self) -> SingleFile | None:
        """The opened `file`. On the Hub this downloads the weights, which come with the header."""
        if self.file is None:
            return None
        name, reader = self.file
        if self.hub_id:
            patterns = [glob.escape(part) for part in reader.part_names(name)]
            download(self.hub_id, self.folder.name, patterns, may_lack=False)
            if not (self.folder / name).is_file():
                raise JaxoffError(f"{self.hub_id} has no file {name} on the Hub.")
        return reader(self.folder / name)

    @property
    def owns_folder(self) -> bool:
        """A model's single file stands alone, unless it is that of an export.

        What lies beside it may be any other model's.
        """
        return self.file is None or self.file == exported_file(self.folder)

    def subfolder(self, name: str, having: str) -> "Source | None":
        """The model in a subfolder that has the file `having`. On the Hub it is fetched whole."""
        if self.hub_id:
            download(self.hub_id, self.folder.name, [f"{name}/*"])
        if (self.folder / name / having).is_file():
            return Source.find(self.folder / name)
        return None

    @property
    def name(self) -> str | None:
        if self.hub_id:
            return self.hub_id
        if self.file and not self.owns_folder:
            return Path(self.file.name).stem
        return published_name(self.folder)

    @property
    def location(self) -> str:
        """For messages."""
        return self.hub_id or str(self.folder)

    def config(self) -> dict[str, Any]:
        if self.single_file:
            return self.single_file.config
        if (self.folder / CONFIG).is_file():
            config = read_json(self.folder / CONFIG)
            check_numbers(f"The {CONFIG} of {self.location}", config)
            return config
        message = f"{self.location} has no {CONFIG}, so it is not a whole model."
        if is_ladder(entries_of(self.folder / RECORD)):
            message += " It holds a ladder: give one of its sizes."
        if self.hub_id:
            for reader in _FILE_READERS.values():
                example = f"{self.hub_id}/FILE{reader.suffix}"
                message += f" A {reader.label} file in it is given as {example}."
        raise JaxoffError(message)

    def check_code(self, ignore_code: bool) -> None:
        """Raise if the model has code of its own, which may compute something else."""
        check_own_code(self.config(), self.location, ignore_code, (self.folder / RECORD).is_file())

    def assets(self) -> Assets:
        opened = self.single_file
        if opened and not self.owns_folder:
            assert self.file is not None
            folders = (self.folder.resolve(),)
            parts = [self.folder / name for name in opened.part_names(self.file.name)]
            lone_files = frozenset(path.resolve() for path in parts)
            return Assets(opened.files(), self.name, folders, opened.licence, lone_files=lone_files)
        config = self.config() if opened or (self.folder / CONFIG).is_file() else {}
        hints = {key: config[key] for key in ("model_type", "tokenizer_class") if config.get(key)}
        licence = read_licence(self.folder)
        files = without_spare_vocabularies(read_files(self.folder, companion_patterns(self.folder)))
        files |= read_licence_files(self.folder, licence)
        return Assets(files, self.name, (self.folder.resolve(),), licence, hints)

    def tensors(
        self, repeated: Collection[str] = (), at_once: bool = False
    ) -> dict[str, np.ndarray]:
        """
        Args:
            repeated: the names of tied tensors, which an index may list though no file has them.
            at_once: only if they can be mapped, with nothing to download.
        """
        layouts: list[tuple[str | None, str | None, Any]] = [(SINGLE, INDEX, map_tensors)]
        if (named := self.config().get("transformers_weights")) is not None:
            if not re.fullmatch(r"[\w.-]+\.safetensors(\.index\.json)?", str(named)):
                raise JaxoffError(
                    f"The model's config has transformers_weights={named!r}; expected a "
                    "safetensors file."
                )
            layouts = [
                (None, named, map_tensors)
                if named.endswith(".json")
                else (named, None, map_tensors)
            ]
        elif not at_once:
            older = [(_PICKLE, _PICKLE_INDEX, _read_pickle), (FLAX_WEIGHTS, None, read_msgpack)]
            # Transformers would take the pickle, by PyTorch.
            layouts += older[:: 1 if find_spec("torch") else -1]
        for single, index, read in layouts:
            if single and self.has([single], fetch=not at_once):
                return read(self.folder / single)
            if index and self.has([index], fetch=not at_once):
                self.has(list(shard_contents(self.folder / index)), fetch=not at_once)
                return read_shards(self.folder / index, read, repeated)
        expected = named or f"{SINGLE}, {FLAX_WEIGHTS} or {_PICKLE}"
        raise JaxoffError(f"{self.location} has no weights: expected {expected}.")

    def adapter_tensors(self) -> dict[str, np.ndarray]:
        for name, read in ((ADAPTER_WEIGHTS, map_tensors), (ADAPTER_PICKLE, _read_pickle)):
            if self.has([name]):
                return read(self.folder / name)
        raise JaxoffError(f"{self.location} has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}.")

    def has(self, files: list[str], fetch: bool = True) -> bool:
        if self.hub_id and fetch:
            download(self.hub_id, self.folder.name, files, may_lack=False)
        return all((self.folder / name).is_file() for name in files)


def holds_checkpoint(folder: Path) -> bool:
    """Other programs write a checkpoint.json too.

    Ours is known by its content, or if damaged, by the record.
    """
    is_manifest = {"version", "leaves", "checksums"} <= entries_of(folder / CHECKPOINT).keys()
    return is_manifest or entries_of(folder / RECORD).get("format") == "checkpoint"


def own_part(folder: Path) -> Path:
    """Of a local checkpoint."""
    return folder / f"process-{jax.process_index()}"


def _model_folder(folder: Path) -> Path:
    """Where this process has no part of a local checkpoint, another's tells how it was saved."""
    manifests = [] if (folder / CONFIG).exists() else sorted(folder.glob(f"process-*/{CHECKPOINT}"))
    parts = [path.parent for path in manifests]
    return next((part for part in parts if part == own_part(folder)), parts[0] if parts else folder)


def _model_file_in(folder: Path) -> ModelFile | None:
    """The one model that is a single file, in a folder that is no model itself."""
    if (folder / CONFIG).exists() or (folder / ADAPTER_CONFIG).exists():
        return None
    for reader in _FILE_READERS.values():
        names = reader.models_in(folder)
        if reader.exported_name in names:
            return ModelFile(reader.exported_name, reader)
        if len(names) > 1:
            raise JaxoffError(
                f"{folder} has several {reader.label} models: {', '.join(names)}. Give the path "
                "of one."
            )
        if names:
            return ModelFile(names[0], reader)
    return None


def exported_file(folder: Path) -> ModelFile | None:
    """The model's file, if the folder's record shows an export in a format of single files."""
    record = entries_of(folder / RECORD)
    reader = _FILE_READERS.get(str(record.get("format")))
    if reader is None:
        return None
    weights = record.get("weights")
    names = map(str, weights) if isinstance(weights, list) else ()
    parts = fnmatch.filter(names, reader.exported_parts)
    return ModelFile(min(parts, default=reader.exported_name), reader)


def _read_pickle(path: Path) -> dict[str, np.ndarray]:
    check_file(path)
    try:
        from jaxoff_torch.tensors import read_state_dict
    except ImportError as error:
        raise JaxoffError(
            f"Reading {path} needs PyTorch. Install jaxoff's `torch` extra."
        ) from error
    return read_state_dict(path)
