"""The disk that the sizes of a ladder take for what they share."""

from collections.abc import Sequence

from jaxoff.data.samples import Workload
from jaxoff.fitting.problems.one_stream import sums_sizes
from jaxoff.models.architecture import Architecture
from jaxoff.planning.block_needs import FLOAT


def shared_bytes(architecture: Architecture, workload: Workload, results: Sequence[int]) -> int:
    """`results` are the bytes of the blocks of each size that is solved on one stream.

    At worst no two of them have a kernel in common.
    """
    if not results:
        return 0
    tokens = workload.count * workload.length
    sums = sum(sum(sums_sizes(stage.blueprint, tokens)) for stage in architecture.chain.blocks)
    return FLOAT * sums + sum(results)
