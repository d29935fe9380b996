"""What each job needs, from shapes alone.

The walks' needs are here, and each algorithm states its own. `benchmarks/memory.py` checks them
against XLA's own accounting.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jaxoff.core.compute import Compute
from jaxoff.core.parallel import Parallel
from jaxoff.core.sizes import bytes_of
from jaxoff.fitting.method import Method
from jaxoff.fitting.problems import expert_terms as experts
from jaxoff.fitting.training import scales as e2e_qp
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import Leaves, kernel_of
from jaxoff.models.parts.attention import chunk_length
from jaxoff.models.parts.sublayer import Axis
from jaxoff.models.stage import Blueprint, Stage
from jaxoff.parallel.pipeline import pipeline_ranks
from jaxoff.parallel.table import shard_count
from jaxoff.planning.block_needs import FLOAT, BlockSizes
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.matmul import gains_by_unpacking
from jaxoff.quant.qarray import abstract_qarray, is_quantized
from jaxoff.runtime.budget import ExpertNeeds, Needs
from jaxoff.runtime.walk import HEAD_PIECE

_SMALL_BUFFERS = 1.1  # all that is not counted
KEPT_LOGITS_BYTES = 256 * 2**20  # smaller logits are kept for the backward pass, and not made twice
# Up to this size a result is held in memory, and not mapped from the journal.
SMALL_RESULT = 128 * 2**20


@dataclass(frozen=True)
class Footprint:
    """A model, the shape of one batch, and the devices that share them."""

    architecture: Architecture
    leaves: Leaves  # perhaps only shapes and dtypes
    rows: int
    length: int
    compute: Compute
    parallel: Parallel
    stages: Sequence[Stage] | None = None  # where blocks are cut

    def forward(self, samples: int, stores: int) -> Needs:
        """A walk that carries `samples` in so many stores, and ends at the head."""
        working = max(
            self._operands + self._forward_activations(self.length),
            self._head(self._tokens(self.length)),
        )
        return self._needs(working, activations=stores * samples * self._flow)

    def logits(self) -> Needs:
        outputs = (
            self.architecture.vocab_size
            if self.architecture.predicts_tokens
            else self.architecture.width
        )
        whole = 2 * self._tokens(self.length) * outputs * FLOAT  # in pieces, then joined
        return self._needs(max(self.forward(0, 0).working, self._head(0) + whole))

    def backward(
        self,
        samples: int,
        whole_logits: bool = False,
        tables_only: bool = False,
        adapter_rank: int = 0,
    ) -> Needs:
        """A backward walk over `samples` at once, which keeps their inputs to every block.

        For `tables_only`, it takes no gradient of a layer, and keeps no logits. With an
        `adapter_rank`, it takes those of the layers' adapters in place of their kernels'.
        """
        self.architecture.check_predicts_tokens(
            "a job with gradients (average_bits, max_size, E2E-QP, LoRA)"
        )
        tokens = self._tokens(self.length)
        logits = tokens * self.architecture.vocab_size * FLOAT
        head = self._head(tokens) + (
            3 * logits if whole_logits else min(2 * logits, KEPT_LOGITS_BYTES * (not tables_only))
        )
        # The weights for the matmul, a batch's gradients, and their sum.
        trained = 2 * adapter_rank * sum(map(sum, self._kernel_shapes)) or sum(self._kernel_sizes)
        block = (
            self._operands + 2 * trained * FLOAT * (not tables_only) + self._backward_activations
        )
        # A block with routed experts is walked in pieces, and the inputs to each are kept.
        pieces = (
            max(len(each.sublayers) for each in self._blueprints)
            if self.architecture.experts
            else 1
        )
        needs = self._needs(
            max(block, head), activations=(self._stage_depth * pieces + 4) * samples * self._flow
        )
        # For an expert: its dense values, a batch's gradients, and their sum.
        gradients = self._expert_size * FLOAT
        stored = self._stage_depth * samples * self._flow
        working = gradients if adapter_rank else 3 * gradients
        needs = self._with_experts(
            needs, working=working, fixed=4 * self._whole_expert * FLOAT, stored=stored
        )
        gradients = (
            gradients * (needs.experts.count if needs.experts and not adapter_rank else 0)
            + trained * FLOAT
        )
        return replace(needs, overlapping=needs.overlapping + self._other_blocks * gradients)

    def tuning(self, samples: int, per_step: int) -> Needs:
        needs = self.backward(per_step)
        scales = sum(leaf.scales.size for leaf in self.leaves.values() if is_quantized(leaf))
        state = e2e_qp.state_bytes(scales)
        references = 2 * samples * self._flow
        return replace(
            needs,
            activations=needs.activations + references,
            host=3 * state,
            disk=2 * state,
            repeated=True,
        )

    def generation(self, prompt_length: int) -> Needs:
        """`length` counts the prompt and the new tokens."""
        blocks = [stage for stage in self.architecture.token_stages if stage.blueprint.is_block]
        cache = self.architecture.cache_bytes(self.length, self.compute.cache_dtype.itemsize)
        cache = cache * blocks[0].blueprint.attentions * self._tokens(self.length) // self.length
        block = self._operands + self._forward_activations(prompt_length) + 2 * cache
        head = self._head(self.rows) + 4 * self.rows * self.architecture.vocab_size * FLOAT
        caches = 2 * min(len(blocks), self._stage_depth) * cache
        needs = self._needs(max(block, head), activations=caches)
        table = self._token_tables * (self.parallel.devices == 1)  # the loop looks tokens up itself
        return replace(needs, overlapping=needs.overlapping + table, repeated=True)

    @property
    def unpacked_bytes(self) -> int:
        """Of dense copies of the matrices that a step of decoding would otherwise
        copy each time.
        """
        architecture = self.architecture
        matrices = {
            kernel_of(layer): self.leaves[kernel_of(layer)] for layer in architecture.layers
        }
        head = self.leaves[architecture.head]
        matrices[architecture.head] = head.T if is_quantized(head) and architecture.tied else head
        copied = (
            name
            for name, leaf in matrices.items()
            if gains_by_unpacking(leaf, self.rows, self.compute)
        )
        sizes = (
            math.prod(architecture.shapes[name])
            // math.prod(map(self._ways, architecture.axes[name]))
            for name in copied
        )
        return sum(sizes) * self.compute.dtype.itemsize

    def quantization(self, grids: Mapping[str, Grid], method: Method, samples: int) -> Needs:
        shapes = self.architecture.shapes
        grids = {layer: grids[layer] for layer in self.architecture.layers if layer in grids}
        packed = sum(
            abstract_qarray(shapes[kernel_of(layer)], grid).nbytes for layer, grid in grids.items()
        )
        replaced = sum(bytes_of(self.leaves[kernel_of(layer)]) for layer in grids)
        source = sum(
            bytes_of(self.leaves[name]) for stage in self._blocks for name in _own_leaves(stage)
        )
        result = source - replaced + packed
        packed_block = result * max(self._block_bytes) // source
        entry = result // len(self._blocks)

        block = self._largest_block
        own = method.needs(
            BlockSizes(
                kernels=self._kernel_sizes,
                widest=max(map(_widest_moments, self._blueprints)),
                problems=max(
                    len(problems.layers)
                    for sublayer in block.sublayers
                    for problems in sublayer.problems
                ),
                # Its pieces need as many stores.
                sublayers=3 if self.architecture.experts else len(block.sublayers),
                tensor_shards=self.parallel.tensor,
                compute=self.compute,
                packed=packed_block,
                forward=self._forward_activations(self.length),
                backward=self._backward_activations,
            )
        )
        held_out = min(max(round(method.training.validation * samples), 1), samples)
        inner = self._tokens(self.length) * own.token_bytes // self.rows
        per_sample = own.flows * self._flow + inner
        scoring = bool(samples) * (packed_block + self.forward(0, 0).working)
        needs = self._needs(
            max(own.preparing, scoring),
            (samples - held_out) * per_sample + 4 * held_out * self._flow,
        )
        host = 3 * entry + (result if result <= SMALL_RESULT else 0)
        traffic = len(self._blocks) * samples * (own.moves * self._flow + 2 * inner)
        needs = replace(
            needs, fitting=int(_SMALL_BUFFERS * own.fitting), pinned=own.host, traffic=traffic
        )
        needs = replace(needs, host=host, disk=result, last_entry=entry)
        if (spec := self.architecture.experts) is None:
            return needs
        sizes = (
            abstract_qarray(shapes[kernel_of(layer)], grids[layer]).nbytes
            for layer in grids.keys() & self.architecture.expert_layers
        )
        packed = sum(sizes) // (len(self.architecture.expert_layers) // len(spec.layers))
        each, once = experts.device_bytes(
            spec, self.architecture.width, self.compute, packed, method.solves, method.trains
        )
        moves = method.moves_per_bank * len(self._blocks) * (samples - held_out) * self._flow
        return self._with_experts(
            needs, working=each // self._expert_shards, fixed=once, traffic=moves
        )

    def _with_experts(self, needs: Needs, *, working: int, fixed: int, **others: int) -> Needs:
        if needs.experts is None:
            return needs
        working = int(_SMALL_BUFFERS * working)
        fixed = needs.experts.fixed + int(_SMALL_BUFFERS * fixed)
        return replace(
            needs, experts=replace(needs.experts, working=working, fixed=fixed, **others)
        )

    def _needs(self, working: int, activations: int = 0) -> Needs:
        head = self._share(self.architecture.head)
        piece = head * min(HEAD_PIECE, self.architecture.vocab_size) // self.architecture.vocab_size
        held = Counter({0: self._token_tables * (self.parallel.devices > 1)})
        held[self.parallel.pipeline - 1] += head
        for stage, size in zip(self._blocks, self._block_bytes, strict=True):
            held[self._ranks[stage.name]] += size + self._stack_bytes(stage)
        block = max(*self._block_bytes, piece)
        working = int(_SMALL_BUFFERS * working)
        in_flight = self._other_blocks * self.rows * self._flow
        needs = Needs(
            self.parallel,
            working,
            block,
            len(self._blocks),
            max(held.values()),
            activations,
            in_flight,
        )
        if (spec := self.architecture.experts) is None:
            return needs
        # One expert is copied out of its stack and unpacked, and the flow is held a few times over.
        fixed = 2 * self._whole_expert * FLOAT + 4 * self.rows * self._flow * self.parallel.data
        weights = max(map(self._stack_bytes, self._blocks)) // spec.count
        return replace(
            needs, experts=ExpertNeeds(spec.count, weights, fixed=int(_SMALL_BUFFERS * fixed))
        )

    def _stack_bytes(self, stage: Stage) -> int:
        return (
            sum(len(names) * bytes_of(self.leaves[names[0]]) for names in stage.stacks.values())
            // self._expert_shards
        )

    @property
    def _expert_shards(self) -> int:
        return self._ways(
            self.architecture.experts and Axis("experts", self.architecture.experts.count)
        )

    @property
    def _whole_expert(self) -> int:
        """Its weights."""
        return (
            3 * self.architecture.width * self.architecture.experts.mlp_width
            if self.architecture.experts
            else 0
        )

    @property
    def _expert_size(self) -> int:
        """One device's share of them, over a bank."""
        return self._whole_expert // self._expert_shards

    @property
    def _token_tables(self) -> int:
        names = {
            stage.sources[stage.token_table]
            for stage in self.architecture.stages
            if stage.token_table
        }
        return sum(map(self._share, names))

    def _share(self, name: str) -> int:
        """One device's bytes of a leaf."""
        return bytes_of(self.leaves[name]) // math.prod(
            map(self._ways, self.architecture.axes[name])
        )

    def _ways(self, axis: Any) -> int:
        return shard_count(axis, {"tensor": self.parallel.tensor})

    def _tokens(self, queries: int) -> int:
        """One device's, of a batch."""
        data = self.parallel.data
        return self.rows * queries // (1 if self.rows % data and queries % data else data)

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return pipeline_ranks(self.architecture, self.parallel.pipeline)

    @property
    def _stage_depth(self) -> int:
        return max(Counter(self._ranks[stage.name] for stage in self._blocks).values())

    @property
    def _other_blocks(self) -> int:
        """Of a pipeline stage, beside the one in work."""
        return self._stage_depth - 1 if self.parallel.pipeline > 1 else 0

    @cached_property
    def _block_bytes(self) -> list[int]:
        return [sum(map(self._share, stage.own.values())) for stage in self._blocks]

    @cached_property
    def _blocks(self) -> list[Stage]:
        return [
            stage for stage in self.stages or self.architecture.stages if stage.blueprint.is_block
        ]

    @cached_property
    def _largest_block(self) -> Blueprint:
        """Its routed experts do not count."""
        return max(
            self._blueprints,
            key=lambda each: sum(math.prod(each.shapes[kernel_of(name)]) for name in each.layers),
        )

    @cached_property
    def _blueprints(self) -> list[Blueprint]:
        return list(dict.fromkeys(stage.blueprint for stage in self._blocks))

    @property
    def _kernel_shapes(self) -> list[tuple[int, ...]]:
        """On one device."""
        block = self._largest_block
        return [
            tuple(
                length // self._ways(axis)
                for length, axis in zip(block.shapes[name], block.axes[name], strict=True)
            )
            for name in (kernel_of(layer) for layer in block.layers)
        ]

    @property
    def _kernel_sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self._kernel_shapes]

    @property
    def _operands(self) -> int:
        return sum(self._kernel_sizes) * self.compute.dtype.itemsize

    @property
    def _flow(self) -> int:
        """One sample between two stages. A decoder's holds the encoder's output too."""
        architecture = self.architecture
        per_token = (
            architecture.width * (2 if architecture.prompt_stages else 1)
            + architecture.extra_flow_width
            + 2
        ) * FLOAT
        return self._tokens(self.length) * per_token // self.rows

    def _scores(self, queries: int) -> int:
        """Of one chunk of the queries. cuDNN holds none, but any batch may be padded so that it
        does not apply.
        """
        heads = self.architecture.heads // self._ways(Axis("heads", self.architecture.heads))
        chunk = min(queries, chunk_length(self.rows * self.architecture.heads * self.length))
        return self._tokens(chunk) * heads * self.length * FLOAT

    def _forward_activations(self, queries: int) -> int:
        widest = max(max(shape) for shape in self._kernel_shapes)
        per_token = self._tokens(queries) * FLOAT
        return 4 * per_token * self.architecture.width + max(
            2 * self._scores(queries), 2 * per_token * widest
        )

    @property
    def _backward_activations(self) -> int:
        per_token = sum(map(sum, self._kernel_shapes)) * FLOAT
        return self._tokens(self.length) * per_token + (
            self._largest_block.attentions + 2
        ) * self._scores(self.length)

    def _head(self, tokens: int) -> int:
        """A piece of the matrix, and of the logits of a model and its reference."""
        piece = min(HEAD_PIECE, self.architecture.vocab_size)
        piece //= self._ways(Axis("vocabulary", piece))
        return piece * (self.architecture.width * self.compute.dtype.itemsize + 3 * tokens * FLOAT)


def _own_leaves(stage: Stage) -> list[str]:
    return [*stage.own.values(), *(name for names in stage.stacks.values() for name in names)]


def _widest_moments(blueprint: Blueprint) -> int:
    """Of a layer's inputs, or of its outputs where those are probed."""
    probed = (name for sublayer in blueprint.sublayers for name in sublayer.probed)
    shapes = blueprint.shapes
    return max(
        *(shapes[kernel_of(name)][0] for name in blueprint.layers),
        *(shapes[kernel_of(name)][1] for name in probed),
    )
