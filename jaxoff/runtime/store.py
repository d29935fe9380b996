"""Batches of activations that wait off the device, and come back to it one at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import jax
from numpy.typing import DTypeLike

from jaxoff.parallel.submesh import Submesh
from jaxoff.runtime.rows import TokenRows
from jaxoff.runtime.tiers import to_device, to_host


class Store:
    """Written once from start to end, then read in that order any number of times.

    There is no random access, so that `DiskStore` can stand in. Its memory goes when the last
    reference does. A batch comes back to the devices that it came from, and each process keeps only
    their shards.
    """

    def __init__(self, submesh: Submesh, on_device: bool = False) -> None:
        self.submesh = submesh  # where a walk starts
        self._on_device = on_device
        self._batches = list[Any]()

    def append(self, batch: Any) -> None:
        """Add a pytree of arrays."""
        self._keep(
            jax.tree.map(
                lambda leaf: leaf if isinstance(leaf, jax.Array) else self.submesh.batch(leaf),
                batch,
            )
        )

    def _keep(self, batch: Any) -> None:
        # One batch may be in flight. More would pile up on the device, since dispatch does not
        # wait.
        jax.block_until_ready(self._batches[-1:])
        self._batches.append(to_device(batch) if self._on_device else to_host(batch))

    def __iter__(self) -> Iterator[Any]:
        """The batches, on the device."""
        return map(to_device, self._batches)

    def __len__(self) -> int:
        return len(self._batches)

    def empty_like(self) -> "Store":
        """A new store on the same tier."""
        return Store(self.submesh, self._on_device)

    def rows(self, count: int, width: int, dtype: DTypeLike) -> TokenRows:
        """Room for what must be read by token."""
        return TokenRows(count, width, dtype, folder=None)

    def flush(self) -> None:
        """Called after the last `append`. Only a store on disk holds anything back."""

    def fill(self, batches: Iterable[Any]) -> Self:
        for batch in batches:
            self.append(batch)
        self.flush()
        return self

    def keeping(self, batches: Iterable[Any]) -> Iterator[Any]:
        """`fill`, for a caller who uses each batch on its way here, which saves reading it back."""
        for batch in batches:
            self.append(batch)
            yield batch
        self.flush()

    def map(self, function: Callable[[Any], Any]) -> "Store":
        return self.empty_like().fill(map(function, self))


def tokens_in(flows: Store) -> int:
    """With the padding."""
    return len(flows) * next(iter(flows))["mask"].size if len(flows) else 0


def first_tokens(flows: Store, count: int) -> Iterator[Any]:
    """The first batches, up to about so many tokens.

    Whole runs of 8 samples, so that most batch sizes agree.
    """
    samples = 0
    for flow in flows:
        yield flow
        rows, length = flow["mask"].shape
        samples += rows
        if samples >= -(-count // (8 * length)) * 8:
            return


def fold(step: Callable[..., Any], state: Any, *stores: Iterable[Any]) -> Any:
    """`state = step(state, *batches)` over stores of equal length."""
    for batches in zip(*stores, strict=True):
        # These batches are already on their way. Waiting here keeps later ones from queuing behind
        # them.
        state = step(jax.block_until_ready(state), *batches)
    return state
