"""Merging a LoRA adapter into a model's weights, a piece of a tensor at a time.

The changed tensors go to a file without a name, and come back as maps, like those of any
checkpoint. In this file a weight has a row for each output, as in PyTorch's Linear, and a table has
a row for each token.
"""

import math
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxoff.core import model_classes as classes
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.filemap import map_open_file, pieces, read_mapped
from jaxoff.core.sizes import bytes_of, format_bytes
from jaxoff.formats.dense import are_equal
from jaxoff.formats.peft import Adapter
from jaxoff.models.architecture import Architecture, tying_config
from jaxoff.models.families import architecture_for
from jaxoff.models.head import HEAD
from jaxoff.models.names import is_kernel_name, kernel_of, layer_of, nest, torch_name
from jaxoff.models.params import Params, assemble, checked_leaves, model_dtype
from jaxoff.quant.qarray import is_quantized

_ALIGNMENT = 64
# By the end of a tensor's name: what it is to its module's weight, or to its bias.
_ROLES = {
    "lora_A.weight": ("weight", "a"),
    "lora_B.weight": ("weight", "b"),
    "lora_B.bias": ("bias", "shift"),
    "lora_embedding_A": ("weight", "table_a"),
    "lora_embedding_B": ("weight", "table_b"),
    "lora_magnitude_vector": ("weight", "magnitude"),
    "lora_magnitude_vector.weight": ("weight", "magnitude"),
    "token_adapter.trainable_tokens_delta": ("weight", "tokens"),
    "token_adapter.weight": ("weight", "whole"),
    "weight": ("weight", "whole"),
    "bias": ("bias", "whole"),
}


@dataclass(frozen=True)
class _Merged:
    """(start + scaling * left @ right), with each row then stretched to its magnitude if there is
    one.
    """

    start: Any  # the base's leaf, or the adapter's copy
    dtype: Any
    left: np.ndarray | None = None  # [rows, rank]; of a bias, [rows]
    right: np.ndarray | None = None  # [rank, columns]
    scaling: float = 1
    magnitude: np.ndarray | None = None  # [rows]
    new_rows: Mapping[int, np.ndarray] = field(default_factory=dict)

    def pieces(self) -> Iterator[np.ndarray]:
        start = read_mapped(self.start).dequantize() if is_quantized(self.start) else self.start
        left, right, magnitude = jax.tree.map(
            np.float32, read_mapped((self.left, self.right, self.magnitude))
        )
        first = 0
        for piece in pieces(start):
            values = piece.astype(np.float32)
            rows = range(first, first := first + len(piece))
            for index in filter(rows.__contains__, self.new_rows):
                values[index - rows.start] = self.new_rows[index]
            if left is not None:
                values += self.scaling * (left[rows] if right is None else left[rows] @ right)
            if magnitude is not None:
                values *= (magnitude[rows] / np.linalg.norm(values, axis=1))[:, None]
            yield values.astype(self.dtype, copy=False)


def merge_adapter(params: Params, adapter: Adapter, scratch: Path | None) -> Params:
    """Dense `Params`.

    Without a folder for `scratch`, the changed leaves are only shapes and dtypes.
    """
    try:
        architecture, changed = _plan(params, adapter)
    except (
        TypeError,
        ValueError,
        LookupError,
        AttributeError,
        ArithmeticError,
        StopIteration,
        re.error,
    ) as error:
        raise JaxoffError(
            f"{adapter.name} has a config that is incomplete or damaged: {error!r}."
        ) from error
    merged: dict[str, Any] = {
        name: jax.ShapeDtypeStruct(each.start.shape, each.dtype) for name, each in changed.items()
    }
    if scratch is not None:
        merged = _write_and_map(changed, merged, scratch)
    leaves = checked_leaves(params) | {name: _flipped(name, leaf) for name, leaf in merged.items()}
    if lacking := [name for name in architecture.chain.shapes if name not in leaves]:
        raise JaxoffError(
            f"{adapter.name} lacks {lacking[0]}, which a {architecture.torch_class.name} needs."
        )
    result = assemble(
        nest({name: leaves[name] for name in architecture.chain.shapes}),
        architecture,
        params.assets,
    )
    try:
        checked_leaves(result)
    except JaxoffError as error:
        raise JaxoffError(f"{adapter.name} does not fit this base: {error}") from error
    return result


def _plan(params: Params, adapter: Adapter) -> tuple[Architecture, dict[str, _Merged]]:
    """The model that results, and how to make each leaf that is not the base's own."""
    base = params.architecture
    leaves = checked_leaves(params)
    config = _config_with_class(base, adapter)
    dtype = np.dtype(model_dtype(base, leaves))
    architecture = architecture_for(config)
    table = base.embedding
    modules, parts = _parts_by_leaf(architecture, adapter)
    starts = {name: _flipped(name, leaf) for name, leaf in leaves.items()}
    _warn_of_missing(architecture, adapter, parts)
    # An adapter that was trained on a bare model knows of no head.
    has_head = architecture.head.predicts_tokens and not (
        architecture.torch_class.kind and _is_bare(base, adapter)
    )
    is_tied = base.head.tied and has_head
    if is_tied:
        starts[HEAD] = starts[table]
        for name, other in ((table, HEAD), (HEAD, table)):
            # The two are one tensor in PyTorch.
            if name in parts and not adapter.saves_own_copy(modules[name]):
                modules.setdefault(other, modules[name])
                shared = {
                    role: tensor
                    for role, tensor in parts[name].items()
                    if role in ("whole", "tokens")
                }
                parts[other] = shared | parts.get(other, {})

    def merged(name: str) -> _Merged:
        own = parts.get(name, {})
        # In 16 bits a block's kernel would lose much of a small update, which the solver can keep.
        is_layer = layer_of(name) in architecture.chain.layers
        start = _Merged(
            own["whole"] if "whole" in own else starts[name],
            np.dtype(np.float32) if is_layer else dtype,
        )
        return _with_update(start, own, adapter, modules[name]) if own else start

    changed = {
        name: merged(name)
        for name in (*parts, *(name for name in leaves if is_quantized(leaves[name])))
    }
    if is_tied and changed.keys() & {table, HEAD}:
        changed |= {name: merged(name) for name in (table, HEAD)}
        if is_tied := _are_same(changed[table], changed[HEAD]):
            del changed[HEAD]
    if table in changed:
        config["vocab_size"] = changed[table].start.shape[0]
    own_head = has_head and not is_tied
    return architecture_for(
        config | ({"tie_word_embeddings": False} if own_head else {}), own_head
    ), changed


def _config_with_class(base: Architecture, adapter: Adapter) -> dict[str, Any]:
    """An adapter on a language model may make a classifier of it, or an embedding model."""
    config = base.config | tying_config(base)
    task = adapter.config.get("task_type")
    # Where there is no task, PEFT writes down the class that it wrapped.
    wanted = classes.class_in(
        {"architectures": [(adapter.config.get("auto_mapping") or {}).get("base_model_class")]}
    )
    wanted = next((each for each in classes.CLASSIFIERS if each.peft_type == task), wanted)
    if task == classes.BARE.peft_type and base.torch_class.kind is None:
        is_encoder = base.chain.prompt_stages and not any(
            name.startswith("decoder.") for name in adapter.parts
        )
        wanted = (
            classes.ENCODER if is_encoder else classes.BARE if _is_bare(base, adapter) else None
        )
    if wanted:
        config["architectures"] = [base.torch_class.family.name_of(wanted)]
    architecture = architecture_for(config)
    classifier = architecture.torch_class.classifier
    saved = adapter.parts.get(f"{classifier}.weight")
    if (
        classifier
        and saved is not None
        and len(saved) != architecture.chain.shapes[kernel_of(classifier)][1]
    ):
        config = {
            key: value
            for key, value in config.items()
            if key not in ("id2label", "label2id", "num_labels")
        }
        config["id2label"] = {str(index): f"LABEL_{index}" for index in range(len(saved))}
    return config


def _is_bare(base: Architecture, adapter: Adapter) -> bool:
    """Whether its names are those of the bare model."""
    return not any(
        name.startswith((base.names.base_prefix, "lm_head.", "language_model."))
        for name in adapter.parts
    )


def _warn_of_missing(
    architecture: Architecture, adapter: Adapter, parts: Mapping[str, Any]
) -> None:
    """PEFT warns too, and leaves such layers as they are."""
    if adapter.config.get("target_modules") in (None, "all-linear"):
        return
    prefix = architecture.names.base_prefix if _is_bare(architecture, adapter) else ""
    chain = architecture.chain
    layers = (layer for layer in chain.layers if layer not in chain.expert_layers)
    plain = (layer.removeprefix(prefix) for layer in layers if kernel_of(layer) not in parts)
    if missing := list(filter(adapter.targets, plain)):
        warnings.warn(
            f"{adapter.name} has no weights for {len(missing)} layers that it targets, such as "
            f"{missing[0]}. Is this the base that it was trained on?",
            JaxoffWarning,
            stacklevel=1,
        )


def _parts_by_leaf(
    architecture: Architecture, adapter: Adapter
) -> tuple[dict[str, str], dict[str, dict[str, Any]]]:
    """Each adapted leaf's module as PEFT names it, and its tensors by their roles."""
    known = {
        torch_name(name): name for name in (*architecture.chain.shapes, *architecture.chain.tables)
    }
    known |= {torch_name(HEAD): HEAD} if architecture.head.predicts_tokens else {}
    known |= dict.fromkeys(architecture.names.embedding_copies, architecture.embedding)
    modules = dict[str, str]()
    parts = dict[str, dict[str, Any]]()
    for name, tensor in adapter.parts.items():
        ending = next((ending for ending in _ROLES if name.endswith(f".{ending}")), "weight")
        module = name.removesuffix(f".{ending}")
        part, role = _ROLES[ending]
        stored = architecture.names.from_tensor(f"{module}.{part}")
        leaf = known.get(stored) or known.get(architecture.names.base_prefix + stored)
        if leaf is None:
            raise JaxoffError(
                f"{adapter.name} has {name}, for which a {architecture.torch_class.name} of this "
                "size has no place."
            )
        if (
            architecture.names.embedding_copies
            and leaf == architecture.embedding
            and (role != "whole" or adapter.saves_own_copy(module))
        ):
            raise JaxoffError(
                f"{adapter.name} adapts {module}, and a model with separate tables is not "
                "supported."
            )
        is_conv = (
            role == "whole" and is_kernel_name(leaf) and not architecture.names.is_transposed(leaf)
        )
        modules[leaf] = module
        parts.setdefault(leaf, {})[role] = tensor.T if is_conv else tensor
    if not parts:
        raise JaxoffError(
            f"{adapter.name} holds no tensors. It was probably saved from a sharded model; save "
            "it again."
        )
    return modules, parts


def _with_update(
    merged: _Merged, parts: Mapping[str, np.ndarray], adapter: Adapter, module: str
) -> _Merged:
    shape = merged.start.shape
    roles = parts.keys() - {"whole", "tokens"}
    if "tokens" in parts:
        indices = [range(shape[0])[index] for index in adapter.token_indices(module)]
        merged = replace(
            merged, new_rows=dict(zip(indices, read_mapped(parts["tokens"]), strict=True))
        )
    if not roles:
        return merged
    if not adapter.targets(module) and not (
        module == "lm_head" and adapter.config.get("ensure_weight_tying")
    ):
        raise JaxoffError(
            f"{adapter.name} has weights for {module}, which its config does not target."
        )
    rank = adapter.rank(module)
    merged = replace(merged, scaling=float(adapter.scaling(module)))
    if roles == {"shift"}:
        expected = {"shift": shape}
        merged = replace(merged, left=parts["shift"])
    elif "table_a" in roles:
        if adapter.config.get("use_dora"):
            raise JaxoffError(
                f"{adapter.name} sets use_dora and adapts the table {module}, which jaxoff cannot "
                "merge."
            )
        expected = {"table_a": (rank, shape[0]), "table_b": (shape[1], rank)}
        merged = replace(
            merged,
            left=parts["table_a"].T,
            right=parts["table_b"].T if "table_b" in parts else None,
        )
    else:
        expected = {"a": (rank, shape[1]), "b": (shape[0], rank)}
        expected |= {"magnitude": shape[:1]} if adapter.config.get("use_dora") else {}
        merged = replace(
            merged, left=parts.get("b"), right=parts.get("a"), magnitude=parts.get("magnitude")
        )
    if (found := {role: parts[role].shape for role in sorted(roles)}) != expected:
        raise JaxoffError(
            f"{adapter.name} has {found} for {module}, where its config and this base call for "
            f"{expected}. Is this the base that it was trained on?"
        )
    return merged


def _are_same(table: _Merged, head: _Merged) -> bool:
    if (
        table.left is not None
        or head.left is not None
        or table.new_rows.keys() != head.new_rows.keys()
    ):
        return False
    pairs = (
        (table.start, head.start),
        *((row, head.new_rows[index]) for index, row in table.new_rows.items()),
    )
    return all(
        one is other or (isinstance(one, np.ndarray) and are_equal(one, other))
        for one, other in pairs
    )


def _flipped(name: str, leaf: Any) -> Any:
    """Between a leaf and a weight with a row for each output."""
    if not is_kernel_name(name):
        return leaf
    return (
        jax.ShapeDtypeStruct(leaf.shape[::-1], leaf.dtype)
        if isinstance(leaf, jax.ShapeDtypeStruct)
        else leaf.T
    )


def _write_and_map(
    changed: Mapping[str, _Merged], shapes: Mapping[str, Any], scratch: Path
) -> dict[str, np.ndarray]:
    offsets = {}
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        # It has no name, so not even a kill leaves it behind.
        with tempfile.TemporaryFile(dir=scratch) as file:
            for name, merged in changed.items():
                offsets[name] = file.seek(math.ceil(file.tell() / _ALIGNMENT) * _ALIGNMENT)
                file.writelines(piece.view(np.uint8).data for piece in merged.pieces())
            file.flush()
            data = map_open_file(file, "The file of merged weights")
    except OSError as error:
        raise JaxoffError(
            f"The merged weights take {format_bytes(sum(map(bytes_of, shapes.values())))} in "
            f"{scratch}, and writing them failed: {error.strerror}. Make room, or set "
            "XDG_CACHE_HOME or --offload-dir."
        ) from error
    return {
        name: data[offsets[name] :][: bytes_of(x)].view(x.dtype).reshape(x.shape)
        for name, x in shapes.items()
    }
