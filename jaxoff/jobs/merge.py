"""Merging trained adapters into a quantized base, on the grids that it has.

An adapter's update is mostly far smaller than a step of the grid. Rounding the sum would drop it,
and solving for new codes costs as much again as the first quantization did. So there are two
starts, and held-out samples choose:

- the base's own codes, which suit a small update;
- codes that are solved for the merged weights, which suit a large update or a fine grid.

Its scales are then distilled from the adapted model.
"""

import math
import time
from collections.abc import Sequence

import jax
import numpy as np

from jaxoff.core.config import Tuning
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Note
from jaxoff.core.sizes import bytes_of
from jaxoff.data.samples import Samples
from jaxoff.data.steps import Steps
from jaxoff.fitting.fit import fit
from jaxoff.fitting.spec import Spec, TuningSpec
from jaxoff.fitting.training.lora import Adapters
from jaxoff.fitting.training.tuning import tune_scales
from jaxoff.formats.merging import merge_adapter
from jaxoff.formats.peft import Adapter
from jaxoff.models.names import kernel_of
from jaxoff.models.params import Params, checked_leaves, grids_of
from jaxoff.models.tasks import IGNORED
from jaxoff.planning.footprint import Footprint
from jaxoff.planning.merging import distillation_spec, solving_spec
from jaxoff.planning.placing import place_phases, place_tuning
from jaxoff.quant.qarray import is_quantized
from jaxoff.runtime import folders
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.run import Run, Walk
from jaxoff.runtime.scoring import Evaluation, score

# Each fit reads at least so many samples and so many tokens, where the data has them.
_SOLVED_SAMPLES = 64
_SOLVED_TOKENS = 2**13
_DISTILLED_SAMPLES = 256
_DISTILLED_TOKENS = 2**15
_RATE_FROM_BASE = 4e-3  # its scales must carry the whole update, and not only mend a rounding
# Two shares of the base's distance from the adapted model. The first is not worth a distillation.
# The second is about what a distillation leaves if it starts from the base's codes.
_NEGLIGIBLE = 0.01
_LEFT_BY_SCALES = 0.125
_STAND_INS = 16  # training samples that are scored where none is held out


def merged_shapes(base: Params, layers: Sequence[str]) -> Params:
    """The dense sum of `base` and adapters on these layers. Leaves that change are only shapes."""
    adapter = Adapter.of(base.architecture, _zero_adapters(base, layers, 1), 1, 1)
    return merge_adapter(base, adapter, None)


def check_merge(
    machine: Machine, base: Params, layers: Sequence[str], rank: int, steps: Steps
) -> None:
    """Raise if merging adapters on these layers, which are yet to be trained, would not fit."""
    merged = merged_shapes(base, layers)
    leaves = checked_leaves(merged).values()
    disk = sum(bytes_of(leaf) for leaf in leaves if isinstance(leaf, jax.ShapeDtypeStruct))
    try:
        if grids_of(base):
            adapted = base.with_adapters(_zero_adapters(base, layers, rank))
            _place_scoring(machine, base, _scored_samples(steps), steps.rows)
            solving = place_phases(machine, merged, _solving_spec(base, steps))
            tuning = place_tuning(machine, adapted, _distillation_spec(steps, Tuning.lr), base)
            # The solve's journal stays while the scales are distilled.
            disk += max(solving.peaks["disk"], solving.journal_bytes + tuning.training.usage.disk)
        folders.check_disk(machine.root / "merged", disk)
    except JaxoffError as error:
        raise JaxoffError(f"The merge would not fit, so nothing is trained. {error}") from error


def fit_back(
    machine: Machine, base: Params, adapted: Params, merged: Params, steps: Steps
) -> Params:
    """`adapted` is `base` with the adapters beside its layers, and `merged` is their dense sum."""
    scored = _scored_samples(steps)

    def measure_distance(name: str, params: Params) -> float:
        # The KL alone would miss much. Falling short of an update by a share e costs e^2 of its
        # KL, but e of its gain.
        scores = _score(machine, params, adapted, scored, steps.rows)
        assert scores.kl is not None
        assert scores.reference_perplexity is not None
        loss = math.log(scores.perplexity)
        machine.notify(Note(f"Merging, {name}: loss {loss:.4f}, KL {scores.kl:.4f}"))
        return scores.kl + abs(math.log(scores.perplexity / scores.reference_perplexity))

    # Layers that the base leaves dense take their update exactly.
    sums = checked_leaves(merged)
    dense = [name for name, leaf in checked_leaves(base).items() if not is_quantized(leaf)]
    kept = base.with_leaves({name: sums[name] for name in dense})
    update = measure_distance("the base's codes", kept)
    solved = _solve(machine, base, merged, steps)
    error = measure_distance("new codes", solved)
    if error <= _NEGLIGIBLE * update:
        return solved
    if error <= _LEFT_BY_SCALES * update:
        distilled = _distil(machine, solved, adapted, steps, Tuning.lr)
        name = "new codes and scales"
    else:
        distilled = _distil(machine, kept, adapted, steps, _RATE_FROM_BASE)
        name = "the base's codes with new scales"
    result = distilled if measure_distance(name, distilled) < error else solved
    result.after_export = (*distilled.after_export, *solved.after_export)
    return result


def _zero_adapters(base: Params, layers: Sequence[str], rank: int) -> Adapters:
    adapters = Adapters()
    for layer in layers:
        inputs, outputs = base.chain.shapes[kernel_of(layer)]
        a = np.zeros((inputs, rank), np.float32)
        b = np.zeros((rank, outputs), np.float32)
        adapters[layer] = (a, b)
    return adapters


def _scored_samples(steps: Steps) -> Samples:
    return steps.held_out or steps.training[:_STAND_INS]


def _solving_spec(base: Params, steps: Steps) -> Spec:
    samples = _take_samples(steps.training, _SOLVED_SAMPLES, _SOLVED_TOKENS)
    return solving_spec(base, samples, steps.seed)


def _distillation_spec(steps: Steps, rate: float) -> TuningSpec:
    samples = _take_samples(steps.training, _DISTILLED_SAMPLES, _DISTILLED_TOKENS)
    return distillation_spec(samples, rate, steps.seed)


def _solve(machine: Machine, base: Params, merged: Params, steps: Steps) -> Params:
    spec = _solving_spec(base, steps)
    solved = fit(merged, spec, place_phases(machine, merged, spec), time.perf_counter())
    solved.report = None  # it would describe a quantization that `--config` cannot repeat
    return solved


def _distil(machine: Machine, params: Params, teacher: Params, steps: Steps, rate: float) -> Params:
    spec = _distillation_spec(steps, rate)
    return tune_scales(params, teacher, spec, place_tuning(machine, teacher, spec, params))


def _take_samples(training: Samples, count: int, tokens: int) -> Samples:
    """The first ones, which are in random order. Only predicted tokens count."""
    predicted = np.cumsum((training.columns["labels"] != IGNORED).sum(axis=1))
    return training[: max(count, int(np.searchsorted(predicted, tokens)))]


def _score(
    machine: Machine, params: Params, reference: Params, samples: Samples, rows: int
) -> Evaluation:
    def work(walk: Walk) -> Evaluation:
        flows = walk.first_flows(params.chain, samples.batches(rows))
        ours = walk.head(params), walk.chain(params).forward(flows)
        theirs = walk.head(reference), walk.chain(reference).forward(flows)
        return score(samples.batches(rows), ours, theirs)

    return _place_scoring(machine, params, samples, rows).walk(work)


def _place_scoring(machine: Machine, params: Params, samples: Samples, rows: int) -> Run:
    needs = Footprint.of(machine, params, rows, samples.length).forward(len(samples), stores=4)
    return Run.place(machine, needs)
