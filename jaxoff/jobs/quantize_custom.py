"""`quantize` for a pytree that is none of our families: plain rounding, or Block-AP on the stages that it names."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxoff.algorithms.method import Method
from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Note, ignore
from jaxoff.core.parallel import Parallel
from jaxoff.core.sizes import bytes_of
from jaxoff.data.arrays import ArraySamples
from jaxoff.data.samples import Workload
from jaxoff.formats.loading import QUANTIZED_ALREADY
from jaxoff.jobs.arguments import run_for
from jaxoff.jobs.layer_grids import apply_rules, resolve_group_sizes
from jaxoff.models.assets import Assets
from jaxoff.models.custom.opaque import Opaque
from jaxoff.models.custom.sequential import Sequential
from jaxoff.models.families.gpt2 import FLAX_GPT2_MARK, is_flax_gpt2
from jaxoff.models.names import Leaves, flatten, nest, refill
from jaxoff.models.params import FLOATS, Params, assemble, check_not_torch
from jaxoff.parallel.moves import fetch_whole, to_numpy
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import describe_grid, is_quantized, round_to_nearest, to_matrix
from jaxoff.runtime import folders
from jaxoff.runtime.budget import Needs
from jaxoff.runtime.fitting.chain import fit_blocks
from jaxoff.runtime.identity import model_digest
from jaxoff.runtime.tiers import read_in, to_device
from jaxoff.runtime.walk import run_stage

_KERNEL_NAMES = ("kernel", "w", "weight")  # Flax's and Haiku's are [in, out], Equinox's [out, in]
_LEAST_ROWS = 32
_HEAD_PROJECTIONS = ("query", "key", "value", "q", "k", "v", "q_proj", "k_proj", "v_proj")


def is_custom_model(params: Any, cfg: Config) -> bool:
    nameless = cfg.model is None and cfg.method == "rtn" and not isinstance(params, Params | str)
    return nameless or isinstance(cfg.model, Sequential)


def quantize_custom(tree: Any, cfg: Config) -> Any:
    check_not_torch(tree)
    leaves = flatten(tree)
    for_families = (
        "recipe",
        "kv_cache_bits",
        "average_bits",
        "max_size",
        "activation_bits",
        "embedding_bits",
        "effort",
        "e2e_epochs",
        "format",
        "seq_len",
        "column",
    )
    if given := cfg.first_given(*for_families) or "own_share" * (cfg.own_share not in ("auto", 0)):
        raise JaxoffError(f"{given} is given, and applies only to the built-in model families.")
    if isinstance(tree, nnx.Module) and cfg.method != "rtn":
        raise JaxoffError("params is an NNX module; Block-AP needs its weights. Pass nnx.state(model).")
    if cfg.method == "solve":
        raise JaxoffError('A model of your own cannot be solved: its layers are hidden. Use "block_ap" or "rtn".')
    if any(map(is_quantized, leaves.values())):
        raise JaxoffError(QUANTIZED_ALREADY)
    if len(leaves) != len(jax.tree.leaves(tree)):
        raise JaxoffError("Two leaves of the params have the same dotted name. Rename the keys that hold a dot.")
    input_axes = {name: _input_axes(name, leaves) for name, leaf in leaves.items() if _is_kernel(name, leaf)}
    if not input_axes:
        raise JaxoffError(
            'The params have no leaf to quantize: a float array of two or more axes, named "kernel", "w" or "weight".'
        )
    grids = _grids(leaves, input_axes, cfg)
    input_axes = {name: input_axes[name] for name in grids}
    if cfg.method == "rtn":
        matrices = {name: _round_kernel(name, leaves[name], input_axes[name], grid) for name, grid in grids.items()}
    else:
        matrices = _fit_stages(Opaque(cfg.model, tree, input_axes), grids, cfg)
    shaped = {
        name: replace(leaf, shape=leaves[name].shape, input_axes=input_axes[name]) if is_quantized(leaf) else leaf
        for name, leaf in matrices.items()
    }
    return refill(tree, leaves | shaped)


def _is_kernel(name: str, leaf: Any) -> bool:
    return name.rpartition(".")[2] in _KERNEL_NAMES and np.ndim(leaf) >= 2 and leaf.dtype.name in FLOATS


def _input_axes(name: str, leaves: Leaves) -> tuple[int, ...]:
    """The axes that the layer sums over. A wrong guess costs accuracy, and never changes what the weights mean."""
    (layer, dot, kind), shape = name.rpartition("."), leaves[name].shape
    bias = np.shape(leaves.get(f"{layer}{dot}bias", 0))
    fused = leaves.get(name.partition("transformer.h.")[0] + FLAX_GPT2_MARK)
    if kind == "weight" or ("transformer.h." in name and is_flax_gpt2({FLAX_GPT2_MARK: fused})):
        return tuple(range(1, len(shape)))
    if 0 < len(bias) < len(shape):
        inputs = len(shape) - len(bias)
        if shape[inputs:] == bias:
            return tuple(range(inputs))
        if shape[:1] + shape[1 + inputs :] == bias:  # layers stacked by `scan`
            return tuple(range(1, 1 + inputs))
    if len(shape) == 3 and layer.rpartition(".")[2] in _HEAD_PROJECTIONS:
        return (0,)
    # Without a bias a stack looks like a convolution. Scales of its own for each leading index harm neither.
    return (len(shape) - 2,) if shape[-2] >= _LEAST_ROWS else tuple(range(len(shape) - 1))


def _grids(leaves: Leaves, input_axes: Mapping[str, tuple[int, ...]], cfg: Config) -> dict[str, Grid]:
    """By leaf name. No runtime asks for one group size here, so "auto" suits each layer by itself."""
    names = {name.removesuffix(".kernel"): name for name in input_axes}
    grids = {}
    for layer, wish in apply_rules(list(names), cfg).items():
        leaf = leaves[names[layer]]
        rows = int(np.prod([leaf.shape[axis] for axis in input_axes[names[layer]]]))
        grids[names[layer]] = resolve_group_sizes({layer: wish}, {layer: rows}, leaf.dtype.name, cfg.positive_scales)[
            layer
        ]
    return grids


def _round_kernel(name: str, leaf: Any, input_axes: tuple[int, ...], grid: Grid) -> Any:
    matrix = read_in(to_device, to_matrix(fetch_whole(leaf), input_axes))
    if not jnp.isfinite(matrix).all():
        raise JaxoffError(f"{name} holds NaN or infinity, so the model is broken.")
    return to_numpy(round_to_nearest(matrix, grid))


def _fit_stages(architecture: Opaque, own_grids: Mapping[str, Grid], cfg: Config) -> Leaves:
    """The fitted leaves, by the user's names."""
    own_names, notify = architecture.own_names, cfg.on_event or ignore
    grids = {layer: own_grids[own_names[f"{layer}.kernel"]] for layer in architecture.layers}
    if not grids:
        raise JaxoffError("No stage has a kernel of its own, which leaves nothing to quantize.")
    if left := [name for name in own_grids if name not in own_names.values()]:
        notify(Note(f"Left dense, since they are in no stage or in several: {', '.join(left)}"))
    source = assemble(nest(architecture.leaves), architecture, Assets())
    samples = ArraySamples.from_data(cfg.data, cfg.samples, cfg.seed)
    method = Method(cfg.method, replace(cfg.training, init="rtn"))
    run = run_for(source, replace(cfg, parallel=cfg.parallel and cfg.parallel.without_pipeline()))
    program, needs = _trace_stages(source, samples, method.training.rows, run.parallel)
    recipe = [{layer: describe_grid(grid) for layer, grid in grids.items()}, asdict(method.training), cfg.seed]
    identity = [model_digest(source, own_names), program, recipe, samples.fingerprint]
    identity += ["positive scales"] * cfg.positive_scales
    workload = Workload(len(samples), 0, samples)
    with run.place(needs).open_journal(source, identity, workload, blocks=len(architecture.blocks)) as run:
        run.record_compute(is_resumed=bool(run.journal.blocks))
        run.walk(partial(fit_blocks, source=source, grids=grids, method=method, tables={}))
        finished = run.journal.finished_leaves(run.offload.host_memory is not None)
    folders.remove(run.journal.folder)  # no export will; the maps outlive their files
    return {own_names[name]: leaf for name, leaf in finished.items()}


def _trace_stages(source: Params, samples: ArraySamples, rows: int, parallel: Parallel) -> tuple[str, Needs]:
    """Run the stages on shapes alone. Returns a digest of their code, so that changed code is another job."""
    leaves, digest = flatten(source), hashlib.sha256()
    flow = next(samples.batches(rows))
    flow_bytes, stage_bytes = [], []
    for stage in source.architecture.stages:
        weights = stage.weights(leaves)
        try:
            traced = run_stage.trace(stage.blueprint, weights, flow)
        except Exception as error:  # it is the user's code
            inputs = jax.tree.map(lambda leaf: leaf.shape, flow["value"])
            raise JaxoffError(f"The stage {stage.name!r} failed on inputs of shape {inputs}: {error}") from error
        flow = traced.out_info
        _check_output(stage.name, flow, stage.blueprint.is_block)
        digest.update(traced.lower().as_text().encode())
        flow_bytes.append(sum(map(bytes_of, jax.tree.leaves(flow))))
        stage_bytes.append(4 * sum(leaf.size for leaf in weights.values()))
    # Rough: the weights five times, for the latents, their gradients and moments; and the stage's own activations.
    working, stores = 5 * max(stage_bytes) + 32 * max(flow_bytes), 3 * max(flow_bytes) * len(samples)
    activations = stores // rows // parallel.data
    needs = Needs(parallel, working, max(stage_bytes), len(stage_bytes), sum(stage_bytes), activations)
    return digest.hexdigest(), replace(needs, disk=sum(stage_bytes) // 3)


def _check_output(stage: str, flow: Mapping[str, Any], is_fitted: bool) -> None:
    value = flow["value"]
    first = value[0] if isinstance(value, tuple) and value else value
    batched = hasattr(first, "dtype") and first.shape[:1] == flow["mask"].shape
    if is_fitted and not (batched and jnp.issubdtype(first.dtype, jnp.floating)):
        raise JaxoffError(
            f"The stage {stage!r} returns {value}; expected a float array with the batch's leading axis, "
            "or a tuple that starts with one."
        )
