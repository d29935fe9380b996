"""The walk that fits the blocks: two streams of activations, and each block fitted on the way."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np

from jaxoff.core.events import Progress, Task
from jaxoff.data.samples import Samples, Split
from jaxoff.fitting.block import BlockFit
from jaxoff.fitting.method import Method
from jaxoff.fitting.problems.routed_layer import RoutedLayer
from jaxoff.fitting.problems.staged import StageSource, Survey
from jaxoff.fitting.stage import Fitting
from jaxoff.fitting.streams import Streams
from jaxoff.models.names import Leaves, flatten
from jaxoff.models.params import Params, model_dtype
from jaxoff.models.stage import Stage
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import is_published
from jaxoff.runtime.budget import trim_heap
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.run import Walk
from jaxoff.runtime.scoring import score
from jaxoff.runtime.shared import Shared
from jaxoff.runtime.tiers import read_in
from jaxoff.runtime.walk import Visit, unpack


@dataclass(frozen=True)
class ChainFit:
    """Call it with a walk. It replays the blocks that the journal has, and adds those it lacks.

    Attributes:
        grids: by layer.
        tables: the embedding and the head, where they are quantized.
        samples: None for plain rounding without data.
        shared: under it, each block has an entry.
    """

    params: Params
    grids: Mapping[str, Grid]
    tables: Leaves
    method: Method
    source: type[StageSource]
    samples: Split | None
    journal: Journal
    shared: Shared

    def __call__(self, walk: Walk) -> float | None:
        """Returns the KL on the held-out tokens, if there are any that no fitting has seen."""
        chain = self.params.chain
        train = self._streams(walk, None)
        held_out = self._streams(walk, self.samples.held_out if self.samples else None)
        survey = Survey(1, {})
        if self.samples:
            if self._needs_training_samples():
                train = self._streams(walk, self.samples.training)
            if not self.method.has_second_stream:
                train.quantized = train.quantized.empty_like()
            survey = self.source.survey(
                walk, self.params, self.samples.training, train.reference, self.method.solves
            )

        blocks = chain.blocks
        replayed = len(self.journal.blocks)
        if replayed:
            walk.notify(Progress(Task.REPLAYING, 0, replayed))
        else:
            walk.notify(Progress(Task.BLOCKS, 0, len(blocks)))
        indices = {_block_key(stage): index for index, stage in enumerate(blocks)}
        for key, visits in groupby(self._visits(walk), lambda visit: _block_key(visit.stage)):
            index = indices.get(key)
            if index is None:
                visit = next(visits)
                if visit.stage is chain.stages[-1]:
                    train = self._streams(walk, None)  # only held-out samples go on to the head
                self._pass_other_stage(visit, train, held_out)
            elif index < replayed:
                _replay(visits, self.journal.block(index), train, held_out)
                walk.notify(Progress(Task.REPLAYING, index + 1, replayed))
            else:
                trim_heap()
                whole = walk.store.submesh.whole
                method = self.method.after([block.training_gain for block in self.journal.blocks])
                scarcity = whole(np.float32(survey.scarcity))
                sensitivity = whole(survey.sensitivities.get(blocks[index]))
                shared = self.shared.at(*key)
                fitting = Fitting(
                    method, self.source, scarcity, sensitivity, train, held_out, shared
                )
                self.journal.add_block(*BlockFit(fitting, self.grids).fit(visits))
                del fitting
                walk.notify(self.journal.blocks[-1])
                walk.notify(Progress(Task.BLOCKS, index + 1, len(blocks)))
        return self._held_out_kl(walk, held_out)

    def _needs_training_samples(self) -> bool:
        left = self.params.chain.blocks[len(self.journal.blocks) :]
        entries = (self.shared.at(*_block_key(stage)) for stage in left)
        return not self.method.only_rounds and not all(map(self.source.is_measured, entries))

    def _streams(self, walk: Walk, samples: Samples | None) -> Streams:
        batches = samples.batches(self.method.rows) if samples else ()
        flows = walk.first_flows(self.params.chain, batches)
        return Streams(flows, flows)

    def _visits(self, walk: Walk) -> Iterator[Visit]:
        """Weights that are published in FP8 or the like travel so, and are decoded
        on the device.
        """
        leaves = flatten(self.params)
        for visit in walk.chain(self.params):
            published = [name for name, leaf in visit.weights.items() if is_published(leaf)]
            for name in published:
                dtype = model_dtype(self.params.architecture, leaves)
                visit.weights[name] = unpack(visit.weights[name], dtype)
            yield visit

    def _pass_other_stage(self, visit: Visit, *all_streams: Streams) -> None:
        """Of what is no block, only a token table may be quantized."""
        packed = visit
        table = visit.stage.token_table
        if table is not None and visit.stage.sources[table] in self.tables:
            packed = replace(visit, table=self.tables[visit.stage.sources[table]])
        for streams in all_streams:
            streams.reference = streams.reference.map(visit)
            streams.quantized = streams.quantized.map(packed)

    def _held_out_kl(self, walk: Walk, finals: Streams) -> float | None:
        has_tables = bool(self.params.chain.tables)
        if not (self.samples and has_tables and self.params.architecture.head.predicts_tokens):
            return None
        unseen = self.samples.held_out.unseen_in(self.samples.training)
        if unseen is None and self.method.only_rounds:
            unseen = self.samples.held_out  # plain rounding is fitted to no sample, so any will do
        if unseen is None:
            return None
        head = walk.head(self.params)
        packed_head = walk.head(self.params.with_leaves(self.tables)) if self.tables else head
        batches = unseen.batches(self.method.rows)
        return score(batches, (packed_head, finals.quantized), (head, finals.reference)).kl


def _block_key(stage: Stage) -> tuple[str, str]:
    """The stages that a block is cut into have the same one."""
    return stage.prefix, stage.name


def _replay(visits: Iterable[Visit], finished: Leaves, *all_streams: Streams) -> None:
    """By the very steps of the fitting, so that the streams come out the same."""
    routed: list[RoutedLayer] = []
    for visit in visits:
        own = {name: finished[full] for name, full in visit.stage.own.items()}
        for name, experts in visit.stage.stacks.items():
            own[name] = tuple(finished[full] for full in experts)
        packed = visit.weights | read_in(partial(visit.submesh.weights, visit.blueprint), own)
        if visit.blueprint.bank:
            routed = routed or [RoutedLayer(visit.blueprint, "mse", each) for each in all_streams]
            _replay_bank(visit, packed, routed)
        else:
            routed = []
            for streams in all_streams:
                streams.pass_stage(visit, packed)
        del packed


def _replay_bank(visit: Visit, packed: Leaves, layers: list[RoutedLayer]) -> None:
    turns = zip(visit.experts_in_turns(visit.weights), visit.experts_in_turns(packed), strict=True)
    for (experts, original), (_, own) in turns:
        for layer in layers:
            layer.pass_experts(experts, original, own)
    if visit.stage.is_last_bank:
        for layer in layers:
            layer.finish()
