"""An adapter's base: how it is found, also after a move, and told from another model.

PEFT's config only names the base, and a path may have come to hold something else. So the record
of an adapter that jaxoff saves also has a fingerprint of the base's weights, and no path.
"""

import hashlib
import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.filemap import pieces, read_mapped
from jaxoff.formats.companions import CONFIG
from jaxoff.formats.json_files import read_json
from jaxoff.formats.record import RECORD, write_adapter_record
from jaxoff.formats.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_FOLDER, Source
from jaxoff.formats.upgrades import RECORD_FORMAT, is_unrecorded_base
from jaxoff.models.names import flatten, torch_name
from jaxoff.models.params import Params, checked_leaves
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.qarray import is_quantized

BASE_NAME = "base_model_name_or_path"  # The key in PEFT's config.
_BASE_NAME_IN_MLX = "model"


@dataclass(frozen=True)
class TrainedOn:
    """What an adapter's record says of its base.

    Attributes:
        fingerprint: of the base's weights, as they load from its files.
        is_quantized: whether the base has quantized layers.
        is_inside: whether it was written with the adapter, into its subfolder.
        steps: for any other local base, the number of folders from the adapter up to one that
            holds both, and from there down to the base.
        is_shifted: whether the adapter was taken off the base, and so is wrong on any other.
    """

    fingerprint: str
    is_quantized: bool
    is_inside: bool = False
    steps: Sequence[int] | None = None
    is_shifted: bool = False

    @classmethod
    def inside(cls, base: Params, is_shifted: bool) -> "TrainedOn":
        return cls(_fingerprint(base), _has_quantized_layers(base), True, None, is_shifted)

    @classmethod
    def elsewhere(cls, base: Params, name: str, adapter_folder: Path) -> "TrainedOn":
        """`name` is the base's Hub id or absolute path."""
        path = Path(name)
        steps = None
        for up, parent in enumerate(adapter_folder.resolve().parents, 1):
            if path.is_relative_to(parent):
                steps = up, len(path.relative_to(parent).parts)
                break
        return cls(_fingerprint(base), _has_quantized_layers(base), False, steps)

    @classmethod
    def read(cls, adapter: Source) -> "TrainedOn | None":
        """Returns None if there is no record, or if another program has since saved over the
        adapter that it was written for.
        """
        path = adapter.folder / RECORD
        if not path.is_file():
            return None
        record = RECORD_FORMAT.read(path)
        if "trained_on" not in record or not adapter.has([ADAPTER_WEIGHTS]):
            return None
        if record.get("adapter") != _digest_of_weights(adapter.folder):
            return None
        try:
            return cls(**record["trained_on"])
        except TypeError as error:
            raise JaxoffError(
                f"{path} is damaged ({error}). The adapter loads without it: remove it."
            ) from error

    def write(self, staging: Path) -> None:
        """Write the record of the adapter whose weights are in `staging`."""
        entries = {"adapter": _digest_of_weights(staging), "trained_on": asdict(self)}
        write_adapter_record(staging, entries)


def with_bases(source: Source) -> tuple[Source, list[Source]]:
    """The whole model that a source stands for, and the adapters that go on it, in order."""
    model = source
    adapters = list[Source]()
    while (
        model.file is None and (model.folder / ADAPTER_CONFIG).is_file() and model not in adapters
    ):
        adapters.insert(0, model)
        # On the Hub, transformers passes over any weights that are beside an adapter.
        if model.hub_id or not (model.folder / CONFIG).is_file():
            model = _find_base(model)
    return model, adapters


def check_trained_on(adapter: Source, base: Params, location: str, is_chosen: bool) -> None:
    """Raise if the adapter's record shows that `base`, which is at `location`, is not its own.

    Args:
        is_chosen: whether the user gave this base, in place of the one that the adapter names.
    """
    trained_on = TrainedOn.read(adapter)
    if trained_on is None or trained_on.fingerprint == _fingerprint(base):
        return
    fault = f"The adapter {adapter.location} was made for other weights than those of {location}."
    if trained_on.is_shifted:
        raise JaxoffError(
            f"{fault} It is from LoRA-GA, and is wrong on any but the shifted base that was "
            f"written to its subfolder `{BASE_FOLDER}`. Give the adapter alone as the model, with "
            "that subfolder as it was written."
        )
    if not is_chosen:
        raise JaxoffError(
            f"{fault} Its base has moved or changed. Give the base as the model, and the adapter "
            "as --adapter (adapter=)."
        )
    if not trained_on.is_quantized and not _has_quantized_layers(base):
        raise JaxoffError(
            f"{fault} Give the base that it was trained on. To merge it into this model all the "
            f"same, remove its {RECORD}."
        )
    # This is how a QLoRA adapter is usually merged, and a fingerprint cannot confirm it.
    warnings.warn(
        f"{fault} That is as it should be if the two are one model in different precisions.",
        JaxoffWarning,
        stacklevel=1,
    )


def published_config(path: Path) -> bytes:
    """An adapter's config with a local base as "./NAME", which no loader takes for a Hub id."""
    config = read_json(path)
    base = Path(str(config.get(BASE_NAME)))
    if not base.is_absolute():
        return path.read_bytes()
    config[BASE_NAME] = f"./{base.name}"
    return (json.dumps(config, indent=2) + "\n").encode()


def _find_base(adapter: Source) -> Source:
    config = read_json(adapter.folder / ADAPTER_CONFIG)
    name = config.get(BASE_NAME, config.get(_BASE_NAME_IN_MLX))
    if not isinstance(name, str):
        name = ""
    trained_on = TrainedOn.read(adapter)
    if trained_on is None:
        is_inside = is_unrecorded_base(
            adapter.folder / BASE_FOLDER, adapter.folder / ADAPTER_CONFIG
        )
    else:
        is_inside = trained_on.is_inside
    try:
        if is_inside and (inside := adapter.subfolder(BASE_FOLDER, having=RECORD)):
            return inside
        if trained_on is not None and (moved := _moved_with(adapter.folder, name, trained_on)):
            return Source.find(moved)
        if os.path.isdir(name):  # noqa: PTH112 - Path.is_dir raises on long names
            return Source.find(name)
        return Source.find(name, config.get("revision"))
    except JaxoffError as error:
        raise JaxoffError(
            f"{adapter.location} is an adapter, and its base {name!r} cannot be opened. Give the "
            f"base as the model, and this as --adapter (adapter=). {error}"
        ) from error


def _moved_with(adapter_folder: Path, name: str, trained_on: TrainedOn) -> Path | None:
    """The model that lies where the base lay, as seen from the adapter, if there is one."""
    match trained_on.steps:
        case [int(up), int(down)]:
            parts = Path(name).parts
            folder = Path(adapter_folder, *[os.pardir] * up, *parts[len(parts) - down :])
            if os.path.isfile(folder / CONFIG):  # noqa: PTH113 - Path.is_file raises if barred
                return folder.resolve()
    return None


def _fingerprint(params: Params) -> str:
    """It goes by the values alone, and not by their format, dtype or shards."""
    digest = hashlib.sha256()
    for name, leaf in sorted(checked_leaves(params).items()):
        leaf = fetch_whole(leaf)
        if is_quantized(leaf):
            leaf = read_mapped(leaf).dequantize()
        # The order of PyTorch's files is the fastest to read.
        if params.architecture.names.is_transposed(name):
            leaf = leaf.T
        digest.update(f"{torch_name(name)} {leaf.shape}".encode())
        for piece in pieces(leaf):
            # Adding 0 turns a -0, which some formats make of a 0, back into it.
            digest.update((piece.astype(np.float32) + 0).data)
    return digest.hexdigest()


def _has_quantized_layers(params: Params) -> bool:
    return any(map(is_quantized, flatten(params).values()))


def _digest_of_weights(folder: Path) -> str:
    with (folder / ADAPTER_WEIGHTS).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
