"""Find a model's files, in a folder or on the Hugging Face Hub."""

import glob
import os
import re
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.formats.card import read_licence
from jaxoff.formats.companions import CONFIG, FIXED_FILES, companion_patterns
from jaxoff.formats.flax import FLAX_WEIGHTS, read_msgpack
from jaxoff.formats.gguf.header import GGUF_WEIGHTS, is_gguf, part_names
from jaxoff.formats.gguf.reader import GGUFModel
from jaxoff.formats.json_files import entries_of, read_json
from jaxoff.formats.record import CARD, DOCUMENTS, RECORD
from jaxoff.formats.tensor_files import (
    INDEX,
    SINGLE,
    check_file,
    map_tensors,
    read_shards,
    shard_contents,
)
from jaxoff.models.assets import LICENCE_FILES, Assets, read_files, without_spare_pointers

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_PICKLE = "adapter_model.bin"
CHECKPOINT = "checkpoint.json"
CHECKPOINT_WEIGHTS = "weights"
CHECKPOINT_CARRIED = "carried.safetensors"
BASE_FOLDER = "base"  # The subfolder for a base that is written with its adapter.
# A checkpoint of a user's own model.
TREE = "jaxoff-tree.json"
TREE_WEIGHTS = "jaxoff-tree.safetensors"
_GGUF_ON_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)/((?:\w[\w.-]*/)*\w[\w.+-]*)")
_PICKLE = "pytorch_model.bin"
_PICKLE_INDEX = "pytorch_model.bin.index.json"


@dataclass(frozen=True)
class Source:
    """A model or an adapter whose small files are at hand.

    Weights on the Hub are fetched only when asked for.
    """

    folder: Path
    hub_id: str | None
    gguf_name: str | None = None  # of the file in the folder, if that is the model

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
                return cls(folder := _model_folder(path), None, _gguf_in(folder))
            if not is_gguf(path):
                raise JaxoffError(
                    f"{source} is a file; expected the model's folder, with its {CONFIG}, or a "
                    "GGUF file."
                )
            return cls(path.parent, None, path.name)
        if str(source).endswith(".gguf"):
            return cls._find_gguf_on_hub(source, revision)
        if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
            raise JaxoffError(
                f"There is no folder {str(source)!r}. Expected a model's folder, or a Hub id."
            )
        patterns = [CONFIG, ADAPTER_CONFIG, INDEX, _PICKLE_INDEX, RECORD, *DOCUMENTS, *FIXED_FILES]
        folder = _download(source, revision, patterns)
        while named := [
            pattern for pattern in companion_patterns(folder) if pattern not in patterns
        ]:
            _download(source, folder.name, named)  # a snapshot is named by its commit
            patterns += named
        is_export = (
            not (folder / CONFIG).is_file() and entries_of(folder / RECORD).get("format") == "gguf"
        )
        return cls(folder, source, GGUF_WEIGHTS if is_export else None)

    @classmethod
    def _find_gguf_on_hub(cls, source: str | os.PathLike[str], revision: str | None) -> "Source":
        match = _GGUF_ON_HUB.fullmatch(source) if isinstance(source, str) else None
        if not match or Path(source).parent.is_dir():
            raise JaxoffError(
                f"There is no file {str(source)!r}. One on the Hub is given as "
                "OWNER/REPOSITORY/FILE.gguf."
            )
        return cls(_download(match[1], revision, [CARD]), match[1], match[2])

    @cached_property
    def gguf(self) -> GGUFModel | None:
        """On the Hub this downloads the weights, since the header is in their file."""
        if self.gguf_name is None:
            return None
        if self.hub_id:
            _download(
                self.hub_id,
                self.folder.name,
                list(map(glob.escape, part_names(self.gguf_name))),
                may_lack=False,
            )
            if not (self.folder / self.gguf_name).is_file():
                raise JaxoffError(f"{self.hub_id} has no file {self.gguf_name} on the Hub.")
        return GGUFModel(self.folder / self.gguf_name)

    @property
    def owns_folder(self) -> bool:
        """A GGUF file stands alone, unless it is that of an export.

        What lies beside it may be any other model's.
        """
        is_export = (
            self.gguf_name == GGUF_WEIGHTS
            and entries_of(self.folder / RECORD).get("format") == "gguf"
        )
        return self.gguf_name is None or is_export

    def with_bases(self) -> tuple["Source", list["Source"]]:
        """The whole model that transformers would open for this source, and the adapters that go on
        it, in order.
        """
        model = self
        adapters = list[Source]()
        while (
            model.gguf_name is None
            and (model.folder / ADAPTER_CONFIG).is_file()
            and model not in adapters
        ):
            adapters.insert(0, model)
            # On the Hub, transformers passes over any weights that are beside an adapter.
            if model.hub_id or not (model.folder / CONFIG).is_file():
                model = model._base()
        return model, adapters

    def _base(self) -> "Source":
        config = read_json(self.folder / ADAPTER_CONFIG)
        name = config.get("base_model_name_or_path")
        try:
            is_local = isinstance(name, str) and os.path.isdir(name)  # noqa: PTH112 - Path.is_dir raises on long names
            return Source.find(name or "", None if is_local else config.get("revision"))
        except JaxoffError as error:
            raise JaxoffError(
                f"{self.location} is an adapter, and its base {name!r} cannot be opened. Give the "
                f"base as the model, and this as --adapter (adapter=). {error}"
            ) from error

    @property
    def name(self) -> str:
        return self.hub_id or (
            self.folder.resolve().name if self.owns_folder else Path(str(self.gguf_name)).stem
        )

    @property
    def location(self) -> str:
        """For messages."""
        return self.hub_id or str(self.folder)

    def config(self) -> dict[str, Any]:
        if self.gguf:
            return self.gguf.config
        if not (self.folder / CONFIG).is_file():
            hint = f" A GGUF file in it is given as {self.hub_id}/FILE.gguf." * bool(self.hub_id)
            raise JaxoffError(f"{self.location} has no {CONFIG}, so it is not a whole model.{hint}")
        return read_json(self.folder / CONFIG)

    def assets(self) -> Assets:
        if self.gguf and not self.owns_folder:
            return Assets(self.gguf.files(), self.name, (self.folder.resolve(),), self.gguf.licence)
        config = self.config() if self.gguf or (self.folder / CONFIG).is_file() else {}
        hints = {key: config[key] for key in ("model_type", "tokenizer_class") if config.get(key)}
        files = without_spare_pointers(
            read_files(self.folder, (*companion_patterns(self.folder), *LICENCE_FILES))
        )
        return Assets(files, self.name, (self.folder.resolve(),), read_licence(self.folder), hints)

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
            if single and self._has([single], download=not at_once):
                return read(self.folder / single)
            if index and self._has([index], download=not at_once):
                self._has(list(shard_contents(self.folder / index)), download=not at_once)
                return read_shards(self.folder / index, read, repeated)
        expected = named or f"{SINGLE}, {FLAX_WEIGHTS} or {_PICKLE}"
        raise JaxoffError(f"{self.location} has no weights: expected {expected}.")

    def adapter_tensors(self) -> dict[str, np.ndarray]:
        for name, read in ((ADAPTER_WEIGHTS, map_tensors), (ADAPTER_PICKLE, _read_pickle)):
            if self._has([name]):
                return read(self.folder / name)
        raise JaxoffError(f"{self.location} has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}.")

    def _has(self, files: list[str], download: bool = True) -> bool:
        if self.hub_id and download:
            _download(self.hub_id, self.folder.name, files, may_lack=False)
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


def _gguf_in(folder: Path) -> str | None:
    """The one GGUF model of a folder that has no other.

    A file named mmproj is only a vision tower.
    """
    if (folder / CONFIG).exists() or (folder / ADAPTER_CONFIG).exists():
        return None
    names = sorted(
        {part_names(path.name)[0] for path in folder.glob("*.gguf") if "mmproj" not in path.name}
    )
    if len(names) > 1 and GGUF_WEIGHTS not in names:
        raise JaxoffError(
            f"{folder} has several GGUF models: {', '.join(names)}. Give the path of one."
        )
    return GGUF_WEIGHTS if GGUF_WEIGHTS in names else next(iter(names), None)


def _download(
    hub_id: str, revision: str | None, patterns: Sequence[str], may_lack: bool = True
) -> Path:
    """`may_lack`: offline, take what the cache has.

    Other clients fetch only the files that they read.
    """
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class PatientBar(tqdm):
        """Appears only if there really is something to download."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2, "leave": False})

    fetch = partial(snapshot_download, hub_id, allow_patterns=list(patterns), tqdm_class=PatientBar)
    try:
        try:
            return Path(fetch(revision=revision))
        except errors.LocalEntryNotFoundError as error:
            # A mirror may name a commit that it cannot list, while it serves the files of another.
            is_unlisted = (
                isinstance(cause := error.__cause__, errors.HfHubHTTPError)
                and cause.response.status_code == 404
            )
            if not is_unlisted or not (commit := _served_commit(hub_id, revision)):
                raise
            return Path(fetch(revision=commit))
    except errors.GatedRepoError as error:
        raise JaxoffError(
            f"{hub_id} is gated. Accept its terms on the Hub, then run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise JaxoffError(f"{hub_id} has no revision {revision!r} on the Hub.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise JaxoffError(
            f"{hub_id!r} is neither a folder nor a model on the Hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from error
    except (errors.HfHubHTTPError, OSError) as error:
        if may_lack and (cached := getattr(error, "snapshot_path", None)):
            message = (
                "The Hub cannot be reached, and the cache lacks some of the small files of "
                f"{hub_id}."
            )
            warnings.warn(
                f"{message} An export will lack them too, perhaps the licence.",
                JaxoffWarning,
                stacklevel=1,
            )
            return Path(cached)
        raise JaxoffError(
            f"{hub_id!r} is not a folder, and could not be fetched from the Hub. Check the "
            f"spelling, your access and the connection. ({str(error).strip().splitlines()[0]})"
        ) from error


def _served_commit(hub_id: str, revision: str | None) -> str | None:
    from huggingface_hub import errors, hf_hub_download, list_repo_files

    for name in (CONFIG, ADAPTER_CONFIG):
        with suppress(errors.EntryNotFoundError):
            commit = Path(hf_hub_download(hub_id, name, revision=revision)).parent.name
            # This must raise here: with no listing, the client would take the folder of this one
            # file as whole.
            list_repo_files(hub_id, revision=commit)
            return commit
    return None


def _read_pickle(path: Path) -> dict[str, np.ndarray]:
    check_file(path)
    try:
        from jaxoff_torch.tensors import read_state_dict
    except ImportError as error:
        raise JaxoffError(
            f"Reading {path} needs PyTorch. Install jaxoff's `torch` extra."
        ) from error
    return read_state_dict(path)
