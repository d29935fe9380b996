"""The sizes from which each algorithm states its needs."""

from typing import NamedTuple

FLOAT = 4


class BlockSizes(NamedTuple):
    """Of the largest block, on one device."""

    kernels: list[int]  # the weights of each
    widest: int  # the most inputs that a layer has
    problems: int  # the most that are posed together
    sublayers: int
    tensor_shards: int
    keeps_inner: bool  # whether the solve stores what a sublayer's last layers read
    operand_bytes: int  # of one number in a matmul
    packed: int  # bytes of the quantized block
    forward: int  # bytes of a batch's activations in a forward pass
    backward: int  # and in a backward pass
