"""`evaluate` for models that their own PyTorch code runs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice

import torch

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener, Progress
from jaxoff.data.media import split_media
from jaxoff.data.selection import select_samples
from jaxoff.data.sources import Data
from jaxoff.jobs.comparison import check_same_tokens
from jaxoff.jobs.evaluate import DEFAULT_LENGTH
from jaxoff.runtime.distance import Distance
from jaxoff.runtime.scoring import Evaluation
from jaxoff_torch.engine.batches import Batch, joined, run, running, text_samples
from jaxoff_torch.engine.calibration import check_reads_text
from jaxoff_torch.engine.layers import find_layers
from jaxoff_torch.engine.measures import Outputs, measure
from jaxoff_torch.engine.model import TorchModel
from jaxoff_torch.engine.needs import Sizes, place_whole, weight_room
from jaxoff_torch.engine.processing import processed
from jaxoff_torch.engine.resolving import machine_of
from jaxoff_torch.engine.samples import answered
from jaxoff_torch.engine.weights import Supply

Named = tuple[str, TorchModel]


def evaluate_models(
    models: Sequence[Named], reference: TorchModel | None, cfg: Config
) -> list[Evaluation | Distance]:
    """On the same samples. Where they need an answer, it is the reference's."""
    first = models[0][1]
    if reference is None and not first.generates:
        raise JaxoffError(
            f"A {first.class_name} writes no tokens, so it has no perplexity. Give the model that "
            "it was made from as --reference."
        )
    everyone = [*models, *([] if reference is None else [("the reference", reference)])]
    samples = _samples(everyone, cfg)
    if reference is None and any(each.awaits_answer for each in samples):
        raise JaxoffError(
            "The data has no answers to measure a perplexity on. Give --reference to write them."
        )
    machine = machine_of(cfg).reserving(sum(x.nbytes for each in samples for x in each.tensors))
    sizes = Sizes.of(first, find_layers(first)[0])
    tokens = max(sizes.batch_tokens(machine, has_logits=True), *(each.tokens for each in samples))
    placed = place_whole(machine, sizes, sizes.scoring(tokens), forms=1 + (reference is not None))

    supply = Supply(machine.compute, weight_room(placed))
    results = []
    with ExitStack() as stack:
        if reference is not None:
            stack.enter_context(reference.weights.supplied(replace(supply)))
            samples = answered(reference, samples, machine.notify)
        batches = joined(samples, tokens)
        for name, model in models:
            task = f"Evaluating {name}" if len(models) > 1 else "Evaluating"
            with model.weights.supplied(replace(supply)):
                outputs = outputs_of(model, reference, batches, task, machine.notify)
                results.append(measure(model, outputs, reference is not None))
    return results


def outputs_of(
    model: TorchModel,
    reference: TorchModel | None,
    batches: Sequence[Batch],
    task: str,
    notify: Listener,
) -> Iterator[Outputs]:
    for done, batch in enumerate(batches):
        notify(Progress(task, done, len(batches)))
        with running(model), torch.no_grad():
            own = run(model, batch)
            theirs = own if reference is None else run(reference, batch)
        yield batch, own, theirs
    notify(Progress(task, len(batches), len(batches)))


def _samples(everyone: Sequence[Named], cfg: Config) -> list[Batch]:
    first = everyone[0][1]
    items, text = split_media(cfg.data)
    most = None if cfg.samples == "auto" else cfg.samples
    samples = list(islice(processed(first, items, cfg.seed), most))
    if text is None:
        return samples
    check_reads_text(first)
    data = Data(text, cfg.column, cfg.offload.host_memory)
    length = min(DEFAULT_LENGTH, *(model.text_side.positions.trained for _, model in everyone))
    chosen, _ = select_samples(first, data, cfg.samples, cfg.seq_len, cfg.seed, None, length)
    for other in everyone[1:]:
        check_same_tokens(chosen, everyone[0], other)
    return samples + text_samples(chosen)
