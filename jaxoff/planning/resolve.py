"""From a `Config` to a `Spec`: each gap is filled once, by the model, format and device."""

import math
from dataclasses import asdict, replace

from jaxoff.core.config import Config
from jaxoff.core.effort import Effort
from jaxoff.data.samples import Workload
from jaxoff.fitting.harms import Weighing
from jaxoff.fitting.method import Method
from jaxoff.fitting.problems.one_stream import OneStreamSource
from jaxoff.fitting.problems.shared import SharedSource
from jaxoff.fitting.problems.staged import StageSource
from jaxoff.fitting.problems.sublayers import SublayerSource, ThinSource
from jaxoff.fitting.spec import Spec, TuningSpec
from jaxoff.fitting.tables import tables_in
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params
from jaxoff.planning.effort import effort_of
from jaxoff.planning.layers import LayerGrids, choose_layers
from jaxoff.planning.method import method_of
from jaxoff.planning.own_training import describe_training
from jaxoff.planning.workloads import workload_of
from jaxoff.quant.qarray import describe_grid
from jaxoff.runtime.machine import Machine

_WEIGHED_LENGTH = 256  # for which an effort counts the samples of the backward walk


def resolve(
    machine: Machine, params: Params, cfg: Config, workload: Workload | None = None
) -> Spec:
    """For a built-in family. It needs only shapes, and raises whatever can be known to fail.

    A caller that has read the data already passes its `workload`.
    """
    architecture = params.architecture
    layers = choose_layers(params, cfg)
    workload = workload or workload_of(machine, params, cfg)
    effort = effort_of(params, cfg, workload.is_shared)
    cfg = replace(cfg, method=effort.method, e2e_epochs=effort.e2e_epochs)
    method = _method(architecture, cfg, effort, workload)
    tuning = None
    if workload.for_tuning is not None:
        tuning = resolve_tuning(cfg, workload.for_tuning, has_reference=True)
    return Spec(
        grids=layers.grids,
        method=method,
        source=_source_of(architecture, method, workload),
        workload=workload,
        seed=cfg.seed,
        identity=_identity(cfg, effort, layers, workload, architecture),
        settings=cfg.settings(),
        stream_width=architecture.width,
        weighing=_weighing(architecture, layers, method, effort, workload, cfg.training.rows),
        tuning=tuning,
        measures_peaks=cfg.measures_peaks,
        measures_cache=bool(cfg.kv_cache_bits),
    )


def resolve_tuning(cfg: Config, workload: Workload, has_reference: bool) -> TuningSpec:
    recipe = [workload.passes, asdict(cfg.tuning), workload.rows, cfg.training.validation]
    return TuningSpec(
        workload=workload,
        distils=has_reference and cfg.tuning.loss != "next_token",
        # Adam's steps are as noisy over a larger batch if its rate grows by the root.
        lr=cfg.tuning.lr * (workload.rows / cfg.training.rows) ** 0.5,
        clip=cfg.tuning.clip,
        accumulate=cfg.tuning.accumulate,
        validation=cfg.training.validation,
        seed=cfg.seed,
        identity=(recipe, cfg.seed, workload.identity),
    )


def _method(architecture: Architecture, cfg: Config, effort: Effort, workload: Workload) -> Method:
    method = method_of(effort.method, cfg.training, workload.count, workload.length)
    if method.solves and effort.annealing_steps is not None:
        method = replace(method, annealing_steps=effort.annealing_steps, is_thin=True)
    is_scarce = workload.tokens < effort.second_stream_from * architecture.width
    if method.solves and not method.trains and is_scarce:
        return replace(method, has_second_stream=False)
    return method


def _source_of(architecture: Architecture, method: Method, workload: Workload) -> type[StageSource]:
    if not method.has_second_stream:
        # The moments of all a model's experts would take several times its own size.
        is_shared = workload.is_shared and not architecture.chain.experts
        return SharedSource if is_shared else OneStreamSource
    return ThinSource if method.is_thin else SublayerSource


def _weighing(
    architecture: Architecture,
    layers: LayerGrids,
    method: Method,
    effort: Effort,
    workload: Workload,
    rows: int,
) -> Weighing | None:
    """None if the job has no grid to choose, and no table to fit with data."""
    choices = layers.choices
    solved_tables: tuple[str, ...] = ()
    if architecture.head.predicts_tokens and not method.only_rounds:
        quantized = tables_in(architecture.chain, layers.grids)
        solved_tables = tuple(name for name in architecture.chain.tables if name in quantized)
    if choices is None and not solved_tables:
        return None
    if architecture.chain.experts:
        # Each batch has a gradient for all the experts, however few tokens they get.
        rows = max(rows, min(method.rows, effort.weighed // 2))
    wanted = effort.weighed * math.ceil(_WEIGHED_LENGTH / workload.length)
    return Weighing(choices, solved_tables, min(workload.count, wanted), rows, method.solves)


def _identity(
    cfg: Config, effort: Effort, layers: LayerGrids, workload: Workload, architecture: Architecture
) -> tuple[object, ...]:
    choices = layers.choices
    grids = {layer: describe_grid(grid) for layer, grid in layers.grids.items()}
    training = describe_training(cfg.training, architecture.width)
    identity: list[object] = [
        [grids, None if choices is None else [choices.sets, choices.budget]],
        [cfg.chosen_method, training, cfg.seed, workload.identity],
    ]
    if cfg.positive_scales:
        identity.append("positive scales")
    if choices is not None:
        identity.append([choices.sets, choices.labels, choices.cost.tolist()])
    if effort.annealing_steps is not None:
        identity.append([effort.annealing_steps, str(effort.second_stream_from), effort.weighed])
    if architecture.chain.experts and cfg.chosen_method != "rtn":
        # Blocks that were fitted to outliers may be wrecked, so no job goes on from them.
        identity.append("experts without outliers")
    return tuple(identity)
