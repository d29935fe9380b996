"""Weights that wait off the device, and visit it in turn."""

from collections.abc import Iterator, Sequence

from jaxoff.names import Leaves
from jaxoff.offload.tiers import pin, to_device


class WeightStream:
    """Sets of weights in order of use. It can be walked any number of times."""

    def __init__(self, items: Sequence[Leaves]) -> None:
        self._waiting = [pin(item) for item in items]

    def __iter__(self) -> Iterator[Leaves]:
        """Each set on the device. It is emptied when the next is asked for, so that it leaves first."""
        for item in self._waiting:
            visiting = to_device(item)
            yield visiting
            visiting.clear()
