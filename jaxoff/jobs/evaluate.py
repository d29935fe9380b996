"""Perplexity, and the distance from a reference model."""

import math
from collections.abc import Sequence
from typing import Any

from jaxoff.core.checks import check_integer, check_seed
from jaxoff.core.config import Offload
from jaxoff.core.events import Listener
from jaxoff.core.parallel import Parallel
from jaxoff.core.settings import Auto
from jaxoff.data.selection import check_length, select_samples
from jaxoff.data.sources import Data
from jaxoff.jobs.arguments import check_comparable
from jaxoff.jobs.comparison import check_same_tokens
from jaxoff.models.params import Params, checked_leaves
from jaxoff.parallel import hosts
from jaxoff.planning.footprint import Footprint
from jaxoff.runtime.identity import check_finite
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.run import Run, Walk
from jaxoff.runtime.scoring import Evaluation, score
from jaxoff.runtime.store import Store
from jaxoff.runtime.walk import Head

DEFAULT_LENGTH = 2048
_TOKENS_PER_BATCH = 1024


def evaluate(
    params: Params,
    data: Any,
    *,
    reference: Params | None = None,
    column: str | None = None,
    samples: int | Auto = "auto",
    seq_len: int | Auto = "auto",
    seed: int = 0,
    offload: Offload | None = None,
    parallel: Parallel | None = None,
    on_event: Listener | None = None,
) -> Evaluation:
    """Perplexity on `data`; with a `reference`, also the KL's figures and top-1 agreement.

    For pairs, of the targets only.

    Args:
        data: in any form that `Config.data` takes.
        column: as `Config.column`.
        samples: "auto" is all of the data, in consecutive windows. A number draws so many, by
            `seed`.
        seq_len: "auto" is 2048 tokens, or the model's positions if it has fewer.
    """
    (result,) = evaluate_models(
        [("the model", params)],
        data,
        reference=reference,
        column=column,
        samples=samples,
        seq_len=seq_len,
        seed=seed,
        offload=offload,
        parallel=parallel,
        on_event=on_event,
    )
    return result


def evaluate_models(
    models: Sequence[tuple[str, Params]],
    data: Any,
    *,
    reference: Params | None,
    column: str | None,
    samples: int | Auto,
    seq_len: int | Auto,
    seed: int,
    offload: Offload | None,
    parallel: Parallel | None,
    on_event: Listener | None,
) -> list[Evaluation]:
    """Of named models, on the same samples.

    The data is read once, and the reference is walked once.
    """
    check_integer("samples", samples, 1, also=["auto"])
    check_integer("seq_len", seq_len, 2, also=["auto"])
    check_seed(seed)
    for _, params in models:
        checked_leaves(params)
        params.architecture.check_predicts_tokens("evaluate")
        if reference is not None:
            check_comparable(params, reference)
    first = models[0][1]
    everyone = [*models, *([] if reference is None else [("the reference", reference)])]
    machine = Machine.of(first, offload, parallel, on_event)
    length = min(DEFAULT_LENGTH, *(params.architecture.positions.trained for _, params in models))
    chosen, _ = select_samples(
        first, Data(data, column, machine.offload.host_memory), samples, seq_len, seed, None, length
    )
    for other in everyone[1:]:
        check_same_tokens(chosen, models[0], other)
        check_length(other[1].architecture.positions, chosen.length, "seq_len")
    check_finite(*(params for _, params in everyone))
    machine = machine.reserving(chosen.nbytes)
    hosts.check_same(chosen.fingerprint, "data")
    ways = machine.parallel.data
    rows = ways * min(max(_TOKENS_PER_BATCH // chosen.length, 1), math.ceil(len(chosen) / ways))
    stores = 2 + (reference is not None)  # the reference's last store waits while each model walks
    needs = (
        Footprint.of(machine, params, rows, chosen.length).forward(len(chosen), stores)
        for _, params in everyone
    )
    run = Run.place(machine, max(needs, key=lambda each: each.working + each.block))

    def finish(walk: Walk, task: str, model: Params) -> tuple[Head, Store]:
        flows = walk.first_flows(model.chain, chosen.batches(rows))
        finals = walk.chain(model).forward(flows, task, walk.notify)
        return walk.head(model), finals

    def work(walk: Walk) -> list[Evaluation]:
        target = None if reference is None else finish(walk, "Evaluating the reference", reference)
        results = []
        for name, params in models:
            task = f"Evaluating {name}" if len(models) > 1 else "Evaluating"
            results.append(
                score(chosen.batches(rows), finish(walk, task, params), target, walk.notify)
            )
        return results

    return run.walk(work)
