"""The walk of `quantize`: two streams of activations, and each block fitted on the way."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from jaxoff.core.events import Progress
from jaxoff.core.filemap import check_unchanged, read_mapped, release
from jaxoff.data.samples import Samples
from jaxoff.fitting.block import PiecewiseFit, advance_streams
from jaxoff.fitting.method import Method
from jaxoff.fitting.problems.head_sensitivity import draw_tokens, head_sensitivity
from jaxoff.fitting.problems.stage_sensitivity import measure_sensitivities
from jaxoff.fitting.stage import Streams
from jaxoff.models.names import Leaves, flatten, is_scale_name
from jaxoff.models.params import Params, checked_leaves, model_dtype
from jaxoff.models.stage import Stage
from jaxoff.models.tasks import IGNORED
from jaxoff.parallel.moves import fetch_whole
from jaxoff.parallel.submesh import Submesh
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import is_published
from jaxoff.quant.solver import scarcity_of
from jaxoff.runtime.run import Run
from jaxoff.runtime.scoring import score
from jaxoff.runtime.tiers import read_in
from jaxoff.runtime.walk import Visit, unpack


def fit_blocks(
    run: Run, *, source: Params, grids: Mapping[str, Grid], method: Method, tables: Leaves
) -> float | None:
    """Add the blocks that the journal lacks, after replaying those that it has.

    Returns the KL on the held-out tokens, where there are any that the fitting has not seen.

    `tables` are the embedding and the head, if they are quantized.
    """
    architecture = source.architecture
    journal = run.journal
    samples = run.samples
    train_samples, held_samples = (
        run.split_samples(method.training.validation) if samples else (None, None)
    )
    rows = (
        method.batch_size(len(samples), samples.length)
        if samples and method.solves
        else method.training.rows
    )

    def streams_of(samples: Samples | None) -> Streams:
        flows = run.first_flows(architecture, samples.batches(rows) if samples else ())
        return Streams(flows, flows)

    train = streams_of(None if method.name == "rtn" else train_samples)
    held_out = streams_of(held_samples)
    scarcity, sensitivity = _data_statistics(source, train_samples, run.store.submesh)
    blocks = architecture.blocks
    replayed = len(journal.blocks)
    if method.solves and not architecture.tables:  # a user's own stages
        sensitivities = measure_sensitivities(run, source, train.reference)
    else:
        # Only theirs reach the head.
        sensitivities = dict.fromkeys(architecture.token_stages, sensitivity)
    run.notify(
        Progress("Replaying", 0, replayed) if replayed else Progress("Quantizing", 0, len(blocks))
    )
    indices = {_key_of(stage): index for index, stage in enumerate(blocks)}
    for key, visits in groupby(_decoded_visits(run, source), lambda visit: _key_of(visit.stage)):
        if (index := indices.get(key)) is None:
            visit = next(visits)
            if visit.stage is architecture.stages[-1]:
                train = streams_of(None)  # only the held-out samples go on to the head
            table = tables.get(visit.stage.sources.get(visit.stage.token_table or "", ""))
            packed = visit if table is None else replace(visit, table=table)
            for streams in (train, held_out):
                streams.reference, streams.quantized = (
                    streams.reference.map(visit),
                    streams.quantized.map(packed),
                )
        elif index < replayed:
            _replay(visits, journal.block(index), train, held_out)
            run.notify(Progress("Replaying", index + 1, replayed))
        else:
            directions = run.store.submesh.whole(sensitivities.get(blocks[index]))
            own_method = method.after([block.training_gain for block in journal.blocks])
            journal.add_block(
                *PiecewiseFit(grids, own_method, scarcity, directions, train, held_out).fit(visits)
            )
            run.notify(journal.blocks[-1])
            run.notify(Progress("Quantizing", index + 1, len(blocks)))

    if not (
        held_samples and train_samples and architecture.tables and architecture.predicts_tokens
    ):
        return None
    # Plain rounding is fitted to no sample, so any will do.
    if (
        unseen := held_samples.unseen_in(train_samples)
        or (held_samples if method.name == "rtn" else None)
    ) is None:
        return None
    head = run.head(source)
    packed_head = run.head(source.with_leaves(tables)) if tables else head
    return score(
        unseen.batches(rows), (packed_head, held_out.quantized), (head, held_out.reference)
    ).kl


def _data_statistics(source: Params, samples: Samples | None, submesh: Submesh) -> tuple[Any, Any]:
    """How scarce the tokens are, and the head's sensitivity to the residual stream, where it is to
    be trusted.
    """
    architecture = source.architecture
    leaves = checked_leaves(source)
    if samples is None or not architecture.tables:
        return submesh.whole(np.float32(1)), None
    scarcity = submesh.whole(np.float32(scarcity_of(samples.tokens, architecture.width)))
    if not architecture.predicts_tokens:
        return scarcity, None
    head = fetch_whole(leaves[architecture.head])
    labels = samples.columns["labels"]
    tokens = draw_tokens(labels[labels != IGNORED])
    check_unchanged(head)
    columns = head[tokens].T if architecture.tied else head[:, tokens]
    release(head)
    scale = next(
        leaves[name] for name in architecture.stages[-1].own.values() if is_scale_name(name)
    )
    gains = fetch_whole(read_mapped(scale)).astype(np.float32) + np.float32(
        architecture.norm_offset
    )
    sensitivity, trusted = head_sensitivity(*submesh.whole((columns, gains)))
    return scarcity, sensitivity if fetch_whole(trusted) else None


def _key_of(stage: Stage) -> tuple[str, str]:
    """The pieces of a block share it."""
    return stage.prefix, stage.name


def _decoded_visits(run: Run, source: Params) -> Iterator[Visit]:
    """Weights that are published in FP8 or the like travel so, and take the model's dtype on the
    device.
    """
    leaves = flatten(source)
    for visit in run.chain(source):
        for name in [name for name, leaf in visit.weights.items() if is_published(leaf)]:
            visit.weights[name] = unpack(
                visit.weights[name], model_dtype(source.architecture, leaves)
            )
        yield visit


def _replay(visits: Iterable[Visit], finished: Leaves, *all_streams: Streams) -> None:
    for visit in visits:
        own = {name: finished[full] for name, full in visit.stage.own.items()}
        own |= {
            name: tuple(finished[full] for full in names)
            for name, names in visit.stage.stacks.items()
        }
        advance_streams(
            visit,
            visit.weights | read_in(partial(visit.submesh.weights, visit.blueprint), own),
            *all_streams,
        )
