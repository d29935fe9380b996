"""A placement for each phase of a `Spec`, within the machine's budgets."""

from dataclasses import replace
from functools import partial

from jaxoff.core.events import Note
from jaxoff.fitting.harms import Weighing
from jaxoff.fitting.phases import Phases, TuningPhases
from jaxoff.fitting.spec import Spec, TuningSpec
from jaxoff.models.params import Params, abstract_leaves, grids_of, with_dense_shapes
from jaxoff.planning.footprint import Footprint
from jaxoff.planning.tokenizer_room import place_with_openings, with_tokenizer
from jaxoff.planning.writing import place_writing
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.run import Run


def place_phases(machine: Machine, params: Params, spec: Spec) -> Phases:
    """For a built-in family. It needs only shapes, and raises if a phase cannot fit."""
    workload = spec.workload
    ways = machine.parallel.without_pipeline().data
    if spec.method.rows % ways and workload.length % ways:
        machine.notify(
            Note(f"Replicated: neither a batch's samples nor their tokens divide by {ways}")
        )
    machine = machine.reserving(workload.nbytes)
    place = partial(_place_all, params, spec)
    if workload.from_text or (workload.for_tuning and workload.for_tuning.from_text):
        return place(with_tokenizer(machine))
    return place_with_openings(machine, workload, place)


def place_tuning(
    machine: Machine, writer: Params, spec: TuningSpec, params: Params
) -> TuningPhases:
    """`params` is the quantized model, and `writer` the one that may have to write its samples."""
    architecture = params.architecture
    workload = spec.workload
    widths = [grid.bits for x, grid in grids_of(params).items() if x in architecture.chain.layers]
    compute = machine.compute.for_fitting(max(widths, default=8), architecture.width)
    training = replace(machine, compute=compute)
    footprint = Footprint.of(training, params, workload.rows, workload.length)
    needs = footprint.tuning(workload.count, workload.rows * spec.accumulate)
    return TuningPhases(Run.place(training, needs), place_writing(machine, writer, workload))


def _place_all(params: Params, spec: Spec, machine: Machine) -> Phases:
    workload = spec.workload
    footprint = Footprint.of(machine, with_dense_shapes(params), spec.method.rows, workload.length)
    # The blocks are fitted one after another, so a pipeline's devices share each of them instead.
    footprint = replace(footprint, parallel=machine.parallel.without_pipeline())
    blocks = Run.place(machine, footprint.quantization(spec.grids, spec.method, workload.count))
    phases = Phases(blocks, place_writing(machine, params, workload))
    if spec.weighing is not None:
        phases = replace(phases, weighing=_place_weighing(blocks, footprint, spec.weighing))
    if spec.tuning is not None:
        place = partial(place_tuning, machine, params, spec.tuning)
        planned = place(params.with_leaves(abstract_leaves(params, spec.grids)))
        phases = replace(phases, tuning=planned, place_tuning=place)
    return phases


def _place_weighing(blocks: Run, footprint: Footprint, weighing: Weighing) -> Run:
    at_once = min(weighing.samples, weighing.batches_at_once(footprint.length) * weighing.rows)
    footprint = replace(footprint, rows=weighing.rows)
    needs = footprint.backward(at_once, tables_only=weighing.choices is None)
    return Run.place(blocks.machine, needs)
