"""Weights that wait on some tier, and visit the device a group at a time."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxoff.names import Leaves
from jaxoff.offload.tiers import Placement, one_ahead, read_in, to_device, to_host


class WeightStream:
    """Groups of weight sets, in order of use. It can be walked any number of times.

    On the "disk" tier the leaves stay as they are, mapped from their own files, and only what is in
    flight is pinned.
    """

    def __init__(self, groups: Sequence[Sequence[Leaves]], placement: Placement) -> None:
        self._placement = placement
        self._visiting: list[Leaves] = []
        move = {"device": to_device, "host": to_host}.get(placement.weights)
        self._groups = [[read_in(move, item) if move else item for item in group] for group in groups]

    def visits(self, backwards: bool = False) -> Iterator[list[Leaves]]:
        """Each group on the device. Its sets are emptied when the next is asked for, so that they leave first."""
        prefetch = self._placement.prefetch and self._placement.weights != "device"
        for visiting in one_ahead(_fetch, self._groups[:: -1 if backwards else 1], prefetch):
            self._visiting = visiting
            yield visiting
            for item in visiting:
                item.clear()

    def close(self) -> None:
        """Let go of every weight, also of those that an abandoned walk still holds."""
        for group in (*self._groups, self._visiting):
            for item in group:
                item.clear()


def _fetch(group: Sequence[Leaves]) -> list[Leaves]:
    def pin_unpinned(item: Leaves) -> Leaves:
        return jax.tree.map(lambda leaf: to_host(leaf) if isinstance(leaf, np.ndarray) else leaf, item)

    return [to_device(read_in(pin_unpinned, item)) for item in group]
