"""A model's description, between its config and a GGUF header.

Reading gives the model that llama.cpp would run. So a header is read back before it is written, and
a model that then computes anything else is refused.
"""

import reprlib
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np

from jaxoff.core import model_classes as classes
from jaxoff.core.errors import JaxoffError
from jaxoff.formats.gguf.descriptions import description_of
from jaxoff.formats.gguf.layout import slots_of
from jaxoff.models.architecture import Architecture, ModelConfig
from jaxoff.models.families import FAMILIES, architecture_for
from jaxoff.models.gguf.description import HEAD_TENSOR, GGUFDescription
from jaxoff.models.gguf.metadata import Entries, Metadata, UnsupportedError
from jaxoff.models.head import HEAD
from jaxoff.models.parts.experts import Gating
from jaxoff.models.parts.rope import Rope
from jaxoff.models.parts.routing import Routing

# llama.cpp has GELU only by its tanh formula, which is within the rounding of its activations.
_SAME_ACTIVATIONS = {
    "swish": "silu",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
}
_IN_SHAPES = ("mlp_width", "per_layer_vocab_size")  # they count only where a leaf has them
_LABELS = {
    "rope": "RoPE scaling",
    "window": "sliding window",
    "routing": "routing of experts",
    "mix": "activation",
}


def model_entries(architecture: Architecture) -> Entries:
    """Raises for a model that llama.cpp would compute otherwise."""
    if architecture.torch_class.classifier:
        raise UnsupportedError(f"llama.cpp has no {architecture.torch_class.name}")
    description = description_of(architecture)
    if description.own_head and not architecture.head.is_own:
        raise UnsupportedError(f"llama.cpp's {description.name} has a head of its own")
    if description.own_head is False and architecture.head.is_own:
        raise UnsupportedError(f"llama.cpp's {description.name} has no head of its own")
    entries = description.describe(architecture)
    if not architecture.causal:
        entries["attention.causal"] = False
    as_read = {
        key: np.array(value) if isinstance(value, list) else value for key, value in entries.items()
    }
    as_read["vocab_size"] = architecture.vocab_size  # a reader counts the embedding's rows
    names = {name for slot in slots_of(architecture) for name in slot.names}
    config = read_config(
        description, Metadata(as_read, "", names, description.vectors(architecture))
    )
    try:
        in_llama_cpp = architecture_for(config)
    except JaxoffError as error:
        raise UnsupportedError(
            f"llama.cpp's {description.name} lacks one of its options ({error})"
        ) from error
    _check_same(architecture, in_llama_cpp, description.folded_fields)
    return entries


def read_config(description: GGUFDescription, metadata: Metadata) -> ModelConfig:
    config = description.read_config(metadata)
    if metadata.size("expert_group_count", 0, least=0) > 1 and "n_group" not in config:
        raise UnsupportedError(
            f"its experts are in groups, which a {config['model_type']} model's are not"
        )
    own_head = description.own_head
    if own_head is None:
        own_head = metadata.has_tensor(HEAD_TENSOR)
    model_class = None
    if not own_head and metadata.size("pooling_type", 0, least=0):
        model_class = classes.BARE
    common = {
        "architectures": [FAMILIES[config["model_type"]].class_names().name_of(model_class)],
        "vocab_size": metadata.size("vocab_size"),
        "tie_word_embeddings": not own_head,
    }
    if not metadata.flag("attention.causal", True):
        common["is_causal"] = False
    return common | config


def _check_same(ours: Architecture, theirs: Architecture, folded: tuple[str, ...]) -> None:
    for own, other in zip(ours.chain.blocks, theirs.chain.blocks, strict=True):
        facts = dict(_facts_of(other.blueprint.spec, theirs.positions.trained))
        for name, value in _facts_of(own.blueprint.spec, theirs.positions.trained):
            if name not in folded and not _are_close(value, facts.get(name)):
                numbers = (
                    ""
                    if name == "rope"
                    else f": {reprlib.repr(facts.get(name))}, and not {reprlib.repr(value)}"
                )
                raise UnsupportedError(
                    f"llama.cpp would give {own.name} another {_LABELS.get(name, name)}{numbers}"
                )
    if ours.head.predicts_tokens and not _are_close(ours.head.logit_cap, theirs.head.logit_cap):
        raise UnsupportedError(
            f"llama.cpp would cap its logits at {theirs.head.logit_cap}, and not "
            f"{ours.head.logit_cap}"
        )
    for leaf in sorted((ours.chain.shapes.keys() | theirs.chain.shapes.keys()) - {HEAD}):
        if ours.chain.shapes.get(leaf) != theirs.chain.shapes.get(leaf):
            raise UnsupportedError(
                f"llama.cpp would give {leaf} the shape {theirs.chain.shapes.get(leaf)}"
            )


def _facts_of(spec: Any, context: int) -> Iterator[tuple[str, Any]]:
    """Its fields, in one spelling for all that compute the same within `context` tokens."""
    for name in (field.name for field in fields(spec) if field.name not in _IN_SHAPES):
        match name, value := getattr(spec, name):
            case ("activation", str(activation)) | ("mix", Gating(name=activation)):
                yield name, _SAME_ACTIVATIONS.get(activation, activation)
            case "score_scale", None:
                yield name, spec.head_dim**-0.5
            case "window", int(window):
                yield name, window if window < context else None
            case "routing", Routing(groups=int(groups)) if groups == value.kept_groups:
                yield name, replace(value, groups=1, kept_groups=1)
            case "experts", _:
                yield "MLP", "experts" if value else "dense"
                yield from _facts_of(value, context) if value else ()
            case "rope", Rope():
                long = value.long_frequencies or value.frequencies
                switch = value.short_length if long != value.frequencies else 0
                yield (
                    name,
                    (
                        value.frequencies,
                        long,
                        switch,
                        value.amplitude,
                        value.dynamic_factor,
                        value.interleaved,
                    ),
                )
            case _:
                yield name, value


def _are_close(left: Any, right: Any) -> bool:
    """The file has its numbers in float32."""
    if is_dataclass(left) and type(left) is type(right):
        left = tuple(vars(left).values())
        right = tuple(vars(right).values())
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(map(_are_close, left, right))
    if isinstance(left, float) and isinstance(right, int | float):
        return abs(left - right) <= 2e-5 * abs(left) + 1e-25
    return left == right
