"""The walk of `quantize`: two streams of activations, and each block fitted on the way."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from jaxoff.algorithms.fitting import Streams, advance, fit_block
from jaxoff.algorithms.head_sensitivity import draw_tokens, head_sensitivity
from jaxoff.algorithms.solve import Surroundings
from jaxoff.core.config import Config, batch_size_of
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import BlockFitted, Listener, Progress
from jaxoff.core.filemap import release
from jaxoff.data.inputs import IGNORED
from jaxoff.data.samples import Samples
from jaxoff.models.names import Leaves, nest
from jaxoff.models.params import Params, assemble, checked_leaves
from jaxoff.parallel.moves import fetch_whole, to_numpy
from jaxoff.parallel.submesh import Submesh
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.solver import scarcity_of
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.scoring import score
from jaxoff.runtime.store import Store
from jaxoff.runtime.tiers import Placement, read_in
from jaxoff.runtime.walk import Chain, Head, Visit


def fit_blocks(
    source: Params,
    grids: Mapping[str, Grid],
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
    architecture, batch_size = source.architecture, batch_size_of(cfg)
    train_samples, held_samples = samples.split(cfg.training.validation, cfg.seed) if samples else (None, None)

    def streams_of(samples: Samples | None) -> Streams:
        flows = store.empty_like().fill(map(architecture.first_flow, samples.batches(batch_size) if samples else ()))
        return Streams(flows, flows)

    train, held_out = streams_of(None if cfg.method == "rtn" else train_samples), streams_of(held_samples)
    around = _surroundings(source, train_samples, store.submesh)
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
            in_encoder = visit.stage in architecture.encoder
            _fit(
                visit, grids, cfg, around._replace(sensitivity=None) if in_encoder else around, journal, train, held_out
            )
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


def _surroundings(source: Params, samples: Samples | None, submesh: Submesh) -> Surroundings:
    architecture, leaves = source.architecture, checked_leaves(source)
    if samples is None or not architecture.tables:
        return Surroundings(submesh.whole(np.float32(1)))
    head, labels = fetch_whole(leaves[architecture.head]), samples.columns["labels"]
    tokens = draw_tokens(labels[labels != IGNORED])
    columns = head[tokens].T if architecture.tied else head[:, tokens]
    release(head)
    scale = next(leaves[name] for name in architecture.stages[-1].own.values() if name.endswith(".scale"))
    scarcity = np.float32(scarcity_of(samples.tokens, architecture.width))
    return Surroundings(submesh.whole(scarcity), head_sensitivity(*submesh.whole((columns, scale))))


def _fit(
    visit: Visit,
    grids: Mapping[str, Grid],
    cfg: Config,
    around: Surroundings,
    journal: Journal,
    train: Streams,
    held_out: Streams,
) -> None:
    stage, started = visit.stage, time.perf_counter()
    layers = {name: source.removesuffix(".kernel") for name, source in stage.own.items()}
    own_grids = {name: grids[layer] for name, layer in layers.items() if layer in grids}
    fitted = fit_block(stage, visit.weights, own_grids, cfg, around, train, held_out)
    if fitted.loss_after is not None and not math.isfinite(fitted.loss_after):
        raise JaxoffError(f"The activations of {stage.name} are not finite, so the model itself is broken.")
    in_order = partial(visit.submesh.in_model_order, stage.blueprint)
    finished = {source: in_order(name, to_numpy(fitted.weights[name])) for name, source in stage.own.items()}
    seconds = time.perf_counter() - started
    errors = {layers[name]: error for name, error in fitted.errors.items()}
    figures = {layer: {"bits": grid.bits, "error": errors[layer]} for layer, grid in grids.items() if layer in errors}
    journal.add_block(finished, BlockFitted(stage.name, fitted.loss_before, fitted.loss_after, seconds, figures))
    journal.wait()  # if it cannot be written, no second block's work is put at risk


def _replay(visit: Visit, journal: Journal, index: int, *all_streams: Streams) -> None:
    stage, finished = visit.stage, journal.block(index)
    own = {name: finished[source] for name, source in stage.own.items()}
    packed = visit.weights | read_in(partial(visit.submesh.weights, stage.blueprint), own)
    for streams in all_streams:
        streams.reference = advance(stage.blueprint, visit.weights, streams.reference)
        streams.quantized = advance(stage.blueprint, packed, streams.quantized)
