"""The grids among which a size lets the layers choose, and the choice, once the harms are known."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.fitting.allocation import Limit, allocate, temper_harms
from jaxoff.quant.grids.base import Grid


class Proxy(NamedTuple):
    """The one grid on which the blocks' layers are measured.

    A layer's harm on each of its options is its harm on this grid, times a known ratio.
    """

    grid: Grid
    ratios: Mapping[str, Sequence[float]]  # by layer of a block, one for each option


@dataclass(frozen=True)
class Choices:
    """Sets of layers that must share a grid, and what each set costs on each of its options.

    Attributes:
        grids: by layer, all that is settled. Those of the layers in `sets` only stand in.
        sizes: the number of weights of each set.
        labels: for each column of `cost`, its width or its name. They are part of a job's name.
        options: by layer, its grid in each column.
        cost: integers, [sets, columns]. The chosen ones may add up to `budget`.
        code_bits: a second limit, on the codes alone, where `cost` counts the scales too.
        rounds_head_inputs: the runtime rounds the head's inputs to 8 bits, in blocks as long as
            those of the head's grid.
    """

    grids: Mapping[str, Grid]
    sets: list[list[str]]
    sizes: list[int]
    labels: tuple[int | str, ...]
    options: Mapping[str, tuple[Grid, ...]]
    cost: np.ndarray
    budget: int
    code_bits: Limit | None = None
    proxy: Proxy | None = None
    rounds_head_inputs: bool = False

    def at(self, columns: Iterable[int]) -> dict[str, Grid]:
        """Each layer's grid, with a column for each set."""
        grids = dict(self.grids)
        for layers, column in zip(self.sets, columns, strict=True):
            grids |= {layer: self.options[layer][column] for layer in layers}
        return grids

    def provisional(self) -> dict[str, Grid]:
        """An allocation of about the final size, for planning: as even as the budget allows."""
        columns = np.zeros(len(self.sets), int)
        room = self.budget - self.cost[:, 0].sum()
        for steps in np.diff(np.maximum.accumulate(self.cost, axis=1)).T:
            widened = np.cumsum(steps) <= room
            columns += widened
            room -= steps[widened].sum()
            if not widened.all():
                break
        return self.at(columns)

    def least_harmful(self, harms: Mapping[str, np.ndarray], is_solved: bool) -> np.ndarray:
        """A column for each set. `harms` has, by layer, the harm of each of its options."""
        harm = np.array([sum(harms[layer] for layer in layers) for layers in self.sets])
        if not np.isfinite(harm).all():
            raise JaxoffError(
                "The model's gradients are not finite, so no widths can be chosen. "
                "Pass bits instead."
            )
        if is_solved:
            harm = temper_harms(harm, np.array(self.sizes))
        limits = [Limit(self.cost, self.budget)]
        if self.code_bits is not None:
            limits.append(self.code_bits)
        return allocate(harm, *limits)
