"""The importance matrix of a ladder: how large each layer's inputs are, for other quantizers."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.events import Progress, Task
from jaxoff.data.samples import Samples
from jaxoff.fitting.own_text import Writer, all_samples
from jaxoff.fitting.phases import Phases
from jaxoff.fitting.problems.family import read_inputs
from jaxoff.fitting.spec import Spec
from jaxoff.formats.importance import Importance
from jaxoff.models.names import Leaves, kernel_of
from jaxoff.models.params import Params
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import FIRST_EXPERT, Blueprint
from jaxoff.parallel.experts import across_experts
from jaxoff.parallel.moves import fetch_whole
from jaxoff.parallel.table import constrain_batch
from jaxoff.runtime.run import Walk
from jaxoff.runtime.shared import Arrays, Shared, open_shared
from jaxoff.runtime.walk import bind_sharded, unpack_kernels


def measure_importance(params: Params, digest: str, spec: Spec, phases: Phases) -> Importance:
    """Over all the samples of the job that `spec` describes. `digest` is the model's."""
    run = phases.blocks
    compute = run.compute.for_sampling(params.architecture.width)
    run = replace(run, machine=replace(run.machine, compute=compute))
    with open_shared(run, [digest, spec.seed], params.assets.name) as journal:
        samples = all_samples(Writer(params, digest), spec.workload, spec.seed, phases.writing)
        assert samples is not None
        work = partial(_sum_squares, params, samples, spec.method.rows)
        entry = Shared(journal).at("importance", samples.fingerprint)
        sums = entry.once(lambda: run.walk(work, journal))
    return Importance(sums, len(samples), samples.length)


def _sum_squares(params: Params, samples: Samples, rows: int, walk: Walk) -> Arrays:
    flows = walk.first_flows(params.chain, samples.batches(rows))
    chain = walk.chain(params)
    found = Arrays()
    for index, visit in enumerate(chain):
        walk.notify(Progress(Task.IMPORTANCE, index, len(chain.stages)))
        blueprint = visit.blueprint
        if not (blueprint.bank or blueprint.layers):
            flows = flows.map(visit)
            continue
        weights = unpack_kernels(blueprint, visit.weights)
        outputs = flows.empty_like()
        sums = None
        for flow in flows:
            output, sums = jax.block_until_ready(_pass_stage(blueprint, weights, sums, flow))
            outputs.append(output)
        outputs.flush()
        flows = outputs
        for name, total in fetch_whole(sums).items():
            if blueprint.bank:
                found.update(visit.stage.unstack(name, total))
            else:
                found[visit.stage.own[name]] = total
    walk.notify(Progress(Task.IMPORTANCE, len(chain.stages), len(chain.stages)))
    return {name: np.ascontiguousarray(total) for name, total in found.items()}


@partial(jax.jit, static_argnums=0)
def _pass_stage(
    blueprint: Blueprint, weights: Leaves, so_far: Leaves | None, flow: Flow
) -> tuple[Flow, Leaves]:
    """The flow behind the stage, and by kernel the sums as `Importance` has them."""
    sums = _expert_sums(blueprint, weights, flow) if blueprint.bank else Leaves()
    for sublayer in bind_sharded(blueprint, weights).sublayers():
        inner = sublayer.inner(flow)
        for layer, terms in read_inputs(sublayer, flow, inner):
            is_real = (terms.token_weights != 0)[..., None]
            squares = jnp.where(is_real, terms.inputs.astype(jnp.float32) ** 2, 0)
            total = squares.reshape(-1, squares.shape[-1]).sum(axis=0)
            sums[kernel_of(layer)] = jnp.append(total, is_real.sum())
        flow = sublayer.finish(flow, inner)
    return constrain_batch(flow), sums if so_far is None else jax.tree.map(jnp.add, so_far, sums)


def _expert_sums(blueprint: Blueprint, weights: Leaves, flow: Flow) -> Leaves:
    spec = blueprint.experts
    assert spec is not None
    *readers, writer = map(kernel_of, spec.layers)
    stacked = {name: weights[name] for name in blueprint.stacked}
    energies = partial(spec.input_energies, blueprint.compute)
    read, inner, counts = across_experts(energies, stacked, weights[FIRST_EXPERT], flow)
    sums = dict.fromkeys(readers, read) | {writer: inner}
    return {name: jnp.column_stack([total, counts]) for name, total in sums.items()}
