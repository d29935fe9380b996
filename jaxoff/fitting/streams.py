"""The two streams of activations that pass each block, and the loss between them."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from jaxoff.core.compute import Compute
from jaxoff.core.config import Loss
from jaxoff.fitting.loss import ErrorSums, Sensitivity, error_sums
from jaxoff.models.names import Leaves
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.moves import fetch_whole
from jaxoff.runtime.store import Store, fold
from jaxoff.runtime.walk import Visit, run_stage, unpack_kernels


@dataclass
class Streams:
    """The same samples through the full-precision model and the quantized one, up to one stage."""

    reference: Store
    quantized: Store

    def pass_stage(self, visit: Visit, packed: Leaves) -> None:
        """Move on by one stage, whose quantized weights are `packed`."""
        self.reference = advance(visit.blueprint, visit.weights, self.reference)
        self.quantized = advance(visit.blueprint, packed, self.quantized)


def advance(blueprint: Blueprint, weights: Leaves, flows: Store) -> Store:
    """The stage's outputs. Its kernels are unpacked once for all the batches."""
    if not len(flows):
        return flows
    return flows.map(partial(run_stage, blueprint, unpack_kernels(blueprint, weights)))


def mean_loss(
    kind: Loss, compute: Compute, sensitivity: Sensitivity, outputs: Store, targets: Store
) -> float:
    add = partial(_add_error_sums, kind, compute, sensitivity)
    sums = fetch_whole(fold(add, None, outputs, targets))
    return float(sums.error / sums.tokens)


@partial(jax.jit, static_argnums=(0, 1))
def _add_error_sums(
    kind: Loss,
    compute: Compute,
    sensitivity: Sensitivity,
    so_far: ErrorSums | None,
    output: Flow,
    target: Flow,
) -> ErrorSums:
    sums = error_sums(output, target, kind, sensitivity, compute)
    if so_far is None:
        return sums
    return jax.tree.map(jnp.add, so_far, sums)
