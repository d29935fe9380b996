"""The walk of `quantize`: two streams of activations, and each block fitted on the way."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from jaxoff.config import Config
from jaxoff.data.samples import Samples
from jaxoff.errors import JaxoffError
from jaxoff.events import BlockFitted, Listener, Progress
from jaxoff.names import Leaves, nest
from jaxoff.offload.activations import Store
from jaxoff.offload.journal import Journal
from jaxoff.offload.tiers import Placement, read_in
from jaxoff.offload.walk import Chain, Head, Visit
from jaxoff.parallel.moves import to_numpy
from jaxoff.params import Params, assemble, checked_leaves
from jaxoff.quant.grid import Scheme
from jaxoff.scoring import score
from jaxoff.training.fitting import Streams, advance, fit_block


def fit_blocks(
    source: Params,
    schemes: Mapping[str, Scheme],
    cfg: Config,
    samples: Samples | None,
    journal: Journal,
    placement: Placement,
    notify: Listener,
    tables: Leaves,
    store: Store,
) -> float | None:
    """Add the blocks that the journal lacks, after replaying those that it has. Returns the held-out KL.

    `tables` are the embedding and the head, if they are quantized.
    """
    architecture, batch_size = source.architecture, cfg.training.batch_size
    train_samples, held_samples = samples.split(cfg.training.validation, cfg.seed) if samples else (None, None)

    def streams_of(samples: Samples | None) -> Streams:
        flows = store.empty_like().fill(map(architecture.first_flow, samples.batches(batch_size) if samples else ()))
        return Streams(flows, flows)

    train, held_out = streams_of(None if cfg.method == "rtn" else train_samples), streams_of(held_samples)
    blocks, replayed = architecture.blocks, len(journal.blocks)
    notify(Progress("Replaying", 0, replayed) if replayed else Progress("Quantizing", 0, len(blocks)))
    for visit in Chain(source, placement):
        if visit.stage not in blocks:
            if visit.stage is architecture.stages[-1]:
                train = streams_of(None)  # only the held-out samples go on to the head
            packed = (
                replace(visit, table=tables[architecture.embedding]) if tables and visit.stage.token_table else visit
            )
            for streams in (train, held_out):
                streams.reference, streams.quantized = streams.reference.map(visit), streams.quantized.map(packed)
        elif (index := blocks.index(visit.stage)) < replayed:
            _replay(visit, journal, index, train, held_out)
            notify(Progress("Replaying", index + 1, replayed))
        else:
            _fit(visit, schemes, cfg, journal, train, held_out)
            notify(journal.blocks[-1])
            notify(Progress("Quantizing", index + 1, len(blocks)))

    if held_samples is None or not architecture.tables:
        return None
    head = Head(source, placement)
    packed_head = (
        Head(assemble(nest(checked_leaves(source) | tables), architecture, source.assets), placement)
        if tables
        else head
    )
    return score(held_samples.batches(batch_size), (packed_head, held_out.quantized), (head, held_out.reference)).kl


def _fit(
    visit: Visit, schemes: Mapping[str, Scheme], cfg: Config, journal: Journal, train: Streams, held_out: Streams
) -> None:
    stage, started = visit.stage, time.perf_counter()
    layers = {name: source.removesuffix(".kernel") for name, source in stage.own.items()}
    own_schemes = {name: schemes[layer] for name, layer in layers.items() if layer in schemes}
    fitted = fit_block(stage, visit.weights, own_schemes, cfg.method, cfg.training, train, held_out)
    if fitted.loss_after is not None and not math.isfinite(fitted.loss_after):
        raise JaxoffError(f"The activations of {stage.name} are not finite, so the model itself is broken.")
    in_order = partial(visit.site.in_model_order, stage.blueprint)
    finished = {source: in_order(name, to_numpy(fitted.weights[name])) for name, source in stage.own.items()}
    seconds = time.perf_counter() - started
    errors = {layers[name]: error for name, error in fitted.errors.items()}
    figures = {
        layer: {"bits": scheme.bits, "error": errors[layer]} for layer, scheme in schemes.items() if layer in errors
    }
    journal.add_block(finished, BlockFitted(stage.name, fitted.loss_before, fitted.loss_after, seconds, figures))
    for streams in (train, held_out):
        streams.quantized = advance(stage.blueprint, fitted.weights, streams.quantized)
    journal.wait()  # it was written meanwhile. If that failed, no second block's work is put at risk.


def _replay(visit: Visit, journal: Journal, index: int, *all_streams: Streams) -> None:
    stage, finished = visit.stage, journal.block(index)
    own = {name: finished[source] for name, source in stage.own.items()}
    packed = visit.weights | read_in(partial(visit.site.weights, stage.blueprint), own)
    for streams in all_streams:
        streams.reference = advance(stage.blueprint, visit.weights, streams.reference)
        streams.quantized = advance(stage.blueprint, packed, streams.quantized)
