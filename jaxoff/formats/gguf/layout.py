"""Which leaves make which tensors, and how their rows move on the way.

Every move works on a matrix with the outputs first, whether a row holds numbers or the bytes of
whole blocks.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxoff.formats.gguf.descriptions import description_of
from jaxoff.formats.gguf.names import tensor_names
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.models.architecture import Architecture
from jaxoff.models.gguf.description import Change
from jaxoff.models.names import is_kernel_name, matrix_of

# Beside vectors: those that llama.cpp's converter never narrows.
_FLOAT32 = re.compile(r".*\b(position_embd|ffn_gate_inp|ffn_gate_inp_shexp|ssm_conv1d)\.weight")


@dataclass(frozen=True)
class Slot:
    """The place of one leaf in the file, or of one leaf of each of a block's experts."""

    names: tuple[str, ...]  # of its tensors, which share the outputs equally
    leaves: tuple[str, ...]
    is_stacked: bool
    shape: tuple[int, ...]  # of one leaf, as [out, in] or [out]
    change: Change

    @property
    def needs_float32(self) -> bool:
        return len(self.shape) == 1 or bool(_FLOAT32.fullmatch(self.names[0]))

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        """Of each of its tensors, in weights."""
        experts = (len(self.leaves),) if self.is_stacked else ()
        return (*experts, self.shape[0] // len(self.names), *self.shape[1:])

    @property
    def span(self) -> int:
        """The inputs that stay together."""
        return self.shape[-1] // (len(self.change.inputs.order()) if self.change.inputs else 1)

    def to_file(self, rows: np.ndarray) -> list[np.ndarray]:
        """One leaf's part of each tensor."""
        change = self.change
        rows = change.to_file(rows) if change.to_file else rows
        rows = rows[change.outputs.order()] if change.outputs else rows
        return np.split(self.inputs_to_file(rows), len(self.names))

    def inputs_to_file(self, rows: np.ndarray) -> np.ndarray:
        inputs = self.change.inputs
        return _reorder_inputs(rows, inputs.order()) if inputs else rows

    def from_file(self, parts: list[np.ndarray]) -> np.ndarray:
        """The inverse of `to_file`. It gives a view where nothing moves."""
        change = self.change
        rows = parts[0] if len(parts) == 1 else np.concatenate(parts)
        rows = _reorder_inputs(rows, np.argsort(change.inputs.order())) if change.inputs else rows
        rows = rows[np.argsort(change.outputs.order())] if change.outputs else rows
        return change.from_file(rows) if change.from_file else rows


class FilledSlot(NamedTuple):
    slot: Slot
    sources: list[LazyTensor]  # for each leaf, with its outputs first
    kind: str | None  # the type, if the sources are its blocks


def slots_of(architecture: Architecture) -> list[Slot]:
    """In order of use."""
    leaves_by_names: dict[tuple[str, ...], list[str]] = {}
    for leaf in architecture.chain.shapes:
        leaves_by_names.setdefault(tensor_names(architecture, leaf), []).append(leaf)
    return [_slot(architecture, names, leaves) for names, leaves in leaves_by_names.items()]


def block_span(architecture: Architecture, layer: str) -> int:
    """The number of inputs that a type's blocks must divide, for a key of `grids`.

    That is all of them, unless llama.cpp has them in another order: then it is those that move
    together.
    """
    return _slot(architecture, (), [matrix_of(layer)]).span


def _slot(architecture: Architecture, names: tuple[str, ...], leaves: list[str]) -> Slot:
    first = leaves[0]
    return Slot(
        names,
        tuple(leaves),
        is_stacked=first.rpartition(".")[0] in architecture.chain.expert_layers,
        shape=_outputs_first(first, architecture.chain.shapes[first]),
        change=description_of(architecture).change(architecture, first),
    )


def _outputs_first(leaf: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """A convolution loses its middle axis of 1."""
    return shape[::-1] if is_kernel_name(leaf) else (shape[0], shape[-1])[: len(shape)]


def _reorder_inputs(rows: np.ndarray, order: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), len(order), -1)[:, order].reshape(rows.shape)
