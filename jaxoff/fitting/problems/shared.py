"""The one-stream problems of a ladder. They do not depend on the grids, so its sizes share them.

The first size measures a block. Later ones read its sums back, and also each kernel that an earlier
size has solved on the same grid. The result is that of the size made alone.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.fitting.problems.one_stream import OneStreamSource
from jaxoff.fitting.problems.staged import StageSource
from jaxoff.models.names import Leaves
from jaxoff.parallel.moves import fetch_whole, move_array
from jaxoff.quant.qarray import QArray, describe_grid
from jaxoff.runtime.shared import Shared
from jaxoff.runtime.store import Store, tokens_in


class SharedSource(OneStreamSource):
    def __init__(self, shared: Shared, steps: int | None, *arguments: Any) -> None:
        """`shared` is the block's own, and `steps` are those of the solve."""
        self._shared = shared
        self._steps = steps
        self._is_measured = self.is_measured(shared)
        super().__init__(*arguments)
        if self._is_measured:
            self._directions = self._read("directions")
        else:
            self._directions = Leaves()
            for index in range(len(self.blueprint.sublayers)):
                self._directions |= fetch_whole(super().directions(index))
            shared.at("directions").write(self._directions)

    @classmethod
    def sharing(cls, shared: Shared, steps: int | None) -> Callable[..., StageSource]:
        return partial(cls, shared, steps)

    @classmethod
    def is_measured(cls, shared: Shared) -> bool:
        return shared.at("sums").exists() and shared.at("directions").exists()

    def run_reference(self, weights: Leaves) -> Store:
        if self._is_measured:
            self._read_sums()
            return StageSource.run_reference(self, weights)
        if not len(self.reference):  # the walk has left the samples behind, trusting the store
            raise _changed()
        outputs = super().run_reference(weights)
        sums = fetch_whole(jax.tree.leaves(self.sums))
        tokens = {"tokens": np.array([tokens_in(self.reference)])}
        self._shared.at("sums").write(tokens | {str(at): each for at, each in enumerate(sums)})
        return outputs

    def directions(self, index: int) -> Leaves:
        """Each sublayer takes its own out of these."""
        return self.submesh.whole(self._directions)

    def unsolved_among(self, layers: Iterable[str]) -> list[str]:
        unsolved = []
        for name in self.quantized_among(layers):
            parts = self._kernel(name).read()
            if parts is None:
                unsolved.append(name)
                continue
            kernel = QArray.on_grid(dict(parts), self.blueprint.shapes[name], self.grids[name])
            super().accept(name, self.gather(name, kernel))
        return unsolved

    def accept(self, name: str, kernel: QArray) -> None:
        parts = {key: part for key, part in kernel.parts.items() if part is not None}
        self._kernel(name).write(fetch_whole(parts))
        super().accept(name, kernel)

    def _kernel(self, name: str) -> Shared:
        precision = self.blueprint.compute.precision
        return self._shared.at(name, describe_grid(self.grids[name]), self._steps, precision)

    def _read_sums(self) -> None:
        kept = self._read("sums")
        zeros, structure = jax.tree.flatten(self.zero_sums(int(kept["tokens"][0])))
        # The solve uses the sums up, and on a CPU they would share the memory of what was read.
        sums = [move_array(kept[str(at)], each.sharding).copy() for at, each in enumerate(zeros)]
        self.sums = jax.tree.unflatten(structure, sums)

    def _read(self, name: str) -> Leaves:
        if (arrays := self._shared.at(name).read()) is None:
            raise _changed()
        return arrays


def _changed() -> JaxoffError:
    return JaxoffError(
        "What an earlier size measured has changed on disk during this job. Check the disk. The "
        "same command measures it again, and keeps the finished blocks."
    )
