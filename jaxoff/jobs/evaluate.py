"""Perplexity, and the distance from a reference model."""

import math
from typing import Any

from jaxoff.core.checks import check_integer, check_seed
from jaxoff.core.config import Auto, Offload
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener, Progress, ignore
from jaxoff.core.parallel import Parallel
from jaxoff.data.selection import check_length, select_samples
from jaxoff.models.params import Params, checked_leaves
from jaxoff.models.parts.layers import matmul_dtype
from jaxoff.parallel import hosts
from jaxoff.parallel.choice import parallel_for
from jaxoff.runtime.footprint import Footprint
from jaxoff.runtime.scoring import Evaluation, score
from jaxoff.runtime.store import Store
from jaxoff.runtime.walk import Chain, Head
from jaxoff.runtime.workspace import Workspace

DEFAULT_LENGTH = 2048
_TOKENS_PER_BATCH = 1024


def evaluate(
    params: Params,
    data: Any,
    *,
    reference: Params | None = None,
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
        samples: "auto" is all of the data, in consecutive windows. A number draws so many, by `seed`.
        seq_len: "auto" is 2048 tokens, or the model's positions if it has fewer.
    """
    check_integer("samples", samples, 1, also=["auto"])
    check_integer("seq_len", seq_len, 2, also=["auto"])
    check_seed(seed)
    checked_leaves(params)
    chosen = select_samples(params, data, samples, seq_len, seed, None, DEFAULT_LENGTH)
    if reference is not None:
        check_comparable(params, reference)
        check_length(reference.architecture, chosen.length, "seq_len")
    notify = on_event or ignore
    parallel = parallel_for(params, parallel, notify)
    hosts.check_same(chosen.fingerprint, "data")
    batch_size = parallel.data * min(max(_TOKENS_PER_BATCH // chosen.length, 1), math.ceil(len(chosen) / parallel.data))
    models = {"Evaluating": params} | ({} if reference is None else {"Evaluating the reference": reference})
    footprints = (
        Footprint(model.architecture, checked_leaves(model), batch_size, chosen.length, matmul_dtype(), parallel)
        for model in models.values()
    )
    # The first model's last store waits while the second walks.
    needs = [footprint.forward(len(chosen), stores=1 + len(models)) for footprint in footprints]
    workspace = Workspace(max(needs, key=lambda each: each.working + each.block), offload, notify)

    def walk(task: str, model: Params, store: Store) -> tuple[Head, Store]:
        flows = store.empty_like().fill(map(model.architecture.first_flow, chosen.batches(batch_size)))
        chain = Chain(model, workspace.placement)
        finals = chain.forward(flows, lambda done, total: notify(Progress(task, done, total)))
        return Head(model, workspace.placement), finals

    return workspace.run(
        lambda store: score(chosen.batches(batch_size), *(walk(task, model, store) for task, model in models.items()))
    )


def check_comparable(params: Params, reference: Params) -> None:
    checked_leaves(reference)
    ours, theirs = params.architecture, reference.architecture
    if ours.vocab_size != theirs.vocab_size or bool(ours.encoder) != bool(theirs.encoder):
        raise JaxoffError(
            f"The model ({ours.model_type}, {ours.vocab_size} tokens) and the reference ({theirs.model_type}, "
            f"{theirs.vocab_size} tokens) do not predict the same things. Pass the model that it was made from."
        )
