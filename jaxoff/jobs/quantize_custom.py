"""`quantize` for a pytree that is none of our families: plain rounding, or the fitting of the
stages that it names.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import BlockFitted, Listener, Note, ignore
from jaxoff.core.report import Report, bits_per_weight, library_versions
from jaxoff.core.sizes import bytes_of
from jaxoff.data.arrays import ArraySamples
from jaxoff.data.samples import Workload
from jaxoff.fitting.chain import fit_blocks
from jaxoff.fitting.loss import relative_distance
from jaxoff.fitting.method import Method
from jaxoff.jobs.arguments import run_for
from jaxoff.jobs.own_training import describe_training
from jaxoff.jobs.stage_tracing import code_digest, needs_of, trace_stages
from jaxoff.models.assets import Assets
from jaxoff.models.custom.nnx_layers import rebuild, state_of
from jaxoff.models.custom.opaque import Opaque
from jaxoff.models.custom.reports import attach_report
from jaxoff.models.names import Leaves, flatten, kernel_of, layer_of, nest
from jaxoff.models.params import Params, assemble
from jaxoff.parallel.moves import fetch_whole, to_numpy
from jaxoff.planning.kernel_choice import Kernel, custom_kernels
from jaxoff.quant.qarray import describe_grid, is_quantized, round_to_nearest, to_matrix
from jaxoff.runtime import folders
from jaxoff.runtime.identity import model_digest
from jaxoff.runtime.tiers import read_in, to_device

_MOST_ROWS = 32  # of a batch: a sample of one token may be an image


def quantize_custom(tree: Any, cfg: Config) -> Any:
    started = time.perf_counter()
    state = state_of(tree)
    leaves = flatten(state)
    kernels = custom_kernels(state, cfg)
    # The caller's, in which sharded models are built; the work chooses its own devices.
    with jax.set_mesh(None):
        fitted, facts = (
            _round_kernels(leaves, kernels)
            if cfg.method == "rtn"
            else _fit_stages(state, kernels, cfg)
        )
    packed = {
        name: kernels[name].from_matrix(leaf) for name, leaf in fitted.items() if is_quantized(leaf)
    }
    before = sum(bytes_of(leaf) for leaf in leaves.values() if hasattr(leaf, "dtype"))
    report = Report(
        settings=cfg.settings(),
        bytes_before=before,
        bytes_after=before
        + sum(leaf.nbytes - bytes_of(leaves[name]) for name, leaf in packed.items()),
        bits_per_weight=bits_per_weight(packed.values()),
        held_out_kl=None,
        seconds=time.perf_counter() - started,
        **facts,
    )
    attach_report(packed.values(), report)
    return rebuild(tree, leaves | fitted | packed)


def _round_kernels(leaves: Leaves, kernels: Mapping[str, Kernel]) -> tuple[Leaves, dict[str, Any]]:
    """As matrices, and the report's facts about the run."""
    started = time.perf_counter()
    rounded = Leaves()
    figures = {}
    for name, kernel in kernels.items():
        matrix = read_in(to_device, to_matrix(fetch_whole(leaves[name]), kernel.axes.inputs))
        if not jnp.isfinite(matrix).all():
            raise JaxoffError(f"{name} holds NaN or infinity, so the model is broken.")
        packed = round_to_nearest(matrix, kernel.grid)
        rounded[name] = to_numpy(packed)
        error = float(relative_distance(packed, matrix))
        figures[layer_of(name)] = {"bits": kernel.grid.bits, "error": error}
    block = BlockFitted("all layers", None, None, time.perf_counter() - started, figures)
    return rounded, {"blocks": (block,), "calibration": None, "versions": library_versions()}


def _fit_stages(
    tree: Any, kernels: Mapping[str, Kernel], cfg: Config
) -> tuple[Leaves, dict[str, Any]]:
    """The fitted leaves by the user's names, and the report's facts about the run."""
    architecture = Opaque(
        cfg.model, tree, {name: kernel.axes.inputs for name, kernel in kernels.items()}
    )
    own_names = architecture.own_names
    notify = cfg.on_event or ignore
    grids = {layer: kernels[own_names[kernel_of(layer)]].grid for layer in architecture.layers}
    if not grids:
        raise JaxoffError("No stage has a kernel of its own, which leaves nothing to quantize.")
    if left := [name for name in kernels if name not in own_names.values()]:
        notify(Note(f"Left dense, since they are in no stage or in several: {', '.join(left)}"))
    source = assemble(nest(architecture.leaves), architecture, Assets())
    samples = ArraySamples.from_data(cfg.data, cfg.samples, cfg.seed)
    method = _method_for(cfg, source, samples, notify)
    run = run_for(source, replace(cfg, parallel=cfg.parallel and cfg.parallel.without_pipeline()))
    stages = list(trace_stages(source, next(samples.batches(method.training.rows))))
    fitted = [each for each in stages if each.stage.blueprint.is_block]
    if method.solves:
        solved = {each.stage.own[name] for each in fitted for name in each.solved_kernels()}
        if unsolved := [
            own_names[name] for layer in grids if (name := kernel_of(layer)) not in solved
        ]:
            notify(
                Note(
                    "Not solved, since no plain product or convolution reads them: "
                    f"{', '.join(unsolved)}"
                )
            )
    needs = needs_of(
        stages, math.ceil(len(samples) / method.training.rows), run.parallel, method.solves
    )
    training = describe_training(method.training, fitted[0].token_shape[2])
    recipe = [{layer: describe_grid(grid) for layer, grid in grids.items()}, training, cfg.seed]
    identity = [model_digest(source, own_names), code_digest(stages), recipe, samples.fingerprint]
    identity += [method.name] * (method.name == "solve")
    identity += ["positive scales"] * cfg.positive_scales
    workload = Workload(len(samples), 0, samples)
    with run.place(needs).open_journal(
        source, identity, workload, blocks=len(architecture.blocks)
    ) as run:
        run.record_compute(is_resumed=bool(run.journal.blocks))
        run.walk(partial(fit_blocks, source=source, grids=grids, method=method, tables={}))
        finished = run.journal.finished_leaves(run.offload.host_memory is not None)
    folders.remove(run.journal.folder)  # no export will; the maps outlive their files
    shown = {layer: own_names[kernel_of(layer)].removesuffix(".kernel") for layer in grids}
    blocks = (
        replace(each, layers={shown[x]: own for x, own in each.layers.items()})
        for each in run.journal.blocks
    )
    facts = {"blocks": tuple(blocks), "calibration": samples.fingerprint}
    facts["versions"] = library_versions() | {
        "arithmetic": ", then ".join(run.journal.computed_with)
    }
    return {own_names[name]: leaf for name, leaf in finished.items()}, facts


def _method_for(cfg: Config, source: Params, samples: ArraySamples, notify: Listener) -> Method:
    """Only the stages know whether they can be solved, and a sample's tokens, which set the size of
    a batch.
    """
    method = Method(cfg.chosen_method, cfg.training)
    if not method.solves:
        return method
    stages = trace_stages(source, next(samples.batches(cfg.training.rows)))
    fitted = [each for each in stages if each.stage.blueprint.is_block]
    if opaque := next((each.stage.name for each in fitted if not each.is_differentiable()), None):
        reason = (
            f"The stage {opaque!r} has no reverse-mode gradient by its inputs, which the solve "
            "needs."
        )
        if cfg.method == "solve":
            raise JaxoffError(f"{reason} Make a stage of its own of the part that has none.")
        notify(Note(f"{reason} Block-AP starts from plain rounding."))
        return Method(cfg.chosen_method, replace(cfg.training, init="rtn"))
    if cfg.training.batch_size != "auto":
        return method
    rows = min(
        method.batch_size(len(samples), max(each.token_shape[1] for each in fitted)), _MOST_ROWS
    )
    return Method(cfg.chosen_method, replace(cfg.training, batch_size=rows))
