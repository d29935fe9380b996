"""All of a job's batches on their way through a model together, a group of layers at a time.

Each pass pauses before a layer that is not yet released. So the layer is measured on inputs that
carry the error of all before it, and yet every batch passes the model only once for each stream.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from jaxoff_torch.engine.batches import Batch, run, running
from jaxoff_torch.engine.checkpoint import Matrix
from jaxoff_torch.engine.lanes import Lane
from jaxoff_torch.engine.layers import Layer
from jaxoff_torch.engine.model import TorchModel
from jaxoff_torch.engine.parking import Parking
from jaxoff_torch.engine.products import Product
from jaxoff_torch.engine.survey import Argument, Rank, Survey, watching_arguments
from jaxoff_torch.engine.weights import Quantized


class Pair(NamedTuple):
    """One batch through the full-precision model, and perhaps through the quantized one."""

    batch: Batch
    exact: Lane
    quantized: Lane | None


class Reading(NamedTuple):
    """What a layer is about to read in one lane, [tokens, in], and to add to, [tokens, out]."""

    inputs: torch.Tensor
    addend: torch.Tensor | None


class Lockstep:
    def __init__(
        self,
        model: TorchModel,
        layers: Sequence[Layer],
        survey: Survey,
        quantized: Quantized | None,
        parking: Parking,
    ) -> None:
        self.survey = survey
        self.ranks = survey.ranks(layers)
        self._model = model
        self._quantized = quantized
        self._parking = parking
        self._waiting = {layer.matrix: layer for layer in layers}
        self._groups: dict[object, list[Layer]] = defaultdict(list)
        for layer in sorted(layers, key=self.ranks.__getitem__):
            self._groups[self._key(layer)].append(layer)
        self._wanted = {each for addends in survey.addends.values() for each in addends}
        self._lanes: dict[Lane, bool] = {}  # with whether each is quantized

    def add(self, batch: Batch, has_second_stream: bool) -> Pair:
        def lane(is_quantized: bool) -> Lane:
            made = Lane(partial(run, self._model, batch), self._parking)
            self._lanes[made] = is_quantized
            return made

        return Pair(batch, lane(False), lane(True) if has_second_stream else None)

    @contextmanager
    def started(self) -> Iterator[None]:
        modules = {each.module for each in self._wanted}
        try:
            with watching_arguments(self._model, modules, self._keep):
                yield
        finally:
            for lane in self._lanes:
                lane.abandon()
            self._parking.close()

    def groups(self) -> Iterator[list[Layer]]:
        """The layers that read one input, in order. Each group is released when the next is due."""
        while True:
            for lane in self._lanes:
                if lane.product is None or not self._pauses_at(lane.product):
                    self._supply(lane)
                    with running(self._model):
                        lane.advance(self._pauses_at)
                    self._parking.settle()
            products = (lane.product for lane in self._lanes if lane.product is not None)
            due = {self._waiting.get(matrix) for each in products for matrix in each.matrices}
            if not (due := due - {None}):
                return
            group = self._groups[self._key(min(filter(None, due), key=self._order))]
            yield group
            for layer in group:
                del self._waiting[layer.matrix]
                self._drop_kept(layer)

    def read(self, lane: Lane, layer: Layer) -> Reading | None:
        """None unless the lane is paused before that layer. `settle` undoes what this fetches."""
        product = lane.product
        if product is None or layer.matrix not in product.matrices:
            return None
        self._parking.fetch(product.operand)
        inputs = product.rows(layer.matrix)
        if layer.expert is not None:
            inputs = inputs[inputs.any(dim=1)]  # it may be given all tokens, with 0 for others'
        addends = [lane.kept.get(each) for each in self.survey.addends.get(layer.role, ())]
        size = len(inputs) * layer.outputs
        if not addends or any(each is None or each.numel() != size for each in addends):
            return Reading(inputs, None)
        self._parking.fetch(addends)
        first, *others = (each.reshape(len(inputs), -1) for each in addends if each is not None)
        return Reading(inputs, sum(others, first))

    def count_rows(self, lane: Lane, layer: Layer) -> int:
        """At most so many will `read` give."""
        product = lane.product
        if product is None or layer.matrix not in product.matrices:
            return 0
        return product.operand.numel() // layer.inputs // len(product.matrices)

    def settle(self) -> None:
        self._parking.settle()

    def finish(self, lane: Lane) -> torch.Tensor:
        """The model's output, once all the groups are released."""
        self._supply(lane)
        with running(self._model):
            return lane.finish()

    def _supply(self, lane: Lane) -> None:
        self._model.weights.supply.quantized = self._quantized if self._lanes[lane] else None

    def _pauses_at(self, product: Product) -> bool:
        return any(self._is_awaited(matrix, product) for matrix in product.matrices)

    def _is_awaited(self, matrix: Matrix, product: Product) -> bool:
        if (layer := self._waiting.get(matrix)) is None:
            return matrix in self.survey.heads  # only the held-out passes need go further
        return product.sums_last_axis == layer.inputs_last

    def _key(self, layer: Layer) -> object:
        return self.survey.leaders.get(layer.role, layer.role), layer.expert

    def _order(self, layer: Layer) -> tuple[Rank, str]:
        return self.ranks[layer], layer.name

    def _keep(self, argument: Argument, tensor: torch.Tensor) -> None:
        if argument in self._wanted and (lane := Lane.current()) is not None:
            lane.kept[argument] = tensor

    def _drop_kept(self, layer: Layer) -> None:
        """What only this layer was still to be measured with."""
        for argument in self.survey.addends.get(layer.role, ()):
            users = (x for x in self._waiting.values() if x.block == layer.block)
            if not any(argument in self.survey.addends.get(x.role, ()) for x in users):
                self._wanted.discard(argument)
                for lane in self._lanes:
                    lane.kept.pop(argument, None)
