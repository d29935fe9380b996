"""Which directions of each layer's output matter to the model's, by autograd.

Random signs are pulled back from the output, so that the Gram matrix of a layer's gradients is its
Gauss-Newton matrix G: for logits that of the KL, and else that of the squared error.

A model that makes one prediction for a whole sample gives too few of them for G. But some of its
positions matter far more than others, as a class token does, and the gradients' sizes tell which.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from jaxoff.core.compute import Compute
from jaxoff.core.events import Listener, Progress, Task
from jaxoff.fitting.problems.moments import add_gram
from jaxoff.fitting.problems.probes import capped
from jaxoff.quant.solver import OUTPUT_DAMPING
from jaxoff.runtime.tiers import to_device
from jaxoff_torch.engine.arrays import to_jax, usual_count
from jaxoff_torch.engine.batches import Batch, run, running
from jaxoff_torch.engine.layers import Layer
from jaxoff_torch.engine.model import TorchModel
from jaxoff_torch.engine.products import Product
from jaxoff_torch.engine.weights import Supply

_LEAST_GAIN = 0.04  # for which G is worth the longer annealing
_MOST_WEIGHT = 32  # of a position, since its few tokens are easy to overfit


def block_size(layer: Layer, most: int) -> int:
    """Only the blocks on G's diagonal are kept. Routed experts have too few tokens for any."""
    if layer.expert is not None:
        return 0
    return next(size for size in range(most, 0, -1) if layer.outputs % size == 0)


def positions_key(layer: Layer, length: int) -> str:
    """Of the weight of each position, in samples that give the layer so many."""
    return f"{layer.name}:{length}"


def weigh(
    model: TorchModel,
    layers: Sequence[Layer],
    batches: Sequence[Batch],
    most_channels: int,
    supply: Supply,
    seed: int,
    notify: Listener,
) -> dict[str, np.ndarray]:
    """By layer, G as [blocks, size, size] where it is of use. Or by `positions_key`, weights."""
    by_matrix = {layer.matrix: layer for layer in layers if block_size(layer, most_channels)}
    sums: dict[str, jax.Array] = {}
    energies: dict[str, list[np.ndarray]] = defaultdict(list)
    samples = 1  # of the batch in work
    is_pooled = False

    def watch(product: Product) -> None:
        layer = by_matrix.get(product.matrices[0])
        if layer is None or product.sums_last_axis == layer.inputs_last:
            return
        rows = product.rows(layer.matrix)
        if is_pooled and len(rows) % samples == 0:
            own = rows.square().sum(dim=1).reshape(samples, -1).cpu().numpy()
            shares = own / (own.mean(axis=1, keepdims=True) + 1e-30)
            energies[positions_key(layer, own.shape[1])].extend(shares)
        if is_pooled:
            return
        size = block_size(layer, most_channels)
        if layer.name not in sums:
            zeros = np.zeros((1, layer.outputs // size, size, size), np.float32)
            sums[layer.name] = to_device(zeros)
        gradients = to_jax(rows, usual_count(len(rows)))
        added = _add_gradients(sums[layer.name], gradients, supply.compute)
        sums[layer.name] = added.block_until_ready()

    supply.watch = watch
    generator = torch.Generator().manual_seed(seed)
    anchor = torch.zeros((), device=model.weights.device, requires_grad=True)
    with (
        model.weights.supplied(supply),
        _run_again_going_back(model, {layer.block for layer in layers}, anchor),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        for done, batch in enumerate(batches):
            notify(Progress(Task.WEIGHING, done, len(batches)))
            with running(model):
                output = run(model, batch)
                samples = len(output)
                is_pooled = output.ndim < 3 and samples == len(batch.tensors[0])
                torch.autograd.grad(output, anchor, _signs(output.detach(), model, generator))
            del output
    notify(Progress(Task.WEIGHING, len(batches), len(batches)))
    directions = {
        key: np.minimum((1 + np.mean(shares, axis=0)) / 2, _MOST_WEIGHT)
        for key, shares in energies.items()
        if np.isfinite(shares).all()
    }
    for name in list(sums):
        blocks = np.asarray(sums.pop(name))[0]
        mean = np.diagonal(blocks, axis1=1, axis2=2).mean()
        if mean > 0 and np.isfinite(blocks).all() and _gain_of(blocks / mean) > _LEAST_GAIN:
            directions[name] = blocks / mean
    return directions


def _gain_of(blocks: np.ndarray) -> float:
    """The share of the error that one output can take off by making up for others, at best."""
    roots = np.sqrt((1 + OUTPUT_DAMPING) * np.diagonal(blocks, axis1=1, axis2=2) + 1e-4)
    correlations = blocks / roots[:, None] / roots[..., None]
    diagonal = np.arange(blocks.shape[1])
    correlations[:, diagonal, diagonal] = 1
    return float(1 - np.exp(np.linalg.slogdet(correlations).logabsdet.mean() / len(diagonal)))


def _signs(output: torch.Tensor, model: TorchModel, generator: torch.Generator) -> torch.Tensor:
    signs = torch.randint(2, output.shape, generator=generator, dtype=torch.int8)
    signs = (2 * signs.to(output.device) - 1).float()
    if not model.gives_logits or output.shape[-1] == 1:
        return signs
    # The covariance of this is diag(p) - p p^T, the KL's Hessian in the logits.
    probabilities = output.softmax(-1)
    signs *= probabilities.sqrt()
    return signs.addcmul_(probabilities, signs.sum(-1, keepdim=True), value=-1)


@contextmanager
def _run_again_going_back(
    model: TorchModel, blocks: set[str], anchor: torch.Tensor
) -> Iterator[None]:
    """Only each block's inputs are kept. Adding `anchor` to them gives them a gradient."""

    def kept_forward(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args and torch.is_tensor(args[0]) and args[0].is_floating_point():
            args = args[0] + anchor, *args[1:]
        elif "hidden_states" in kwargs:
            kwargs["hidden_states"] = kwargs["hidden_states"] + anchor
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)

    modules = set(map(model.module.get_submodule, blocks))
    own = {module: vars(module).get("forward") for module in modules}
    try:
        for module in modules:
            module.forward = partial(kept_forward, module.forward)
        yield
    finally:
        for module, forward in own.items():
            del module.forward
            if forward is not None:
                module.forward = forward


@partial(jax.jit, static_argnums=2, donate_argnums=0)
def _add_gradients(total: jax.Array, gradients: jax.Array, compute: Compute) -> jax.Array:
    rows = capped(gradients[None])
    if total.shape[1] == 1:
        return add_gram(total[:, 0], rows, compute)[:, None]
    return add_gram(total, rows, compute)
