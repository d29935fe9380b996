"""Find a model's files, in a folder or on the Hugging Face Hub."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.formats.flax import FLAX_WEIGHTS, read_msgpack
from jaxoff.formats.gguf.writer import GGUF_WEIGHTS
from jaxoff.formats.json_files import entries_of, read_json
from jaxoff.formats.record import RECORD
from jaxoff.formats.tensor_files import INDEX, SINGLE, check_is_not_pointer, map_tensors, read_shards, shard_contents
from jaxoff.models.assets import ASSET_FILES, Assets

CONFIG = "config.json"
CHECKPOINT, CHECKPOINT_WEIGHTS = "checkpoint.json", "weights"
_PICKLE = "pytorch_model.bin"
_PICKLE_INDEX = "pytorch_model.bin.index.json"


@dataclass(frozen=True)
class Source:
    """A model whose small files are at hand. A Hub model's weights are fetched only by `tensors`."""

    folder: Path
    hub_id: str | None

    @classmethod
    def find(cls, source: str | os.PathLike[str], revision: str | None = None) -> "Source":
        if not isinstance(source, str | os.PathLike):
            raise JaxoffError(f"The model is given as a {type(source).__name__}; expected a Hub id or a folder.")
        path = Path(source).expanduser()
        if path.is_dir() and str(source):
            if revision is not None:
                raise JaxoffError(f"{source} is a folder, and revision={revision!r} applies only to Hub ids.")
            return cls(_model_folder(path), None)
        if path.exists():
            raise JaxoffError(f"{source} is a file; expected the model's folder, with its {CONFIG}.")
        if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
            raise JaxoffError(f"There is no folder {str(source)!r}. Expected a model's folder, or a Hub id.")
        small_files = (CONFIG, INDEX, _PICKLE_INDEX, RECORD, "README.md", *ASSET_FILES)
        return cls(_download(source, revision, small_files), source)

    @property
    def name(self) -> str:
        return self.hub_id or self.folder.resolve().name

    def config(self) -> dict[str, Any]:
        if not (self.folder / CONFIG).is_file() and (self.folder / GGUF_WEIGHTS).is_file():
            raise JaxoffError(f"{self.folder} is a GGUF export, which llama.cpp reads and jaxoff does not.")
        if not (self.folder / CONFIG).is_file():
            raise JaxoffError(f"{self.hub_id or self.folder} has no {CONFIG}, so it is not a whole model.")
        return read_json(self.folder / CONFIG)

    def assets(self) -> Assets:
        model_type = self.config().get("model_type") if (self.folder / CONFIG).is_file() else None
        return Assets.read(self.folder, self.name, model_type)

    def tensors(self) -> dict[str, np.ndarray]:
        older = [(_PICKLE, _PICKLE_INDEX, _read_pickle), (FLAX_WEIGHTS, None, read_msgpack)]
        # transformers would take the pickle, which only PyTorch reads.
        for single, index, read in ((SINGLE, INDEX, map_tensors), *older[:: 1 if find_spec("torch") else -1]):
            sharded = index is not None and (self.folder / index).is_file()
            if self.hub_id:
                files = list(shard_contents(self.folder / str(index))) if sharded else [single]
                _download(self.hub_id, self.folder.name, files)  # a snapshot is named by its commit
            if (self.folder / single).is_file():
                return read(self.folder / single)
            if sharded:
                return read_shards(self.folder / str(index), read)
        raise JaxoffError(
            f"{self.hub_id or self.folder} has no weights: expected {SINGLE}, {FLAX_WEIGHTS} or {_PICKLE}."
        )


def holds_checkpoint(folder: Path) -> bool:
    """Other programs write a checkpoint.json too. Ours is known by its content, or if damaged, by the record."""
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


def _download(hub_id: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class PatientBar(tqdm):
        """Appears only if there really is something to download."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 2, "leave": False})

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=list(patterns), tqdm_class=PatientBar))
    except errors.GatedRepoError as error:
        raise JaxoffError(f"{hub_id} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise JaxoffError(f"{hub_id} has no revision {revision!r} on the Hub.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise JaxoffError(
            f"{hub_id!r} is neither a folder nor a model on the Hub. Check the spelling; "
            "for a private model, run `hf auth login`."
        ) from error
    except (errors.HfHubHTTPError, OSError) as error:
        raise JaxoffError(
            f"{hub_id!r} is not a folder, and could not be fetched from the Hub. Check the spelling, your "
            f"access and the connection. ({str(error).strip().splitlines()[0]})"
        ) from error


def _read_pickle(path: Path) -> dict[str, np.ndarray]:
    check_is_not_pointer(path)
    try:
        from jaxoff_torch.tensors import read_state_dict
    except ImportError as error:
        raise JaxoffError(f"Reading {path} needs PyTorch. Install jaxoff's `torch` extra.") from error
    return read_state_dict(path)
