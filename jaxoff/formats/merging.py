"""Merging a LoRA adapter into a model: the model that results, and how each tensor of it is made.

An adapter may change the model's class, the size of its vocabulary, and whether its head is tied.
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxoff.core import model_classes as classes
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.formats.adapter_updates import IS_THIS_THE_BASE, Update
from jaxoff.formats.dense import are_equal
from jaxoff.formats.family_updates import FamilyUpdates
from jaxoff.formats.merged_tensors import Merged, write_and_map
from jaxoff.formats.peft import Adapter
from jaxoff.models.architecture import Architecture, ModelConfig, tying_config
from jaxoff.models.families import architecture_for
from jaxoff.models.head import HEAD
from jaxoff.models.names import (
    Leaves,
    is_embedding_name,
    is_kernel_name,
    kernel_of,
    layer_of,
    nest,
    torch_name,
)
from jaxoff.models.params import Params, assemble, checked_leaves, model_dtype
from jaxoff.quant.qarray import is_quantized


def merge_adapter(params: Params, adapter: Adapter, scratch: Path | None) -> Params:
    """Dense `Params`.

    Without a folder for `scratch`, the changed leaves are only shapes and dtypes.
    """
    architecture, changed = _plan(params, adapter)
    tensors: Leaves = {name: merged.result for name, merged in changed.items()}
    if scratch is not None:
        tensors = write_and_map(changed, scratch)
    leaves = checked_leaves(params) | {name: _flipped(name, leaf) for name, leaf in tensors.items()}
    assets = params.assets
    # Only the towers' shapes count for a plan, and those stay.
    if scratch is not None:
        towers = {name: tensors.get(name, tensor) for name, tensor in assets.tensors.items()}
        assets = replace(assets, tensors=towers)
    tree = nest({name: leaves[name] for name in architecture.chain.shapes})
    return assemble(tree, architecture, assets)


def _plan(params: Params, adapter: Adapter) -> tuple[Architecture, dict[str, Merged]]:
    """The model that results, and how to make each tensor that is not the base's own."""
    base = params.architecture
    leaves = checked_leaves(params)
    towers: Mapping[str, Any] = {}
    if base.torch_class.multimodal:
        towers = params.assets.tensors
    config = _config_with_class(base, adapter)
    architecture = architecture_for(config)
    updates = FamilyUpdates(adapter, architecture, towers).read()
    # An adapter that was trained on a bare model knows of no head.
    has_head = architecture.head.predicts_tokens and not (
        architecture.torch_class.kind and _is_bare(base, adapter)
    )
    _check_complete(architecture, adapter, updates, has_head)

    starts = {name: _flipped(name, leaf) for name, leaf in leaves.items()}
    is_tied = base.head.tied and has_head
    if is_tied:
        starts[HEAD] = starts[base.embedding]
        is_tied = _share_table(updates, base.embedding, adapter)
    own_head = has_head and not is_tied
    if own_head:
        config["tie_word_embeddings"] = False
    config = _with_vocabulary(config, base, _count_tokens(base, adapter, updates))
    architecture = architecture_for(config, own_head)

    dtype = np.dtype(model_dtype(base, leaves))
    changed = {}
    for name, shape in architecture.chain.shapes.items():
        is_unchanged = name in leaves and name not in updates and leaves[name].shape == shape
        if is_unchanged and not is_quantized(leaves[name]):
            continue
        result = jax.ShapeDtypeStruct(shape, dtype)
        # In 16 bits a block's kernel would lose much of a small update, which the solver can keep.
        if layer_of(name) in architecture.chain.layers:
            result = jax.ShapeDtypeStruct(shape, np.float32)
        update = updates.get(name, Update(layer_of(name)))
        changed[name] = checked_merge(
            adapter, name, starts.get(name), update, _flipped(name, result)
        )
    for name in filter(updates.__contains__, towers):
        result = jax.ShapeDtypeStruct(towers[name].shape, dtype)
        if not is_quantized(towers[name]):
            result = jax.ShapeDtypeStruct(towers[name].shape, towers[name].dtype)
        changed[name] = checked_merge(adapter, name, towers[name], updates[name], result)
    return architecture, changed


def checked_merge(
    adapter: Adapter, name: str, start: Any, update: Update, result: jax.ShapeDtypeStruct
) -> Merged:
    """`start` is the base's tensor, or None. It raises unless all the parts fit `result`."""
    shape = result.shape
    found = {}
    expected = {}
    if update.whole is not None:
        start = update.whole
        found["weight"] = start.shape
        expected["weight"] = shape
    elif start is None or (start.shape != shape and not _is_table(name)):
        raise JaxoffError(f"{adapter.name} lacks {name}, which the model that it makes needs.")
    if update.left is not None and update.right is not None:
        found["product"] = len(update.left), *update.right.shape[1:]
        expected["product"] = shape
    if update.magnitude is not None:
        found["magnitude"] = update.magnitude.shape
        expected["magnitude"] = shape[:1]
        if update.stretches_columns:
            expected["magnitude"] = shape[1:]
    for index, row in update.new_rows.items():
        if not 0 <= index < shape[0] or row.shape != shape[1:]:
            found[f"row {index}"] = row.shape
            expected["weight"] = shape
    if found != expected:
        raise JaxoffError(
            f"{adapter.name} has {found} for {update.module}, where this base calls for "
            f"{expected}. {IS_THIS_THE_BASE}"
        )
    return Merged(start, update, result)


def _config_with_class(base: Architecture, adapter: Adapter) -> ModelConfig:
    """An adapter on a language model may make a classifier of it, or an embedding model."""
    config = base.config | tying_config(base)
    if wanted := _wanted_class(base, adapter):
        config["architectures"] = [base.torch_class.family.name_of(wanted)]
    architecture = architecture_for(config)
    classifier = architecture.torch_class.classifier
    saved = adapter.parts.get(f"{classifier}.weight")
    if not classifier or saved is None or saved.ndim != 2:
        return config
    if len(saved) != architecture.chain.shapes[kernel_of(classifier)][1]:
        for key in ("label2id", "num_labels"):
            config.pop(key, None)
        config["id2label"] = {str(index): f"LABEL_{index}" for index in range(len(saved))}
    return config


def _wanted_class(base: Architecture, adapter: Adapter) -> classes.ModelClass | None:
    """Returns None where the base's class stays."""
    task = adapter.config.get("task_type")
    for each in classes.CLASSIFIERS:
        if each.peft_type == task:
            return each
    if task == classes.BARE.peft_type and base.torch_class.kind is None:
        has_decoder = any(name.startswith("decoder.") for name in adapter.parts)
        if base.chain.prompt_stages and not has_decoder:
            return classes.ENCODER
        if _is_bare(base, adapter):
            return classes.BARE
        return None
    # Where there is no task, PEFT writes down the class that it wrapped.
    wrapped = (adapter.config.get("auto_mapping") or {}).get("base_model_class")
    return classes.class_in({"architectures": [wrapped]})


def _is_bare(base: Architecture, adapter: Adapter) -> bool:
    """Whether its names are those of the bare model."""
    return not any(
        name.startswith((base.names.base_prefix, "lm_head.", "language_model."))
        for name in adapter.parts
    )


def _check_complete(
    architecture: Architecture, adapter: Adapter, updates: Mapping[str, Update], has_head: bool
) -> None:
    """Look for what the config promises, and the adapter's file does not have."""
    has_new_rows = any(update.new_rows for update in updates.values())
    if adapter.config.get("trainable_token_indices") and not has_new_rows:
        raise JaxoffError(
            f"{adapter.name} sets trainable_token_indices, but has no rows for those tokens."
        )
    chain = architecture.chain
    names = list(chain.shapes)
    if has_head:
        names.append(HEAD)
    is_bare = _is_bare(architecture, adapter)
    # A multimodal checkpoint may have been opened as its language model alone.
    is_plain = any(name.startswith("model.layers.") for name in adapter.parts)
    missing = []
    for name in names:
        if name in updates or layer_of(name) in chain.expert_layers:
            continue
        module = torch_name(name).removesuffix(".weight")
        if is_bare:
            module = module.removeprefix(architecture.names.base_prefix)
        elif not is_plain:
            module = architecture.names.in_class(module)
        if adapter.saves(module):
            raise JaxoffError(
                f"{adapter.name} lacks {name}, though its modules_to_save has that module."
            )
        if layer_of(name) in chain.layers and adapter.names_target(module):
            missing.append(module)
    # PEFT warns too, and leaves such layers as they are.
    if missing:
        warnings.warn(
            f"{adapter.name} has no weights for {len(missing)} layers that it targets, such as "
            f"{missing[0]}. {IS_THIS_THE_BASE}",
            JaxoffWarning,
            stacklevel=1,
        )


def _share_table(updates: dict[str, Update], table: str, adapter: Adapter) -> bool:
    """Give a tied table and head what PEFT saves for only one of them, since they are one tensor.

    Returns whether they are still the same afterwards.
    """
    if table not in updates and HEAD not in updates:
        return True
    embedding = updates.setdefault(table, Update(layer_of(table)))
    head = updates.setdefault(HEAD, Update(layer_of(HEAD)))
    for giver, taker in ((embedding, head), (head, embedding)):
        if taker.whole is None and not adapter.saves_own_copy(giver.module):
            taker.whole = giver.whole
    # The head follows the table's new rows, but the table does not follow the head's.
    if not head.new_rows and not adapter.saves(head.module):
        head.new_rows = embedding.new_rows
    if embedding.left is not None or head.left is not None:
        return False
    if embedding.new_rows.keys() != head.new_rows.keys():
        return False
    if not all(are_equal(row, head.new_rows[index]) for index, row in embedding.new_rows.items()):
        return False
    if embedding.whole is None or embedding.whole is head.whole:
        return embedding.whole is head.whole
    return are_equal(embedding.whole, head.whole)


def _count_tokens(base: Architecture, adapter: Adapter, updates: Mapping[str, Update]) -> int:
    """The size of the vocabulary that the adapter was trained with.

    PEFT does not always save a table that was resized. Then only its trained rows show the size.
    """
    tables = [updates[name] for name in (base.embedding, HEAD) if name in updates]
    for update in tables:
        if update.whole is not None and update.whole.ndim == 2:
            return len(update.whole)
    added = {index for update in tables for index in update.new_rows if index >= base.vocab_size}
    count = base.vocab_size + len(added)
    if added and max(added) >= count:
        raise JaxoffError(
            f"{adapter.name} trains the token {max(added)}, but the base has {base.vocab_size} "
            "tokens, and the adapter lacks some of those in between. Save it with "
            "save_embedding_layers=True."
        )
    return count


def _with_vocabulary(config: ModelConfig, base: Architecture, count: int) -> ModelConfig:
    """A family may have further tables, whose sizes follow the first one's."""
    if count == base.vocab_size:
        return config
    sizes = {key: count for key in base.text_config if key.startswith("vocab_size")}
    sizes["vocab_size"] = count
    if not base.torch_class.multimodal:
        return config | sizes
    outer = {key: count for key in sizes if key in config}
    return config | outer | {"text_config": config["text_config"] | sizes}


def _is_table(name: str) -> bool:
    return name == HEAD or is_embedding_name(name)


def _flipped(name: str, leaf: Any) -> Any:
    """Between a leaf and a weight with a row for each output."""
    if not is_kernel_name(name):
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape[::-1], leaf.dtype)
    return leaf.T
