"""The walk of `quantize`: two streams of activations, and each block fitted on the way."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxoff.algorithms.head_sensitivity import draw_tokens, head_sensitivity
from jaxoff.algorithms.method import Method
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import BlockFitted, Progress
from jaxoff.core.filemap import check_unchanged, read_mapped, release
from jaxoff.data.samples import Samples
from jaxoff.models.names import Leaves
from jaxoff.models.params import Params, checked_leaves
from jaxoff.models.tasks import IGNORED
from jaxoff.parallel.moves import fetch_whole, to_numpy
from jaxoff.parallel.submesh import Submesh
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.solver import scarcity_of
from jaxoff.runtime.fitting.block import BlockFit, Streams, advance
from jaxoff.runtime.run import Run
from jaxoff.runtime.scoring import score
from jaxoff.runtime.tiers import read_in
from jaxoff.runtime.walk import Visit


def fit_blocks(run: Run, *, source: Params, grids: Mapping[str, Grid], method: Method, tables: Leaves) -> float | None:
    """Add the blocks that the journal lacks, after replaying those that it has.

    Returns the KL on the held-out tokens, where there are any that the fitting has not seen.

    `tables` are the embedding and the head, if they are quantized.
    """
    architecture, journal, samples = source.architecture, run.journal, run.samples
    train_samples, held_samples = run.split_samples(method.training.validation) if samples else (None, None)
    rows = method.batch_size(len(samples), samples.length) if samples and method.solves else method.training.rows

    def streams_of(samples: Samples | None) -> Streams:
        flows = run.first_flows(architecture, samples.batches(rows) if samples else ())
        return Streams(flows, flows)

    train, held_out = streams_of(None if method.name == "rtn" else train_samples), streams_of(held_samples)
    scarcity, sensitivity = _data_statistics(source, train_samples, run.store.submesh)
    blocks, replayed = architecture.blocks, len(journal.blocks)
    run.notify(Progress("Replaying", 0, replayed) if replayed else Progress("Quantizing", 0, len(blocks)))
    for visit in run.chain(source):
        stage = visit.stage
        if stage not in blocks:
            if stage is architecture.stages[-1]:
                train = streams_of(None)  # only the held-out samples go on to the head
            packed = replace(visit, table=tables[architecture.embedding]) if tables and stage.token_table else visit
            for streams in (train, held_out):
                streams.reference, streams.quantized = streams.reference.map(visit), streams.quantized.map(packed)
        elif (index := blocks.index(stage)) < replayed:
            _replay(visit, journal.block(index), train, held_out)
            run.notify(Progress("Replaying", index + 1, replayed))
        else:
            own = {name: grids[layer] for name, full in stage.own.items() if (layer := _layer_of(full)) in grids}
            directions = sensitivity if stage in architecture.token_stages else None  # only theirs reach the head
            journal.add_block(*_fit(BlockFit(visit, own, method, scarcity, directions), train, held_out))
            run.notify(journal.blocks[-1])
            run.notify(Progress("Quantizing", index + 1, len(blocks)))

    if not (held_samples and train_samples and architecture.tables and architecture.predicts_tokens):
        return None
    # Plain rounding is fitted to no sample, so any will do.
    if (unseen := held_samples.unseen_in(train_samples) or (held_samples if method.name == "rtn" else None)) is None:
        return None
    head = run.head(source)
    packed_head = run.head(source.with_leaves(tables)) if tables else head
    return score(unseen.batches(rows), (packed_head, held_out.quantized), (head, held_out.reference)).kl


def _data_statistics(source: Params, samples: Samples | None, submesh: Submesh) -> tuple[Any, Any]:
    """How scarce the tokens are, and the head's sensitivity to the residual stream, where it is to be trusted."""
    architecture, leaves = source.architecture, checked_leaves(source)
    if samples is None or not architecture.tables:
        return submesh.whole(np.float32(1)), None
    scarcity = submesh.whole(np.float32(scarcity_of(samples.tokens, architecture.width)))
    if not architecture.predicts_tokens:
        return scarcity, None
    head, labels = fetch_whole(leaves[architecture.head]), samples.columns["labels"]
    tokens = draw_tokens(labels[labels != IGNORED])
    check_unchanged(head)
    columns = head[tokens].T if architecture.tied else head[:, tokens]
    release(head)
    scale = next(leaves[name] for name in architecture.stages[-1].own.values() if name.endswith(".scale"))
    gains = fetch_whole(read_mapped(scale)).astype(np.float32) + np.float32(architecture.norm_offset)
    sensitivity, trusted = head_sensitivity(*submesh.whole((columns, gains)))
    return scarcity, sensitivity if fetch_whole(trusted) else None


def _fit(block: BlockFit, train: Streams, held_out: Streams) -> tuple[Leaves, BlockFitted]:
    visit, stage, started = block.visit, block.visit.stage, time.perf_counter()
    best, loss_before = block.fit(train, held_out)
    if best.loss is not None and not math.isfinite(best.loss):
        raise JaxoffError(f"The activations of {stage.name} are not finite, so the model itself is broken.")
    in_order = partial(visit.submesh.in_model_order, stage.blueprint)
    finished = {full: in_order(name, to_numpy(best.weights[name])) for name, full in stage.own.items()}
    names = (f"{layer}.kernel" for layer in stage.blueprint.layers)
    figures = {
        _layer_of(stage.own[name]): {"bits": block.grids[name].bits, "error": best.errors[name]}
        for name in names
        if name in block.grids
    }
    return finished, BlockFitted(stage.name, loss_before, best.loss, time.perf_counter() - started, figures)


def _replay(visit: Visit, finished: Leaves, *all_streams: Streams) -> None:
    own = {name: finished[full] for name, full in visit.stage.own.items()}
    packed = visit.weights | read_in(partial(visit.submesh.weights, visit.blueprint), own)
    for streams in all_streams:
        streams.reference = advance(visit.blueprint, visit.weights, streams.reference)
        streams.quantized = advance(visit.blueprint, packed, streams.quantized)


def _layer_of(leaf: str) -> str:
    return leaf.removesuffix(".kernel")
