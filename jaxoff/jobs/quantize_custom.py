"""`quantize` for a pytree that is none of our families.

It is plainly rounded, or else the stages that its `Config` names are fitted.
"""

import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.events import BlockFitted
from jaxoff.core.report import Report, bits_per_weight, library_versions
from jaxoff.core.sizes import bytes_of
from jaxoff.fitting.fit import fit
from jaxoff.fitting.loss import relative_distance
from jaxoff.models.assets import Assets
from jaxoff.models.custom.nnx_layers import rebuild, state_of
from jaxoff.models.custom.opaque import own_model
from jaxoff.models.custom.reports import attach_report
from jaxoff.models.names import Leaves, flatten, kernel_of, layer_of, nest
from jaxoff.models.params import assemble
from jaxoff.parallel.moves import fetch_whole, to_numpy
from jaxoff.planning.kernel_choice import Kernel, custom_kernels
from jaxoff.planning.own_models import plan_own_stages
from jaxoff.quant.qarray import is_quantized, round_to_nearest, to_matrix
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.tiers import read_in, to_device

Tree = TypeVar("Tree")


def quantize_custom(tree: Tree, cfg: Config) -> Tree:
    started = time.perf_counter()
    state = state_of(tree)
    leaves = flatten(state)
    kernels = custom_kernels(state, cfg)
    # Sharded models are built within the caller's mesh, but the work chooses its own devices.
    with jax.set_mesh(None):
        if cfg.chosen_method == "rtn":
            fitted, report = _round_kernels(leaves, kernels, cfg, started)
        else:
            fitted, report = _fit_stages(state, kernels, cfg, started)
    packed = {
        name: kernels[name].from_matrix(leaf) for name, leaf in fitted.items() if is_quantized(leaf)
    }
    before = sum(bytes_of(leaf) for leaf in leaves.values() if hasattr(leaf, "dtype"))
    saved = sum(bytes_of(leaves[name]) - leaf.nbytes for name, leaf in packed.items())
    report = replace(report, bytes_before=before, bytes_after=before - saved)
    attach_report(packed.values(), report)
    return rebuild(tree, leaves | fitted | packed)


def _round_kernels(
    leaves: Leaves, kernels: Mapping[str, Kernel], cfg: Config, started: float
) -> tuple[Leaves, Report]:
    """The kernels as matrices, and a report that counts their bytes alone."""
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
    seconds = time.perf_counter() - started
    return rounded, Report(
        settings=cfg.settings(),
        versions=library_versions(),
        calibration=None,
        blocks=(BlockFitted("all layers", None, None, seconds, figures),),
        bytes_before=sum(bytes_of(leaves[name]) for name in kernels),
        bytes_after=sum(leaf.nbytes for leaf in rounded.values()),
        bits_per_weight=bits_per_weight(rounded.values()),
        held_out_kl=None,
        seconds=seconds,
    )


def _fit_stages(
    tree: object, kernels: Mapping[str, Kernel], cfg: Config, started: float
) -> tuple[Leaves, Report]:
    """The fitted leaves and the report, both by the user's names. The kernels are matrices."""
    input_axes = {name: kernel.axes.inputs for name, kernel in kernels.items()}
    chain, own_leaves, own_names = own_model(cfg.model, tree, input_axes)
    grids = {layer: kernels[own_names[kernel_of(layer)]].grid for layer in chain.layers}
    if not grids:
        raise JaxoffError("No stage has a kernel of its own, which leaves nothing to quantize.")
    params = assemble(nest(own_leaves), chain, Assets())
    parallel = cfg.parallel and cfg.parallel.without_pipeline()
    machine = Machine.of(params, cfg.offload, parallel, cfg.on_event)
    if left := [name for name in kernels if name not in own_names.values()]:
        message = f"Left dense, since they are in no stage or in several: {', '.join(left)}."
        warnings.warn(message, JaxoffWarning, stacklevel=1)

    fitted = fit(params, *plan_own_stages(machine, params, grids, own_names, cfg), started)
    for forget_journal in fitted.after_export:
        forget_journal()  # no export will follow, and the maps outlive their files

    def renamed(block: BlockFitted) -> BlockFitted:
        layers = {layer_of(own_names[kernel_of(x)]): each for x, each in block.layers.items()}
        return replace(block, layers=layers)

    assert fitted.report is not None
    leaves = flatten(fitted)
    in_blocks = [name for stage in chain.blocks for name in stage.own.values()]
    report = replace(fitted.report, blocks=tuple(map(renamed, fitted.report.blocks)))
    return {own_names[name]: leaves[name] for name in in_blocks}, report
