"""A user's stages, run on shapes alone: their mistakes, a name for their code, and their needs."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxoff.core.errors import JaxoffError
from jaxoff.core.parallel import Parallel
from jaxoff.core.sizes import bytes_of
from jaxoff.fitting.problems.stage_sensitivity import (
    MOST_CHANNELS,
    STORED_STREAMS,
    is_differentiable,
)
from jaxoff.fitting.problems.traced import solvable_groups
from jaxoff.models.custom.opaque import as_tokens
from jaxoff.models.names import Leaves, flatten
from jaxoff.models.params import Params
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Stage
from jaxoff.runtime.budget import Needs
from jaxoff.runtime.walk import run_stage


@dataclass(frozen=True)
class TracedStage:
    stage: Stage
    weights: Leaves
    inputs: Flow
    traced: jax.stages.Traced

    @property
    def token_shape(self) -> tuple[int, ...]:
        """The batch, tokens and width of a fitted stage's output."""
        return jax.eval_shape(as_tokens, self.traced.out_info)["hidden"].shape

    def is_differentiable(self) -> bool:
        return is_differentiable(self.stage.blueprint, self.weights, self.inputs)

    def solved_kernels(self) -> list[str]:
        groups = solvable_groups(self.stage.blueprint, self.weights, self.inputs)
        return [name for group in groups for name in group.kernels]


def trace_stages(source: Params, flow: Flow) -> Iterator[TracedStage]:
    leaves = flatten(source)
    for stage in source.chain.stages:
        weights = stage.weights(leaves)
        try:
            traced = run_stage.trace(stage.blueprint, weights, flow)
        except Exception as error:  # it is the user's code
            inputs = jax.tree.map(lambda leaf: leaf.shape, flow["value"])
            raise JaxoffError(
                f"The stage {stage.name!r} failed on inputs of shape {inputs}: {error}"
            ) from error
        _check_output(stage.name, traced.out_info, stage.blueprint.is_block)
        yield TracedStage(stage, weights, flow, traced)
        flow = traced.out_info


def code_digest(stages: list[TracedStage]) -> str:
    """Changed code is another job."""
    code = "".join(each.traced.lower().as_text() for each in stages)
    return hashlib.sha256(code.encode()).hexdigest()


def needs_of(stages: list[TracedStage], batches: int, parallel: Parallel, solves: bool) -> Needs:
    flow = max(sum(map(bytes_of, jax.tree.leaves(each.traced.out_info))) for each in stages)
    weights = [4 * sum(leaf.size for leaf in each.weights.values()) for each in stages]
    kernels = [each.weights[name].shape for each in stages for name in each.stage.blueprint.kernels]
    widest = max((size for shape in kernels for size in shape if size <= MOST_CHANNELS), default=0)
    # This is rough. Training has the weights five times, for the latents, their gradients and
    # moments. The solve has them twice, beside the annealing of one layer and the square matrices
    # of its inputs and outputs.
    working = 5 * max(weights)
    if solves:
        solving = 2 * max(weights) + 4 * (10 * max(map(math.prod, kernels)) + 4 * widest**2)
        working = max(working, solving)
    return Needs(
        parallel=parallel,
        working=working + 32 * flow,
        block=max(weights),
        blocks=len(weights),
        weights=sum(weights),
        activations=STORED_STREAMS * flow * batches // parallel.data,
        disk=sum(weights) // 3,
    )


def _check_output(stage: str, flow: Flow, is_fitted: bool) -> None:
    value = flow["value"]
    first = value[0] if isinstance(value, tuple) and value else value
    batched = hasattr(first, "dtype") and first.shape[:1] == flow["mask"].shape
    if is_fitted and not (batched and jnp.issubdtype(first.dtype, jnp.floating)):
        raise JaxoffError(
            f"The stage {stage!r} returns {value}; expected a float array with the batch's "
            "leading axis, or a tuple that starts with one."
        )
