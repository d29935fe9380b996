"""The memory that it takes to walk a user's own models forward, and to compare their outputs."""

from collections.abc import Sequence

import jax

from jaxoff.core.parallel import Parallel
from jaxoff.core.sizes import bytes_of
from jaxoff.planning.stage_tracing import TracedStage
from jaxoff.runtime.budget import Needs

# Two outputs of a batch are compared in float64, with their log-probabilities and differences.
_BYTES_PER_OUTPUT = 80


def forward_needs(
    models: Sequence[Sequence[TracedStage]], batches: int, parallel: Parallel
) -> Needs:
    """Each model is its stages, traced on one of so many batches."""
    stages = [each for model in models for each in model]
    flows = [_bytes_in(flow) for each in stages for flow in (each.inputs, each.traced.out_info)]
    outputs = jax.tree.leaves(models[0][-1].traced.out_info)
    # A stage may be a whole model, so only the compiler knows what it holds inside.
    distinct = {(each.stage.blueprint, _bytes_in(each.inputs)): each for each in stages}
    inside = max(map(_scratch_bytes, distinct.values()))
    # A stage reads one store and writes another, while the first model's outputs wait.
    stored = 2 * max(flows) + _bytes_in(outputs)
    return Needs(
        parallel=parallel,
        working=inside + 3 * max(flows),
        block=max(_bytes_in(each.weights) for each in stages),
        blocks=len(models[0]),
        weights=max(sum(_bytes_in(each.weights) for each in model) for model in models),
        activations=stored * batches // parallel.data,
        host=_BYTES_PER_OUTPUT * sum(each.size for each in outputs),
    )


def _scratch_bytes(stage: TracedStage) -> int:
    memory = stage.traced.lower().compile().memory_analysis()
    return 0 if memory is None else memory.temp_size_in_bytes


def _bytes_in(tree: object) -> int:
    return sum(map(bytes_of, jax.tree.leaves(tree)))
