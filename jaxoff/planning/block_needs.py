"""The memory that each method needs to fit one block, and its traffic to the stores."""

from typing import NamedTuple

from jaxoff.core.compute import Compute
from jaxoff.fitting.method import Method
from jaxoff.fitting.problems.sublayers import keeps_inner
from jaxoff.fitting.sorted_stream import tile_size
from jaxoff.models.parts.experts import ExpertsSpec

FLOAT = 4  # bytes
_ANNEALING_COPIES = 7  # of the weight, for a layer without a residual


class BlockSizes(NamedTuple):
    """The largest block, on one device."""

    kernels: list[int]  # the weights of each
    widest: int  # the most inputs that a layer has
    sums: list[int]  # the numbers that one stream's solve keeps for each input
    problems: int  # the most that are posed together
    sublayers: int
    tensor_shards: int
    compute: Compute
    packed: int  # bytes of the quantized block
    forward: int  # bytes of a batch's activations in a forward pass
    backward: int  # and in a backward pass

    @property
    def operand_bytes(self) -> int:
        """The size of one number in a matmul."""
        return self.compute.dtype.itemsize


class BlockNeeds(NamedTuple):
    preparing: int  # bytes on the device, beside the block's own weights
    fitting: int  # bytes on the device once those have left it
    host: int = 0
    flows: int = 0  # that are stored for each training sample
    token_bytes: int = 0  # that are stored beside them
    moves: int = 0  # of a sample's flow, into a store or out of one


class RoutedNeeds(NamedTuple):
    fitting: int  # bytes on the device for the expert in work, beside its bank
    flows: int  # that are stored for each training sample
    moves: int  # of a sample's flow, from the router's inputs to the experts' outputs
    row_bytes: int  # that are kept for each token, to be read by its experts
    row_traffic: int  # bytes of those, for each token


def block_needs(method: Method, sizes: BlockSizes) -> BlockNeeds:
    weights = sum(sizes.kernels)
    rounding = sizes.packed + 2 * max(sizes.kernels) * FLOAT
    if method.only_rounds:
        return BlockNeeds(rounding, 0)
    training = _training_bytes(sizes) if method.trains else 0
    training_moves = 2 * method.epochs
    if not method.solves:
        return BlockNeeds(rounding, training, flows=3, moves=4 + training_moves)
    host = weights * FLOAT  # the rescaled kernels
    if not method.has_second_stream:
        return _one_stream_needs(sizes, rounding, host)
    if method.trains:
        host *= 2  # the latents wait there too
    token_bytes = 0
    if keeps_inner(sizes.compute):
        token_bytes = sizes.problems * sizes.widest * sizes.operand_bytes // sizes.tensor_shards
    return BlockNeeds(
        preparing=max(rounding, weights * (FLOAT + sizes.operand_bytes)),
        fitting=max(_solving_bytes(sizes), training),
        host=host,
        # Full precision is stored before and after each sublayer, and the quantized stream before,
        # within and after the block.
        flows=2 * sizes.sublayers + 1,
        token_bytes=token_bytes,
        # For each sublayer, both streams are written once and read twice, and the quantized one is
        # read a third time to pass it. The other is read once more for the whole block.
        moves=7 * sizes.sublayers + 1 + training_moves,
    )


def _one_stream_needs(sizes: BlockSizes, rounding: int, host: int) -> BlockNeeds:
    """All the sums are on the device together, and each leaves once its layers are solved."""
    weights = sum(sizes.kernels)
    largest = max(sizes.kernels) * FLOAT
    all_sums = sum(sizes.sums) * FLOAT
    widest = max(sizes.sums) * FLOAT
    operands = weights * sizes.operand_bytes
    measuring = operands + 2 * sizes.forward + widest // 2
    rescaling = weights * FLOAT + 2 * largest
    probing = weights * FLOAT + operands + sizes.backward
    annealing = 2 * widest + _ANNEALING_COPIES * largest
    return BlockNeeds(
        preparing=max(rounding, all_sums + max(measuring, rescaling)),
        fitting=all_sums + sizes.packed + max(probing, annealing),
        host=host,
        flows=2,  # before the block and after it
        moves=2,
    )


def routed_needs(
    method: Method, spec: ExpertsSpec, width: int, compute: Compute, tokens: int
) -> RoutedNeeds:
    """For a block's routed experts, which so many tokens pass."""
    weights = 3 * width * spec.mlp_width
    largest = 2 * width * spec.mlp_width // len(spec.readers) * FLOAT
    widest = max(width, spec.mlp_width)
    operand = compute.dtype.itemsize
    # Its own weights, its candidates unpacked, and a few tiles on their way.
    fitting = weights * (FLOAT + 2 * operand)
    fitting += 8 * tile_size(tokens * spec.active_share) * widest * FLOAT
    working = 12 * largest
    if method.solves:
        # The layer's sums stay beside the expert's own.
        working += 2 * width**2 * FLOAT + 4 * widest * (widest + width) * FLOAT
    if method.trains:
        # Latent weights, Adam's two moments, the fake-quantized weights and their gradients.
        working = max(working, 7 * weights * FLOAT) + weights * FLOAT

    streams = 1 + method.has_second_stream
    passing = streams * (operand + FLOAT)  # the inputs and the outputs
    targets = (2 * streams - 1) * operand  # the inputs and the drift
    fitted = method.solves * (streams * operand + targets) + method.epochs * targets
    return RoutedNeeds(
        fitting=fitting + working,
        flows=streams + 1,  # one stream at a time is there twice
        # It is read to be sorted. The router, the outputs and the last step each read and write it.
        moves=streams * (1 + 3 * 2),
        row_bytes=width * (passing + (streams - 1) * operand),
        row_traffic=width * spec.routing.per_token * (passing + fitted),
    )


def _solving_bytes(sizes: BlockSizes) -> int:
    """The layers for the matmul, the packed ones, and the worst of one layer's three steps."""
    largest = max(sizes.kernels) * FLOAT
    gram = sizes.widest**2 * FLOAT
    solved = sum(sizes.kernels) * sizes.operand_bytes + sizes.packed
    measuring = 2 * gram // sizes.tensor_shards + 2 * largest + sizes.forward
    inverting = 2 * gram + 3 * largest
    copies = 11 if sizes.compute.on_cpu else 10
    annealing = gram * sizes.operand_bytes // FLOAT + copies * largest
    return solved + max(measuring, inverting, annealing) + (sizes.problems - 1) * 2 * gram


def _training_bytes(sizes: BlockSizes) -> int:
    """Latent weights and Adam's two moments, beside at first the start and then a step's needs.

    A step needs the fake-quantized weights and the activations.
    """
    weights = sum(sizes.kernels)
    step = weights * sizes.operand_bytes + sizes.backward
    if sizes.compute.on_cpu:
        step += weights * FLOAT  # only a CPU holds all the gradients at once
    return 3 * weights * FLOAT + max(weights * FLOAT, step)
