"""The sizes from which each algorithm states its needs."""

from typing import NamedTuple

from jaxoff.core.compute import Compute

FLOAT = 4


class BlockSizes(NamedTuple):
    """Of the largest block, on one device."""

    kernels: list[int]  # the weights of each
    widest: int  # the most inputs that a layer has
    problems: int  # the most that are posed together
    sublayers: int
    tensor_shards: int
    compute: Compute
    packed: int  # bytes of the quantized block
    forward: int  # bytes of a batch's activations in a forward pass
    backward: int  # and in a backward pass

    @property
    def operand_bytes(self) -> int:
        """Of one number in a matmul."""
        return self.compute.dtype.itemsize
