"""Perplexity, and the distance from a reference model."""

from typing import Any

from jaxoff.checks import check_integer, check_seed
from jaxoff.config import Auto
from jaxoff.data.samples import Samples
from jaxoff.data.selection import check_length, select_samples
from jaxoff.errors import JaxoffError
from jaxoff.events import Listener, Progress, ignore
from jaxoff.offload.activations import HostStore, Store
from jaxoff.offload.walk import Chain, Head
from jaxoff.params import Params, checked_leaves
from jaxoff.scoring import Evaluation, score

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
        _check_comparable(params, reference)
        check_length(reference.architecture, chosen.length, "seq_len")
    batch_size = min(max(_TOKENS_PER_BATCH // chosen.length, 1), len(chosen))
    notify = on_event or ignore
    model = _walk(params, chosen, batch_size, "Evaluating", notify)
    other = None if reference is None else _walk(reference, chosen, batch_size, "Evaluating the reference", notify)
    return score(chosen.batches(batch_size), model, other)


def _walk(params: Params, samples: Samples, batch_size: int, task: str, notify: Listener) -> tuple[Head, Store]:
    leaves, architecture = checked_leaves(params), params.architecture
    flows: Store = HostStore().fill(map(architecture.first_flow, samples.batches(batch_size)))
    notify(Progress(task, 0, len(architecture.stages)))
    for done, after in enumerate(Chain(architecture.stages, leaves).forward(flows), start=1):
        flows = after
        notify(Progress(task, done, len(architecture.stages)))
    return Head(architecture, leaves), flows


def _check_comparable(params: Params, reference: Params) -> None:
    checked_leaves(reference)
    ours, theirs = params.architecture, reference.architecture
    if ours.vocab_size != theirs.vocab_size or bool(ours.encoder) != bool(theirs.encoder):
        raise JaxoffError(
            f"The model ({ours.model_type}, {ours.vocab_size} tokens) and the reference ({theirs.model_type}, "
            f"{theirs.vocab_size} tokens) do not predict the same things. Pass the model that it was made from."
        )
