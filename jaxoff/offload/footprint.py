"""What each job needs, from shapes alone.

The factors count the buffers that are alive at each job's peak. `benchmarks/memory.py` checks them against
XLA's own accounting.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import jax.numpy as jnp

from jaxoff.config import Config
from jaxoff.models.architecture import Architecture
from jaxoff.models.stage import Blueprint, Stage
from jaxoff.names import Leaves
from jaxoff.offload.budget import Needs
from jaxoff.offload.walk import HEAD_PIECE
from jaxoff.quant.grid import Scheme
from jaxoff.quant.qarray import abstract_qarray, is_quantized
from jaxoff.sizes import bytes_of

FLOAT = 4
_SMALL_BUFFERS = 1.1  # all that is not counted
KEPT_LOGITS_BYTES = 256 * 2**20  # smaller logits are kept for the backward pass, and not made twice
SMALL_RESULT = 128 * 2**20  # up to this size a result is held in memory, and not mapped from the journal


@dataclass(frozen=True)
class Footprint:
    """A model, and the shape of one batch."""

    architecture: Architecture
    leaves: Leaves  # perhaps only shapes and dtypes
    rows: int
    length: int
    matmul_dtype: type
    stages: Sequence[Stage] | None = None  # where blocks are cut

    def forward(self, samples: int, stores: int) -> Needs:
        """A walk that carries `samples` in so many stores, and ends at the head."""
        working = max(self._unpacked + self._forward_activations(self.length), self._head(self.rows * self.length))
        return self._needs(working, activations=stores * samples * self._flow)

    def logits(self) -> Needs:
        whole = 2 * self.rows * self.length * self.architecture.vocab_size * FLOAT  # in pieces, then joined
        return self._needs(max(self.forward(0, 0).working, self._head(0) + whole))

    def backward(self, samples: int, whole_logits: bool = False) -> Needs:
        """A backward walk over `samples` at once, which keeps their inputs to every block."""
        tokens = self.rows * self.length
        logits = tokens * self.architecture.vocab_size * FLOAT
        head = self._head(tokens) + (3 * logits if whole_logits else min(2 * logits, KEPT_LOGITS_BYTES))
        # The weights for the matmul, a batch's gradients, and their sum.
        block = self._unpacked + 2 * sum(self._kernel_sizes) * FLOAT + self._backward_activations
        return self._needs(max(block, head), activations=(len(self._blocks) + 4) * samples * self._flow)

    def tuning(self, samples: int, per_step: int) -> Needs:
        needs = self.backward(per_step)
        scales = sum(leaf.scales.size for leaf in self.leaves.values() if is_quantized(leaf))
        state = 4 * scales * FLOAT  # the scales, the best ones, and Adam's moments
        references = 2 * samples * self._flow
        return replace(needs, activations=needs.activations + references, host=3 * state, disk=2 * state, repeated=True)

    def generation(self, prompt_length: int) -> Needs:
        """`length` counts the prompt and the new tokens."""
        blocks = [stage for stage in self.architecture.decoder if stage.blueprint.is_block]
        attentions = len(blocks[0].blueprint.sublayers) - 1
        cache = attentions * 2 * self.rows * self.length * self.architecture.kv_width * self._matmul_bytes
        block = self._unpacked + self._forward_activations(prompt_length) + 2 * cache
        head = self._head(self.rows) + 4 * self.rows * self.architecture.vocab_size * FLOAT
        return replace(self._needs(max(block, head), activations=2 * len(blocks) * cache), repeated=True)

    def quantization(self, schemes: Mapping[str, Scheme], cfg: Config, samples: int) -> Needs:
        shapes = self.architecture.shapes
        packed = sum(abstract_qarray(shapes[f"{layer}.kernel"], scheme).nbytes for layer, scheme in schemes.items())
        replaced = sum(bytes_of(self.leaves[f"{layer}.kernel"]) for layer in schemes)
        result = sum(self._block_bytes) - replaced + packed
        packed_block = result * max(self._block_bytes) // sum(self._block_bytes)

        weights, widest = self._kernel_sizes, max(rows for rows, _ in self._kernel_shapes)
        peaks = [packed_block + 2 * max(weights) * FLOAT]
        if samples:
            peaks.append(packed_block + self.forward(0, 0).working)
        if cfg.solves:
            # The layers that are solved already, in float32 and packed, and then the worse of measuring and solving.
            solved, gram = (sum(weights) - max(weights)) * FLOAT + packed_block, widest**2 * FLOAT
            measuring = self._unpacked + 2 * gram + 2 * max(weights) * FLOAT + self._forward_activations(self.length)
            peaks.append(solved + max(measuring, 3 * gram + 6 * max(weights) * FLOAT))
        if cfg.method == "block_ap":
            # Latent weights and Adam's two moments; the fake-quantized weights and their gradients.
            state = sum(weights) * (3 * FLOAT + self._matmul_bytes + FLOAT)
            peaks.append(state + self._backward_activations)

        # Full precision before and after each sublayer, and the quantized stream before, within and after.
        sublayers = len(self._largest_block.sublayers)
        stores = 2 * sublayers + 1 if cfg.solves else 3
        host = 3 * packed_block + (result if result <= SMALL_RESULT else 0)
        held_out = min(max(round(cfg.training.validation * samples), 1), samples)
        train = 0 if cfg.method == "rtn" else samples - held_out
        needs = self._needs(max(peaks), (stores * train + 3 * held_out) * self._flow)
        return replace(needs, host=host, disk=result, last_entry=packed_block)

    def _needs(self, working: int, activations: int = 0) -> Needs:
        head = self.leaves[self.architecture.head]
        piece = bytes_of(head) * min(HEAD_PIECE, self.architecture.vocab_size) // self.architecture.vocab_size
        block, weights = max(self._block_bytes), sum(self._block_bytes) + bytes_of(head)
        return Needs(int(_SMALL_BUFFERS * working), max(block, piece), len(self._block_bytes), weights, activations)

    @cached_property
    def _block_bytes(self) -> list[int]:
        return [sum(bytes_of(self.leaves[name]) for name in stage.own.values()) for stage in self._blocks]

    @cached_property
    def _blocks(self) -> list[Stage]:
        return [stage for stage in self.stages or self.architecture.stages if stage.blueprint.is_block]

    @cached_property
    def _largest_block(self) -> Blueprint:
        blueprints = dict.fromkeys(stage.blueprint for stage in self._blocks)
        return max(blueprints, key=lambda blueprint: sum(map(math.prod, blueprint.shapes.values())))

    @property
    def _kernel_shapes(self) -> list[tuple[int, ...]]:
        return [shape for name, shape in self._largest_block.shapes.items() if name.endswith(".kernel")]

    @property
    def _kernel_sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self._kernel_shapes]

    @property
    def _matmul_bytes(self) -> int:
        return jnp.dtype(self.matmul_dtype).itemsize

    @property
    def _unpacked(self) -> int:
        return sum(self._kernel_sizes) * self._matmul_bytes

    @property
    def _flow(self) -> int:
        """One sample between two stages. A decoder's holds the encoder's output too."""
        return self.length * (self.architecture.width * (2 if self.architecture.encoder else 1) + 2) * FLOAT

    def _scores(self, queries: int) -> int:
        return self.rows * self.architecture.heads * queries * self.length * FLOAT

    def _forward_activations(self, queries: int) -> int:
        widest = max(max(shape) for shape in self._kernel_shapes)
        per_token = self.rows * queries * FLOAT
        return 4 * per_token * self.architecture.width + max(2 * self._scores(queries), 2 * per_token * widest)

    @property
    def _backward_activations(self) -> int:
        per_token = sum(map(sum, self._kernel_shapes)) * FLOAT
        attentions = len(self._largest_block.sublayers) - 1
        return self.rows * self.length * per_token + (attentions + 2) * self._scores(self.length)

    def _head(self, tokens: int) -> int:
        """A piece of the matrix, and of the logits of a model and its reference."""
        piece = min(HEAD_PIECE, self.architecture.vocab_size)
        return piece * (self.architecture.width * self._matmul_bytes + 3 * tokens * FLOAT)
