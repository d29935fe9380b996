"""Perplexity, and the distance from a reference model."""

import math
from typing import Any

from jaxoff.core.checks import check_integer, check_seed
from jaxoff.core.config import Offload
from jaxoff.core.events import Listener
from jaxoff.core.parallel import Parallel
from jaxoff.core.settings import Auto
from jaxoff.data.selection import check_length, select_samples
from jaxoff.data.sources import Data
from jaxoff.jobs.arguments import check_comparable
from jaxoff.models.params import Params, checked_leaves
from jaxoff.parallel import hosts
from jaxoff.runtime.identity import check_finite
from jaxoff.runtime.run import Run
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
    """Perplexity on `data`; with a `reference`, also KL and top-1 agreement. For pairs, of the targets only.

    Args:
        data: in any form that `Config.data` takes.
        column: as `Config.column`.
        samples: "auto" is all of the data, in consecutive windows. A number draws so many, by `seed`.
        seq_len: "auto" is 2048 tokens, or the model's positions if it has fewer.
    """
    check_integer("samples", samples, 1, also=["auto"])
    check_integer("seq_len", seq_len, 2, also=["auto"])
    check_seed(seed)
    checked_leaves(params)
    params.architecture.check_predicts_tokens("evaluate")
    run = Run(params, offload, parallel, on_event)
    chosen, _ = select_samples(
        params, Data(data, column, run.offload.host_memory), samples, seq_len, seed, None, DEFAULT_LENGTH
    )
    if reference is not None:
        check_comparable(params, reference)
        check_length(reference.architecture, chosen.length, "seq_len")
    check_finite(params, reference)
    run = run.replace(library_bytes=chosen.nbytes)
    hosts.check_same(chosen.fingerprint, "data")
    ways = run.parallel.data
    rows = ways * min(max(_TOKENS_PER_BATCH // chosen.length, 1), math.ceil(len(chosen) / ways))
    models = {"Evaluating": params} | ({} if reference is None else {"Evaluating the reference": reference})
    # The first model's last store waits while the second walks.
    needs = (run.footprint(each, rows, chosen.length).forward(len(chosen), 1 + len(models)) for each in models.values())

    def finish(run: Run, task: str, model: Params) -> tuple[Head, Store]:
        finals = run.chain(model).forward(run.first_flows(model.architecture, chosen.batches(rows)), task, run.notify)
        return run.head(model), finals

    run = run.place(max(needs, key=lambda each: each.working + each.block))

    def walk(run: Run) -> Evaluation:
        model, *other = (finish(run, *item) for item in models.items())
        return score(chosen.batches(rows), model, other[0] if other else None, run.notify)

    return run.walk(walk)
