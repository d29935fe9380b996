"""What one plain pass shows of a model: the order of its layers, and what they read and add to."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jaxoff_torch.engine.batches import Batch, run
from jaxoff_torch.engine.checkpoint import Matrix
from jaxoff_torch.engine.layers import Layer
from jaxoff_torch.engine.model import TorchModel
from jaxoff_torch.engine.products import Product, product_in
from jaxoff_torch.engine.streamed import Streamed

aten = torch.ops.aten
Rank = tuple[float, ...]


class Argument(NamedTuple):
    """Of a call of the module with that name, by its position or its keyword."""

    module: str
    slot: int | str


@dataclass
class Survey:
    """The first three go by a layer's role.

    Attributes:
        order: each one's place among the products.
        leaders: the first that reads the very tensor which this one reads.
        addends: the tensors that exist before its product, and that its output is then added to,
            as a residual stream is.
        heads: the matrices that are first multiplied by after all the layers.
    """

    order: dict[str, int] = field(default_factory=dict)
    leaders: dict[str, str] = field(default_factory=dict)
    addends: dict[str, list[Argument]] = field(default_factory=dict)
    heads: set[Matrix] = field(default_factory=set)

    def ranks(self, layers: Iterable[Layer]) -> dict[Layer, Rank]:
        """Passes reach the layers in this order. They go through routed experts one at a time."""
        places = {layer: self.order.get(layer.role, math.inf) for layer in layers}
        banks: dict[str, float] = {}
        for layer, place in places.items():
            if layer.expert is not None:
                bank = layer.role.rpartition(".")[0]
                banks[bank] = min(banks.get(bank, place), place)
        return {
            layer: (place, 0, place)
            if layer.expert is None
            else (banks[layer.role.rpartition(".")[0]], layer.expert, place)
            for layer, place in places.items()
        }


def survey_model(
    model: TorchModel, layers: Sequence[Layer], batches: Sequence[Batch]
) -> tuple[Survey, list[torch.Tensor]]:
    """Also returns the model's outputs. The batch that passes most of it should come first."""
    watcher = _Watcher({layer.matrix: layer for layer in layers})
    prefixes = tuple({f"{layer.block}." for layer in layers})
    inside = [name for name, _ in model.module.named_modules() if f"{name}.".startswith(prefixes)]
    with watching_arguments(model, inside, watcher.see_argument), torch.no_grad(), watcher:
        outputs = [run(model, batch).cpu() for batch in batches]
    return watcher.survey, outputs


@contextmanager
def watching_arguments(model: TorchModel, modules: Iterable[str], see: Any) -> Iterator[None]:
    """Calls `see(argument, tensor)` whenever one of those modules is called."""

    def hook(name: str, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        for slot, value in (*enumerate(args), *kwargs.items()):
            if _is_activation(value):
                see(Argument(name, slot), value)  # type: ignore[arg-type]

    with ExitStack() as stack:
        for name in modules:
            module = model.module.get_submodule(name)
            handle = module.register_forward_pre_hook(partial(hook, name), with_kwargs=True)
            stack.callback(handle.remove)
        yield


class _Watcher(TorchDispatchMode):
    """It knows tensors by their storage, which views share and which dies with them."""

    def __init__(self, layers: Mapping[Matrix, Layer]) -> None:
        super().__init__()
        self.survey = Survey()
        self._layers = layers
        self._clock = count()
        self._others: set[Matrix] = set()
        self._readers: WeakKeyDictionary[Any, dict[Any, str]] = WeakKeyDictionary()
        # When each tensor was an argument, and of what.
        self._arguments: WeakKeyDictionary[Any, list[tuple[int, Argument]]] = WeakKeyDictionary()
        # The layers whose outputs each tensor is a sum of, among other things.
        self._terms: WeakKeyDictionary[Any, list[Layer]] = WeakKeyDictionary()

    def see_argument(self, argument: Argument, tensor: torch.Tensor) -> None:
        if _is_whole(tensor):
            seen = self._arguments.setdefault(tensor.untyped_storage(), [])
            seen.append((next(self._clock), argument))

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        if (found := product_in(operator, args, kwargs)) is not None:
            self._see_product(found, result)
        elif operator in (aten.add.Tensor, aten.add_.Tensor) and not kwargs:
            self._see_sum(args[0], args[1], result)
        elif operator is aten.clone.default and _is_whole(args[0]):
            self._terms[result.untyped_storage()] = self._terms_of(args[0])
        return result

    def _see_product(self, product: Product, result: torch.Tensor) -> None:
        survey = self.survey
        matrix = product.matrices[0]
        layer = self._layers.get(matrix)
        if layer is None and matrix not in self._others:
            self._others.add(matrix)
            survey.heads.add(matrix)
        if layer is None or layer.role in survey.order:
            return
        survey.heads.clear()
        survey.order[layer.role] = next(self._clock)
        operand = product.operand
        view = operand.storage_offset(), operand.shape, operand.stride(), operand._version
        readers = self._readers.setdefault(operand.untyped_storage(), {})
        key = view, layer.block, layer.expert, layer.inputs
        survey.leaders[layer.role] = readers.setdefault(key, layer.role)
        if layer.expert is None and not product.is_flipped:
            self._terms[result.untyped_storage()] = [layer]

    def _see_sum(self, left: Any, right: Any, result: torch.Tensor) -> None:
        terms = []
        for own, other in ((left, right), (right, left)):
            if _is_whole(own) and own.numel() == result.numel():
                terms += self._terms_of(own)
                if _is_whole(other) and other.shape == own.shape:
                    self._see_addend(self._terms_of(own), other)
        if _is_whole(result):
            self._terms[result.untyped_storage()] = terms

    def _see_addend(self, layers: list[Layer], addend: torch.Tensor) -> None:
        for layer in layers:
            for time, argument in reversed(self._arguments.get(addend.untyped_storage(), [])):
                is_inside = f"{argument.module}.".startswith(f"{layer.block}.")
                if is_inside and time < self.survey.order[layer.role]:
                    self.survey.addends.setdefault(layer.role, []).append(argument)
                    break

    def _terms_of(self, tensor: torch.Tensor) -> list[Layer]:
        return self._terms.get(tensor.untyped_storage(), [])


def _is_activation(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point() and not isinstance(value, Streamed)


def _is_whole(value: Any) -> bool:
    """Whether it is all of its storage, in order."""
    return (
        _is_activation(value)
        and value.is_contiguous()
        and value.nbytes == value.untyped_storage().nbytes()
    )
