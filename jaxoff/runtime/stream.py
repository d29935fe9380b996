"""Weights that wait on some tier, and visit the device a group at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax

from jaxoff.models.names import Leaves
from jaxoff.parallel.moves import ordered_collectives
from jaxoff.parallel.submesh import DEVICE, PINNED
from jaxoff.runtime.tiers import Placement, prefetch_map, read_in, to_device


class WeightSet(NamedTuple):
    leaves: Leaves
    place: Callable[..., Leaves]  # (leaves, kind=DEVICE): onto the devices that use them


class WeightStream:
    """Groups of weight sets, in order of use. It can be walked any number of times.

    On the "disk" tier the leaves stay as they are, mapped from their own files, and only what is in
    flight is pinned.
    """

    def __init__(self, groups: Sequence[Sequence[WeightSet]], placement: Placement) -> None:
        self._visiting: list[Leaves] = []
        kind = {"device": DEVICE, "host": PINNED}.get(placement.weights)
        # Laying device arrays out anew may take collectives, which two threads must not issue side
        # by side.
        shared = placement.parallel.devices > 1 and any(
            _on_devices(item) for group in groups for item in group
        )
        self._prefetch = placement.prefetch and kind != DEVICE and not (shared and kind is None)
        self._fetch = _read if kind is None else lambda item: to_device(item.leaves)

        def to_tier(item: WeightSet) -> WeightSet:
            return (
                item._replace(leaves=read_in(partial(item.place, kind=kind), item.leaves))
                if kind
                else item
            )

        self._groups = [list(map(to_tier, group)) for group in groups]

    def visits(self, backwards: bool = False) -> Iterator[list[Leaves]]:
        """Each group on the device.

        Its sets are emptied when the next is asked for, so that they leave first.
        """
        groups = self._groups[:: -1 if backwards else 1]
        for visiting in prefetch_map(
            lambda group: list(map(self._fetch, group)), groups, self._prefetch
        ):
            self._visiting = visiting
            yield visiting
            for leaves in visiting:
                leaves.clear()

    def close(self) -> None:
        """Let go of every weight, also of those that an abandoned walk still holds."""
        for leaves in (*(item.leaves for group in self._groups for item in group), *self._visiting):
            leaves.clear()


def _read(item: WeightSet) -> Leaves:
    if not _on_devices(item):
        return to_device(read_in(partial(item.place, kind=PINNED), item.leaves))
    with ordered_collectives():
        return read_in(item.place, item.leaves)


def _on_devices(item: WeightSet) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(item.leaves))
