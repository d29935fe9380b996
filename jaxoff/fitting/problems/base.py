"""What a source of layers hands to the solver.

A source measures, and knows nothing of how a problem is solved. The solver knows nothing of where a
problem came from. So a new source gets every grid, and a new grid reaches every source.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxoff.fitting.problems.moments import Sums
from jaxoff.quant.qarray import QArray

Tree = TypeVar("Tree")
Matrices = tuple[jax.Array, jax.Array | None]  # a weight, and its residual if it has one


@dataclass(frozen=True)
class LayerProblem:
    """The layers that read one input. They share its moments, and one inverse of them.

    For routed experts, `weights`, `sums` and `scarcity` have a leading axis of experts, and there
    are no `directions`.
    The solve uses `sums`, `directions` and `adapted` up, so that each leaves the device early.

    Attributes:
        weights: by the kernel's name, [in, out], on the device. Each is looked up when its turn
            comes, so that a mapping can read them one at a time.
        sums: as `add_moments` or `add_to_sketch` leaves them.
        scarcity: of the tokens that were summed, as `scarcity_of` gives it.
        writes: the targets of the sums are what the layer's outputs miss. Otherwise they are how
            far its inputs are from those at full precision.
        directions: by kernel, G, [out, out] or the blocks on its diagonal: the moments of the
            gradient of its output. For a kernel without them, all directions count alike.
        adapted: by kernel, its sum with the adapter that stands beside it, if one does.
    """

    weights: Mapping[str, jax.Array]
    sums: Sums
    scarcity: jax.Array
    writes: bool = False
    directions: dict[str, jax.Array] = field(default_factory=dict)
    adapted: dict[str, jax.Array] = field(default_factory=dict)

    @property
    def is_stacked(self) -> bool:
        return self.scarcity.ndim == 1


class ProblemSource(ABC):
    """Poses problems in their order of use, and takes each answer before it poses the next."""

    @property
    def dtype(self) -> DTypeLike:
        """The annealing multiplies in this dtype."""
        return jnp.float32

    @abstractmethod
    def problems(self) -> Iterator[LayerProblem]: ...

    @abstractmethod
    def accept(self, name: str, kernel: QArray) -> None:
        """Keep a solved kernel.

        Later problems should be measured on inputs that carry its error.
        """

    def spread(self, matrices: Matrices) -> Matrices:
        """Laid out on the devices that anneal them."""
        return matrices

    def gather(self, name: str, result: Tree) -> Tree:
        """A result of the annealing, laid out on the devices as that kernel is."""
        return result
