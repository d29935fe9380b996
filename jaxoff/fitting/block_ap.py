"""Block-AP (EfficientQAT, Chen et al., 2024): train all of a block's weights through fake-quant."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import optax

from jaxoff.core.compute import Compute
from jaxoff.core.config import Loss
from jaxoff.fitting.loss import Sensitivity, error_sums
from jaxoff.fitting.method import BlockTraining
from jaxoff.models.names import Leaves
from jaxoff.models.parts.layers import Flow
from jaxoff.quant.grids.base import Grid, Groups, Latent, expand_groups
from jaxoff.quant.matmul import with_values
from jaxoff.quant.qarray import pack_latent
from jaxoff.quant.rounding import round_to_dtype

FINAL_RATE = 1 / 20  # of the peak, at the end of the cosine

# What Adam moves, by its rate and then by the weight's name. A user's own optimizer sees this tree:
# {"weight": {"kernels", "vectors"}, "quant": {"scales", "zeros"}}.
Variables = dict[str, dict[str, Leaves]]
State = tuple[Variables, optax.OptState]


@dataclass(frozen=True)
class Recipe:
    """All that is static about a block's training.

    Blocks with equal recipes share one compiled step.
    """

    grids: tuple[tuple[str, Grid], ...]
    vectors: tuple[str, ...]  # the norms and biases
    training: BlockTraining
    loss: Loss
    batches: int
    compute: Compute

    def optimizer(self) -> optax.GradientTransformation:
        if self.training.optimizer is not None:
            return self.training.optimizer

        def adam(peak: float) -> optax.GradientTransformation:
            steps = self.training.epochs * self.batches
            schedule = optax.cosine_decay_schedule(peak, steps, FINAL_RATE)
            # At 8 bits a gradient per grid step is near 1e-11, which the usual epsilon would drown.
            return optax.adam(schedule, eps=1e-8 if self.training.raw_units else 1e-16)

        adams = {"weight": adam(self.training.weight_lr), "quant": adam(self.training.quant_lr)}
        return optax.partition(adams, {"weight": "weight", "quant": "quant"})


def anchors_of(weights: Leaves, start: Mapping[str, Latent]) -> Leaves:
    """What stays fixed: the weights that are not quantized, and each kernel's first groups."""
    return weights | {name: latent.groups._replace(zero=None) for name, latent in start.items()}


def first_state(recipe: Recipe, anchors: Leaves, start: Mapping[str, Latent]) -> State:
    vectors = {name: anchors[name].astype(jnp.float32) for name in recipe.vectors}
    kernels = {name: start[name].steps for name in start}
    scales = {name: start[name].groups.scale for name in start}
    if recipe.training.raw_units:
        kernels = {
            name: steps * expand_groups(scales[name], len(steps)) for name, steps in kernels.items()
        }
    else:
        vectors, scales = jax.tree.map(jnp.zeros_like, (vectors, scales))
        kernels = {name: kernels[name] / grid.spacing for name, grid in recipe.grids}
    zeros = {name: start[name].groups.zero for name in start}
    variables: Variables = {
        "weight": {"kernels": kernels, "vectors": vectors},
        "quant": {"scales": scales, "zeros": zeros},
    }
    return variables, recipe.optimizer().init(variables)


def step(
    recipe: Recipe,
    anchors: Leaves,
    state: State,
    forward: Callable[[Leaves], Flow],
    target: Flow,
    sensitivity: Sensitivity,
) -> State:
    """`forward` gives the block's output on one batch, for any weights."""

    def loss(variables: Variables) -> jax.Array:
        output = forward(weights_at(recipe, anchors, variables))
        sums = error_sums(output, target, recipe.loss, sensitivity, recipe.compute)
        return sums.error / sums.tokens

    return update(recipe, state, jax.grad(loss)(state[0]))


def weights_at(recipe: Recipe, anchors: Leaves, variables: Variables) -> Leaves:
    latents, vectors = _decode(recipe, anchors, variables)
    kernels = {
        name: with_values(grid, grid.fake_quant(latents[name])) for name, grid in recipe.grids
    }
    return anchors | vectors | kernels


def update(recipe: Recipe, state: State, gradients: Variables) -> State:
    variables, moments = state
    updates, moments = recipe.optimizer().update(gradients, moments, variables)
    return optax.apply_updates(variables, updates), moments


@partial(jax.jit, static_argnums=0)
def pack_block(recipe: Recipe, anchors: Leaves, variables: Variables) -> Leaves:
    latents, vectors = _decode(recipe, anchors, variables)
    kernels = {name: pack_latent(latents[name], grid) for name, grid in recipe.grids}
    vectors = {name: vector.astype(anchors[name].dtype) for name, vector in vectors.items()}
    return anchors | kernels | vectors


def _decode(
    recipe: Recipe, anchors: Leaves, variables: Variables
) -> tuple[dict[str, Latent], Leaves]:
    """The layers and vectors that `variables` stand for, at the precision that is stored."""
    weight = variables["weight"]
    quant = variables["quant"]
    latents = {}
    for name, grid in recipe.grids:
        kernel = weight["kernels"][name]
        scale = quant["scales"][name]
        zero = quant["zeros"][name]
        first = anchors[name]
        if recipe.training.raw_units:
            steps = kernel / expand_groups(grid.round_scale(scale, first.shared), len(kernel))
        else:
            steps = kernel * grid.spacing
            scale = first.scale * jnp.exp(scale * grid.fineness)
        latents[name] = Latent(steps, Groups(scale, zero, first.shared))
    vectors = {}
    for name, vector in weight["vectors"].items():
        if not recipe.training.raw_units:
            size = jnp.abs(anchors[name].astype(jnp.float32))
            unit = min(grid.fineness for _, grid in recipe.grids) * (size + size.mean() + 1e-3) / 2
            vector = anchors[name] + vector * unit
        vectors[name] = round_to_dtype(vector, anchors[name].dtype)
    return latents, vectors
