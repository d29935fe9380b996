"""Pipeline stages: which run of the chain each holds, and keeping several micro-batches under way.

There is no scheduler. JAX dispatches without waiting, and each device works through its own queue.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.parallel import Parallel
from jaxoff.models.chain import StageChain
from jaxoff.parallel.submesh import Submesh, submeshes_of

Item = TypeVar("Item")


def pipeline_ranks(chain: StageChain, count: int) -> dict[str, int]:
    """By stage name: contiguous runs whose greatest cost, in multiplications a token, is least."""
    stages = chain.stages
    blocks = chain.blocks
    if count == 1:
        return {stage.name: 0 for stage in stages}
    if count > len(blocks):
        raise JaxoffError(
            f"pipeline is {count}, and the model has only {len(blocks)} blocks. Use data or tensor."
        )
    costs = [
        sum(map(math.prod, stage.blueprint.shapes.values())) * stage.blueprint.is_block
        for stage in stages
    ]
    costs[-1] += math.prod(chain.shapes[chain.tables[-1]])
    total = [0, *accumulate(costs)]
    # By where they end: the runs so far, as their costs from the greatest down, and their starts.
    best: dict[int, tuple[list[int], list[int]]] = {0: ([], [])}
    for _ in range(count):
        ends = (end for end in range(1, len(total)) if total[end] > total[min(best)])
        best = {
            end: min(
                (sorted([*runs, total[end] - total[start]], reverse=True), [*starts, start])
                for start, (runs, starts) in best.items()
                if total[start] < total[end]
            )
            for end in ends
        }
    starts = best[len(stages)][1]
    return {
        stage.name: sum(start <= index for start in starts) - 1
        for index, stage in enumerate(stages)
    }


def submeshes_by_stage(chain: StageChain, parallel: Parallel) -> dict[str, Submesh]:
    submeshes = submeshes_of(parallel)
    return {
        name: submeshes[rank] for name, rank in pipeline_ranks(chain, parallel.pipeline).items()
    }


def micro_batches(batch: Mapping[str, Any], parallel: Parallel) -> list[dict[str, Any]]:
    """Equal runs of rows, up to four a stage, so that the stages idle for little of the time."""
    rows = len(next(iter(batch.values())))
    most = min(4 * parallel.pipeline, max(rows // parallel.data, 1)) if parallel.pipeline > 1 else 1
    count = max(count for count in range(1, most + 1) if rows % count == 0)
    splits = zip(*(np.split(column, count) for column in batch.values()), strict=True)
    return [dict(zip(batch, parts, strict=True)) for parts in splits]


def dispatch_ahead(results: Iterable[Item], count: int) -> Iterator[Item]:
    """Dispatch `count` results before the first is handed on to code that waits for it."""
    pending: deque[Item] = deque()
    for result in results:
        pending.append(result)
        if len(pending) >= count:
            yield pending.popleft()
    while pending:
        yield pending.popleft()
