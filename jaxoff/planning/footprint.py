"""The memory that each kind of walk needs, from shapes alone.

`block_needs.py` has the methods' own part. `benchmarks/memory.py` checks both against XLA's
figures.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from jaxoff.core.compute import Compute
from jaxoff.core.parallel import Parallel
from jaxoff.core.sizes import bytes_of
from jaxoff.fitting.method import Method
from jaxoff.fitting.problems.one_stream import sums_sizes
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import Leaves, kernel_of
from jaxoff.models.params import Params, checked_leaves
from jaxoff.models.parts.attention import chunk_length
from jaxoff.models.parts.sublayer import Axis
from jaxoff.models.stage import Blueprint, Stage
from jaxoff.parallel.pipeline import pipeline_ranks
from jaxoff.parallel.table import shard_count
from jaxoff.planning.block_needs import FLOAT, BlockSizes, RoutedNeeds, block_needs, routed_needs
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.matmul import gains_by_unpacking
from jaxoff.quant.qarray import abstract_qarray, is_published, is_quantized
from jaxoff.runtime.budget import ExpertNeeds, Needs
from jaxoff.runtime.journal import SMALL_RESULT
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.objectives import KEPT_LOGITS_BYTES
from jaxoff.runtime.walk import HEAD_PIECE

_SMALL_BUFFERS = 1.1  # all that is not counted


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

    @classmethod
    def of(
        cls,
        machine: Machine,
        params: Params,
        rows: int,
        length: int,
        stages: Sequence[Stage] | None = None,
    ) -> "Footprint":
        leaves = checked_leaves(params)
        return cls(
            params.architecture, leaves, rows, length, machine.compute, machine.parallel, stages
        )

    def forward(self, samples: int, stores: int) -> Needs:
        """A walk that carries `samples` in so many stores, and ends at the head."""
        block = self._operands + self._forward_activations(self.length)
        head = self._head(self._tokens(self.length))
        return self._needs(max(block, head), activations=stores * samples * self._flow)

    def logits(self) -> Needs:
        architecture = self.architecture
        outputs = (
            architecture.vocab_size if architecture.head.predicts_tokens else architecture.width
        )
        whole = 2 * self._tokens(self.length) * outputs * FLOAT  # in pieces, and then joined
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
        head = self._head(tokens)
        if whole_logits:
            head += 3 * logits
        elif not tables_only:
            head += min(2 * logits, KEPT_LOGITS_BYTES)

        gradients = sum(self._kernel_sizes) * FLOAT
        if adapter_rank:
            gradients = 2 * adapter_rank * sum(map(sum, self._kernel_shapes)) * FLOAT
        block = self._operands + self._backward_activations
        if not tables_only:
            block += 2 * gradients  # a batch's, and their sum
        pieces = 1
        if self.architecture.chain.experts:
            # Such a block is walked in pieces, and the inputs to each are kept.
            pieces = max(len(blueprint.sublayers) for blueprint in self._blueprints)
        stored = samples * self._flow
        needs = self._needs(max(block, head), (self._stage_depth * pieces + 4) * stored)

        if needs.experts is not None:
            working = self._expert_size * FLOAT  # an expert's dense values
            if not adapter_rank:
                gradients += needs.experts.count * working
                working *= 3  # with a batch's gradients, and their sum
            fixed = 4 * self._whole_expert * FLOAT
            needs = self._with_experts(needs, working, fixed, stored=self._stage_depth * stored)
        return replace(needs, overlapping=needs.overlapping + self._other_blocks * gradients)

    def tuning(self, samples: int, per_step: int) -> Needs:
        """E2E-QP on so many samples, with the reference's final flows for all of them."""
        needs = self.backward(per_step)
        scales = sum(leaf.scales.size for leaf in self.leaves.values() if is_quantized(leaf))
        state = 4 * scales * FLOAT  # the scales, the best ones so far, and Adam's two moments
        activations = needs.activations + 2 * samples * self._flow
        return replace(
            needs, activations=activations, host=3 * state, disk=2 * state, repeated=True
        )

    def generation(self, prompt_length: int) -> Needs:
        """`length` counts the prompt and the new tokens."""
        blocks = [
            stage for stage in self.architecture.chain.token_stages if stage.blueprint.is_block
        ]
        cache = self.architecture.sizes.cache_bytes(self.length, self.compute.cache_dtype.itemsize)
        cache = cache * blocks[0].blueprint.attentions * self._tokens(self.length) // self.length
        block = self._operands + self._forward_activations(prompt_length) + 2 * cache
        head = self._head(self.rows) + 4 * self.rows * self.architecture.vocab_size * FLOAT
        caches = 2 * min(len(blocks), self._stage_depth) * cache
        needs = self._needs(max(block, head), activations=caches)
        if self.parallel.devices == 1:
            # The compiled loop looks tokens up itself.
            needs = replace(needs, overlapping=needs.overlapping + self._token_tables)
        return replace(needs, repeated=True)

    @property
    def unpacked_bytes(self) -> int:
        """The dense copies of the matrices that a step of decoding would otherwise unpack."""
        architecture = self.architecture
        matrices = {name: self.leaves[name] for name in map(kernel_of, architecture.chain.layers)}
        head = self.leaves[architecture.head.name]
        matrices[architecture.head.name] = (
            head.T if is_quantized(head) and architecture.head.tied else head
        )
        weights = 0
        for name, leaf in matrices.items():
            if gains_by_unpacking(leaf, self.rows, self.compute):
                ways = math.prod(map(self._ways, architecture.chain.axes[name]))
                weights += math.prod(architecture.chain.shapes[name]) // ways
        return weights * self.compute.dtype.itemsize

    def quantization(self, grids: Mapping[str, Grid], method: Method, samples: int) -> Needs:
        """The walk that fits the blocks."""
        architecture = self.architecture
        packed = {
            layer: abstract_qarray(architecture.chain.shapes[kernel_of(layer)], grid).nbytes
            for layer, grid in grids.items()
            if layer in architecture.chain.layers
        }
        names = [name for stage in self._blocks for name in _own_leaves(stage)]
        source = sum(bytes_of(self.leaves[name]) for name in names)
        replaced = sum(bytes_of(self.leaves[kernel_of(layer)]) for layer in packed)
        result = source - replaced + sum(packed.values())
        packed_block = result * max(self._block_bytes) // source
        entry = result // len(self._blocks)

        held_out = min(max(round(method.validation * samples), 1), samples)
        training = samples - held_out
        tokens = math.ceil(training / self.rows) * self.rows * self.length
        block = block_needs(method, self._block_sizes(packed_block, tokens))
        working = block.preparing
        if samples:
            working = max(working, packed_block + self.forward(0, 0).working)  # to score it
        inner = self._tokens(self.length) * block.token_bytes // self.rows
        activations = training * (block.flows * self._flow + inner) + 4 * held_out * self._flow
        needs = replace(
            self._needs(working, activations),
            fitting=int(_SMALL_BUFFERS * block.fitting),
            pinned=block.host,
            host=3 * entry + (result if result <= SMALL_RESULT else 0),
            disk=result,
            last_entry=entry,
            traffic=len(self._blocks) * samples * (block.moves * self._flow + 2 * inner),
        )
        spec = architecture.chain.experts
        if spec is None:
            return needs
        routed = routed_needs(method, spec, architecture.width, self.compute, tokens)
        return self._with_routed(needs, routed, 0 if method.only_rounds else training, held_out)

    def _with_routed(
        self, needs: Needs, routed: RoutedNeeds, training: int, held_out: int
    ) -> Needs:
        """`needs` are those of fitting one sublayer of each block, on so many samples."""
        blocks = sum(bool(stage.stacks) for stage in self._blocks)
        sublayers = sum(bool(each.layers) for each in self._largest_block.sublayers)
        # The held-out samples also pass the plainly rounded block.
        samples = training + 2 * held_out
        needs = replace(
            needs,
            activations=max(needs.activations, routed.flows * samples * self._flow),
            traffic=sublayers * needs.traffic + blocks * routed.moves * samples * self._flow,
        )
        # A bank that is replayed is there packed too, and one in FP8 or the like is decoded whole.
        kernel = self.leaves[kernel_of(next(iter(self.architecture.chain.expert_layers)))]
        return self._with_experts(
            needs,
            working=self._expert_size * (1 + 2 * is_published(kernel)),
            fixed=routed.fitting,
            rows=samples * self.length * routed.row_bytes,
            row_traffic=blocks * samples * self.length * routed.row_traffic,
        )

    def _block_sizes(self, packed: int, tokens: int) -> BlockSizes:
        sublayers = self._largest_block.sublayers
        return BlockSizes(
            kernels=self._kernel_sizes,
            widest=max(map(_widest_moments, self._blueprints)),
            sums=sums_sizes(self._largest_block, tokens),
            problems=max(len(posed.layers) for each in sublayers for posed in each.problems),
            # A block with routed experts is fitted a sublayer at a time.
            sublayers=1 if self.architecture.chain.experts else len(sublayers),
            tensor_shards=self.parallel.tensor,
            compute=self.compute,
            packed=packed,
            forward=self._forward_activations(self.length),
            backward=self._backward_activations,
        )

    def _with_experts(self, needs: Needs, working: int, fixed: int, **others: int) -> Needs:
        assert needs.experts is not None
        working = int(_SMALL_BUFFERS * working)
        fixed = needs.experts.fixed + int(_SMALL_BUFFERS * fixed)
        experts = replace(needs.experts, working=working, fixed=fixed, **others)
        return replace(needs, experts=experts)

    def _needs(self, working: int, activations: int = 0) -> Needs:
        head = self._share(self.architecture.head.name)
        piece = head * min(HEAD_PIECE, self.architecture.vocab_size) // self.architecture.vocab_size
        held = Counter[int]()  # by the rank in a pipeline
        if self.parallel.devices > 1:
            held[0] += self._token_tables
        held[self.parallel.pipeline - 1] += head
        for stage, size in zip(self._blocks, self._block_bytes, strict=True):
            held[self._ranks[stage.name]] += size + self._stack_bytes(stage)
        needs = Needs(
            parallel=self.parallel,
            working=int(_SMALL_BUFFERS * working),
            block=max(*self._block_bytes, piece),
            blocks=len(self._blocks),
            weights=max(held.values()),
            activations=activations,
            overlapping=self._other_blocks * self.rows * self._flow,
        )
        if (spec := self.architecture.chain.experts) is None:
            return needs
        # One expert is copied out of its stack and unpacked, and the flow is held a few times over.
        fixed = 2 * self._whole_expert * FLOAT + 4 * self.rows * self._flow * self.parallel.data
        weights = max(map(self._stack_bytes, self._blocks)) // spec.count
        return replace(
            needs, experts=ExpertNeeds(spec.count, weights, fixed=int(_SMALL_BUFFERS * fixed))
        )

    def _stack_bytes(self, stage: Stage) -> int:
        sizes = (len(names) * bytes_of(self.leaves[names[0]]) for names in stage.stacks.values())
        return sum(sizes) // self._expert_shards

    @property
    def _expert_shards(self) -> int:
        spec = self.architecture.chain.experts
        return 1 if spec is None else self._ways(Axis("experts", spec.count))

    @property
    def _whole_expert(self) -> int:
        """The number of one routed expert's weights."""
        spec = self.architecture.chain.experts
        return 0 if spec is None else 3 * self.architecture.width * spec.mlp_width

    @property
    def _expert_size(self) -> int:
        """One device's share of an expert's weights, on average over a bank."""
        return self._whole_expert // self._expert_shards

    @property
    def _token_tables(self) -> int:
        stages = self.architecture.chain.stages
        names = {stage.sources[stage.token_table] for stage in stages if stage.token_table}
        return sum(map(self._share, names))

    def _share(self, name: str) -> int:
        """One device's bytes of a leaf."""
        ways = math.prod(map(self._ways, self.architecture.chain.axes[name]))
        return bytes_of(self.leaves[name]) // ways

    def _ways(self, axis: Axis | None) -> int:
        return shard_count(axis, {"tensor": self.parallel.tensor})

    def _tokens(self, queries: int) -> int:
        """One device's tokens of a batch, whose rows have so many."""
        data = self.parallel.data
        return self.rows * queries // (1 if self.rows % data and queries % data else data)

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return pipeline_ranks(self.architecture.chain, self.parallel.pipeline)

    @property
    def _stage_depth(self) -> int:
        return max(Counter(self._ranks[stage.name] for stage in self._blocks).values())

    @property
    def _other_blocks(self) -> int:
        """The blocks of a pipeline stage, beside the one in work."""
        return self._stage_depth - 1 if self.parallel.pipeline > 1 else 0

    @cached_property
    def _block_bytes(self) -> list[int]:
        return [sum(map(self._share, stage.own.values())) for stage in self._blocks]

    @cached_property
    def _blocks(self) -> list[Stage]:
        stages = self.stages or self.architecture.chain.stages
        return [stage for stage in stages if stage.blueprint.is_block]

    @cached_property
    def _largest_block(self) -> Blueprint:
        """By the weights of its layers, among which routed experts do not count."""
        return max(
            self._blueprints,
            key=lambda each: sum(math.prod(each.shapes[kernel_of(name)]) for name in each.layers),
        )

    @cached_property
    def _blueprints(self) -> list[Blueprint]:
        return list(dict.fromkeys(stage.blueprint for stage in self._blocks))

    @property
    def _kernel_shapes(self) -> list[tuple[int, ...]]:
        """Those of the largest block, on one device."""
        block = self._largest_block
        shapes = []
        for name in map(kernel_of, block.layers):
            axes = zip(block.shapes[name], block.axes[name], strict=True)
            shapes.append(tuple(length // self._ways(axis) for length, axis in axes))
        return shapes

    @property
    def _kernel_sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self._kernel_shapes]

    @property
    def _operands(self) -> int:
        return sum(self._kernel_sizes) * self.compute.dtype.itemsize

    @property
    def _flow(self) -> int:
        """The bytes of one sample between two stages."""
        architecture = self.architecture
        channels = architecture.width + architecture.sizes.extra_flow_width + 2
        if architecture.chain.prompt_stages:
            channels += architecture.width  # a decoder's flow holds the encoder's output too
        return self._tokens(self.length) * channels * FLOAT // self.rows

    def _scores(self, queries: int) -> int:
        """Attention's scores for one chunk of the queries.

        cuDNN holds none, but any batch may be padded so that it does not apply.
        """
        heads = self.architecture.sizes.heads
        own_heads = heads // self._ways(Axis("heads", heads))
        chunk = min(queries, chunk_length(self.rows * heads * self.length))
        return self._tokens(chunk) * own_heads * self.length * FLOAT

    def _forward_activations(self, queries: int) -> int:
        widest = max(max(shape) for shape in self._kernel_shapes)
        per_channel = self._tokens(queries) * FLOAT
        stream = 4 * per_channel * self.architecture.width
        return stream + 2 * max(self._scores(queries), per_channel * widest)

    @property
    def _backward_activations(self) -> int:
        per_token = sum(map(sum, self._kernel_shapes)) * FLOAT
        scores = (self._largest_block.attentions + 2) * self._scores(self.length)
        return self._tokens(self.length) * per_token + scores

    def _head(self, tokens: int) -> int:
        """A piece of the matrix, and of the logits of a model and its reference."""
        piece = min(HEAD_PIECE, self.architecture.vocab_size)
        piece //= self._ways(Axis("vocabulary", piece))
        return piece * (self.architecture.width * self.compute.dtype.itemsize + 3 * tokens * FLOAT)


def _own_leaves(stage: Stage) -> list[str]:
    return [*stage.own.values(), *(name for names in stage.stacks.values() for name in names)]


def _widest_moments(blueprint: Blueprint) -> int:
    """The most inputs of a layer, or outputs where those are probed."""
    probed = (name for sublayer in blueprint.sublayers for name in sublayer.probed)
    shapes = blueprint.shapes
    return max(
        *(shapes[kernel_of(name)][0] for name in blueprint.layers),
        *(shapes[kernel_of(name)][1] for name in probed),
    )
