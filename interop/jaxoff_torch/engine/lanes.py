"""A model's own forward pass over one batch, which can pause before any operator.

The pass has a thread, but only as a place to keep its stack. It hands each operator to the caller's
thread and waits for the result. So one thing happens at a time, in a fixed order, and the libraries
keep one pool of workers and one workspace, however many passes there are.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from jaxoff_torch.engine.parking import Parking
from jaxoff_torch.engine.products import Product, product_in
from jaxoff_torch.engine.streamed import is_view

_of_thread = threading.local()


class _Call(NamedTuple):
    operator: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]


class _Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None

    def get(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class _Abandoned(BaseException):
    """Unwinds a pass, past any handler in the model's code."""


class Lane:
    """
    Attributes:
        product: the one before which it is paused.
        kept: tensors that the model's hooks put aside for whoever measures that product.
    """

    def __init__(self, forward: Callable[[], torch.Tensor], parking: Parking) -> None:
        self.product: Product | None = None
        self.kept: dict[Any, torch.Tensor] = {}
        self._parking = parking
        self._from_pass: SimpleQueue[_Call | _Outcome] = SimpleQueue()
        self._to_pass: SimpleQueue[_Outcome] = SimpleQueue()
        self._latest: _Call | _Outcome | None = None
        self._thread = threading.Thread(target=self._run, args=(forward,), daemon=True)

    @staticmethod
    def current() -> "Lane | None":
        """For a hook: the lane whose pass is calling it."""
        return getattr(_of_thread, "lane", None)

    def advance(self, pauses_at: Callable[[Product], bool]) -> None:
        """Go on until such a product, or to the end."""
        if self._thread.ident is None:
            self._thread.start()
            self._latest = self._from_pass.get()
        while isinstance(self._latest, _Call):
            self.product = product_in(*self._latest)
            if self.product is not None and pauses_at(self.product):
                return
            self.product = None
            self._answer(_Outcome(self._execute(self._latest)))
        assert self._latest is not None
        self._latest.get()

    def finish(self) -> torch.Tensor:
        """The pass's result."""
        self.advance(lambda product: False)
        assert isinstance(self._latest, _Outcome)
        result = self._latest.get()
        self._parking.fetch(result)
        self.abandon()
        return result

    def abandon(self) -> None:
        # Asking until it ends is right wherever an interrupt has left the exchange.
        while self._thread.is_alive():
            self._to_pass.put(_Outcome(error=_Abandoned()))
            self._thread.join(0.01)
        self._latest = _Outcome()
        self.product = None
        self.kept.clear()

    def _execute(self, call: _Call) -> Any:
        self._parking.fetch((call.args, call.kwargs))
        with torch.no_grad():
            result = call.operator(*call.args, **call.kwargs)
        self._parking.track(result, (call.args, call.kwargs))
        return result

    def _answer(self, outcome: _Outcome) -> None:
        self._latest = None
        self._to_pass.put(outcome)
        del outcome  # the pass alone decides how long its tensors live
        self._latest = self._from_pass.get()

    def _run(self, forward: Callable[[], torch.Tensor]) -> None:
        _of_thread.lane = self
        outcome = _Outcome()
        with suppress(_Abandoned):
            try:
                with torch.no_grad(), _HandingOver(self._hand_over):
                    outcome = _Outcome(forward())
            except Exception as error:  # noqa: BLE001 - the caller's thread raises it
                outcome = _Outcome(error=error)
        self._from_pass.put(outcome)

    def _hand_over(self, call: _Call) -> Any:
        if is_view(call.operator):
            # Autograd must see a view being made in this thread, and a view computes nothing.
            self._parking.fetch(call.args)
            return call.operator(*call.args, **call.kwargs)
        self._from_pass.put(call)
        return self._to_pass.get().get()


class _HandingOver(TorchDispatchMode):
    def __init__(self, hand_over: Callable[[_Call], Any]) -> None:
        super().__init__()
        self._hand_over = hand_over

    # The base class also saves and restores global flags, which passes that overlap would confuse.
    def __enter__(self) -> None:
        _push_mode(self)

    def __exit__(self, *exception: object) -> None:
        _pop_mode()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return self._hand_over(_Call(operator, args, kwargs or {}))
