"""Ordinary weights under PyTorch's names: the `dense` format, and the unquantized part of every
other.
"""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.filemap import pieces
from jaxoff.core.model_classes import class_name_in
from jaxoff.formats.base import Format
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.models.architecture import Architecture
from jaxoff.models.head import HEAD
from jaxoff.models.names import kernel_of, torch_name
from jaxoff.quant.qarray import QArray


class Dense(Format):
    name = "dense"
    grid_kinds = None
    keeps_codes = False
    holds_dense_models = True
    holds_tables = True

    def stacks_dense_experts(self, architecture: Architecture) -> bool:
        experts = architecture.chain.experts
        return experts is not None and not experts.loads_apart

    def write_layer(
        self, architecture: Architecture, layer: str, kernel: QArray
    ) -> dict[str, LazyTensor]:
        # Float32, since code times scale does not fit 16 bits. A loader casts it to the config's
        # dtype.
        names = architecture.names
        transposed = kernel.input_axes == (0,) and names.is_transposed(kernel_of(layer))

        def weight() -> np.ndarray:
            values = kernel.dequantize()
            return np.asarray(values.T if transposed else values)

        return {
            "weight": LazyTensor(
                kernel.shape[::-1] if transposed else kernel.shape, np.float32, weight
            )
        }


def without_repeats(
    architecture: Architecture, tensors: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """A checkpoint's tensors under their full names, without buffers and without copies of tied
    weights.
    """
    prefix = architecture.names.base_prefix
    head = torch_name(HEAD)
    bare = not any(name.startswith(prefix) for name in tensors)
    used = (name for name in tensors if not re.fullmatch(architecture.names.unused_tensors, name))
    outside = (head, f"{architecture.torch_class.classifier}.")
    kept = {
        prefix + name if bare and not name.startswith(outside) else name: tensors[name]
        for name in used
    }
    table = torch_name(architecture.embedding)
    for copy in (*architecture.names.embedding_copies, *([head] if architecture.head.tied else [])):
        if copy not in kept:
            continue
        if table not in kept or are_equal(kept[table], kept[copy]):
            kept.setdefault(table, kept.pop(copy))
        elif copy != head:
            raise JaxoffError(
                f"{copy} differs from {table}; a model with separate tables is not supported."
            )
    return kept


def tied_names(architecture: Architecture) -> list[str]:
    """Under which a checkpoint may hold the one table."""
    head = [torch_name(HEAD)] if architecture.head.tied else []
    return [torch_name(architecture.embedding), *architecture.names.embedding_copies, *head]


def without_foreign(
    architecture: Architecture, tensors: Mapping[str, np.ndarray], holder: str
) -> dict[str, np.ndarray]:
    """Without the modules that the class does not have, such as TRL's value head. transformers
    passes over them.

    It also passes over a block or a bias too many. Those stay, as errors: they mean that the config
    is wrong.
    """

    def top_module(name: str) -> str:
        return name.removeprefix(architecture.names.base_prefix).partition(".")[0]

    own = set(map(top_module, architecture.chain.shapes))
    found = set(map(top_module, tensors))
    if not (foreign := sorted(found - own)) or own - found:
        return dict(tensors)
    torch_class = architecture.torch_class
    # They may be its whole purpose.
    if class_name_in(architecture.config) not in ("", torch_class.name):
        raise torch_class.family.unsupported_error(architecture.config)
    message = (
        f"{holder} has {', '.join(foreign)}, which is no part of a {torch_class.name} and is "
        "left out."
    )
    warnings.warn(message, JaxoffWarning, stacklevel=1)
    return {name: tensor for name, tensor in tensors.items() if top_module(name) in own}


def are_equal(left: Any, right: Any) -> bool:
    if not isinstance(right, np.ndarray) or (left.shape, left.dtype) != (right.shape, right.dtype):
        return False
    pairs = zip(pieces(left), pieces(right), strict=True)
    return all(np.array_equal(a.view(np.uint8), b.view(np.uint8)) for a, b in pairs)
