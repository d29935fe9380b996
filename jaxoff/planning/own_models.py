"""The `Spec` and the placement for a user's own stages, which are known only by tracing them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxoff.core.config import Config, Training
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener, Note
from jaxoff.data.arrays import ArraySamples
from jaxoff.data.samples import Workload
from jaxoff.fitting.phases import Phases
from jaxoff.fitting.problems.traced import TracedSource
from jaxoff.fitting.spec import Spec
from jaxoff.models.names import kernel_of
from jaxoff.models.params import Params
from jaxoff.planning.method import method_of, solves
from jaxoff.planning.own_forward import forward_needs
from jaxoff.planning.own_training import describe_training
from jaxoff.planning.stage_tracing import TracedStage, code_digest, needs_of, trace_stages
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import describe_grid
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.run import Run

_MOST_ROWS = 32  # of a batch, since a sample of one token may be an image
_ANNEALING_STEPS = 32  # such layers are mostly small, so more steps cost little


def plan_own_stages(
    machine: Machine,
    params: Params,
    grids: Mapping[str, Grid],
    own_names: Mapping[str, str],
    cfg: Config,
) -> tuple[Spec, Phases]:
    """`own_names` are the user's names for the leaves of `params`."""
    samples = ArraySamples.from_data(cfg.data, cfg.samples, cfg.seed)
    training = _training_for(cfg, params, samples, machine.notify)
    method = method_of(cfg.chosen_method, training, len(samples), samples.length)
    stages = list(trace_stages(params, next(samples.batches(method.rows))))
    fitted = [each for each in stages if each.stage.blueprint.is_block]
    if method.solves:
        method = replace(method, annealing_steps=_ANNEALING_STEPS)
        _tell_of_unsolved(fitted, grids, own_names, machine.notify)

    described = {layer: describe_grid(grid) for layer, grid in grids.items()}
    recipe = [described, describe_training(training, fitted[0].token_shape[2]), cfg.seed]
    identity: list[object] = [code_digest(stages), recipe, samples.fingerprint]
    if method.name == "solve":
        identity.append(method.name)
    if cfg.positive_scales:
        identity.append("positive scales")
    spec = Spec(
        grids=grids,
        method=method,
        source=TracedSource,
        workload=Workload(len(samples), 0, samples),
        seed=cfg.seed,
        identity=tuple(identity),
        settings=cfg.settings(),
        shown_names=own_names,
    )
    batches = math.ceil(len(samples) / method.rows)
    needs = needs_of(stages, batches, machine.parallel, method.solves)
    return spec, Phases(Run.place(machine, needs))


def place_own_forward(
    machine: Machine, models: Sequence[Params], samples: ArraySamples
) -> tuple[Run, int]:
    """A walk through each model in turn, and the rows of its batches: as many as fit."""
    ways = machine.parallel.data
    share = min(math.ceil(_MOST_ROWS / ways), math.ceil(len(samples) / ways))
    while True:
        rows = ways * share
        batch = next(samples.batches(rows))
        stages = [list(trace_stages(params, batch)) for params in models]
        needs = forward_needs(stages, math.ceil(len(samples) / rows), machine.parallel)
        try:
            return Run.place(machine, needs), rows
        except JaxoffError:
            if share == 1:
                raise
            share = math.ceil(share / 4)


def _training_for(cfg: Config, params: Params, samples: ArraySamples, notify: Listener) -> Training:
    """Only the stages know whether they can be solved, and how many tokens a sample has."""
    training = cfg.training
    if not solves(cfg.chosen_method, training):
        return training
    stages = trace_stages(params, next(samples.batches(training.rows)))
    fitted = [each for each in stages if each.stage.blueprint.is_block]
    for each in fitted:
        if each.is_differentiable():
            continue
        reason = (
            f"The stage {each.stage.name!r} has no reverse-mode gradient by its inputs, which the "
            "solve needs."
        )
        if cfg.chosen_method == "solve":
            raise JaxoffError(f"{reason} Make a stage of its own of the part that has none.")
        notify(Note(f"{reason} Block-AP starts from plain rounding."))
        return replace(training, init="rtn")
    if training.batch_size != "auto":
        return training
    tokens = max(each.token_shape[1] for each in fitted)
    rows = method_of(cfg.chosen_method, training, len(samples), tokens).rows
    return replace(training, batch_size=min(rows, _MOST_ROWS))


def _tell_of_unsolved(
    fitted: list[TracedStage],
    grids: Mapping[str, Grid],
    own_names: Mapping[str, str],
    notify: Listener,
) -> None:
    solved = {each.stage.own[name] for each in fitted for name in each.solved_kernels()}
    unsolved = [own_names[name] for name in map(kernel_of, grids) if name not in solved]
    if unsolved:
        names = ", ".join(unsolved)
        notify(Note(f"Not solved, since no plain product or convolution reads them: {names}"))
