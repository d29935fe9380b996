"""The layer problems of the token embedding and the head.

An error e in a token's entry adds about e^T M e / 2 to the loss each time that the token occurs.
For the embedding, M is the mean of g g^T over the gradients of its rows. For the head it is that of
h h^T over the last hidden states, times how unsure the model is. A tied table has their sum. So a
table is a layer with a column for each token, and M takes the place of its inputs' moments.
"""

from collections.abc import Callable, Collection, Iterator, Mapping

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxoff.fitting.problems.base import LayerProblem, ProblemSource
from jaxoff.fitting.problems.moments import Moments
from jaxoff.models.architecture import Architecture
from jaxoff.parallel.moves import to_numpy
from jaxoff.quant.qarray import QArray
from jaxoff.runtime.backward import Rows
from jaxoff.runtime.tiers import to_device

ANNEALING_STEPS = 3  # a table's channels are much correlated, which multiplies this
UNSURENESS = 0.7  # the mean of 1 - p over the tokens that follow, in ordinary text
_MOST_GRADIENT = 16  # a token's squared gradient counts up to so many times its batch's median
_SCARCITY = np.float32(0.3)


class TableMoments:
    """Sums M over a backward walk, for the tables with these leaf names.

    The embedding's gradients reach the host as rows, so it sums there, and the walk needs no more
    of the device.
    """

    def __init__(self, architecture: Architecture, names: Collection[str]) -> None:
        self._head = architecture.head
        self._embedding = architecture.embedding
        self._sums = {name: np.zeros((architecture.width,) * 2, np.float32) for name in names}
        self._tokens = 0

    def add_final_states(self, states: np.ndarray) -> None:
        """[tokens, width], of a batch's real tokens."""
        self._tokens += len(states)
        if self._head in self._sums:
            self._sums[self._head] += UNSURENESS * (states.T @ states)

    def add_gradients(self, rows: Rows, tokens: int) -> None:
        """The embedding's, of a loss that is a mean over so many tokens."""
        for _, gradients in rows:
            gradients = gradients.reshape(-1, gradients.shape[-1]) * np.float32(tokens)
            energy = (gradients**2).sum(axis=1, keepdims=True)
            if energy.any():
                most = _MOST_GRADIENT * np.median(energy[energy > 0])
                gradients *= np.sqrt(np.minimum(most / (energy + 1e-30), 1))
                self._sums[self._embedding] += gradients.T @ gradients

    def means(self) -> dict[str, np.ndarray]:
        return {name: total / max(self._tokens, 1) for name, total in self._sums.items()}


class Pieces(Mapping[str, jax.Array]):
    """Runs of a table's columns, each of which is read and moved when it is looked up."""

    def __init__(self, readers: Mapping[str, Callable[[], np.ndarray]]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> jax.Array:
        return to_device(self._readers[name]())

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


class TableSource(ProblemSource):
    """All the pieces are one problem, since they share M. `packed` has them, on the host."""

    def __init__(self, pieces: Pieces, moment: np.ndarray, dtype: DTypeLike) -> None:
        self._pieces = pieces
        self._moment = moment
        self._dtype = dtype
        self.packed: dict[str, QArray] = {}

    @property
    def dtype(self) -> DTypeLike:
        return self._dtype

    def problems(self) -> Iterator[LayerProblem]:
        # The solve uses the sums up, and on a CPU they might share the moment's memory.
        sums = Moments(to_device(self._moment[None].copy()))
        yield LayerProblem(self._pieces, sums, to_device(_SCARCITY))

    def accept(self, name: str, kernel: QArray) -> None:
        self.packed[name] = to_numpy(kernel)
