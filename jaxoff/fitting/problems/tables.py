"""The layer problems of the token embedding and the head.

An error e in a token's entry adds about e^T M e / 2 to the loss each time that the token occurs.
For the embedding, M is the mean of g g^T over the gradients of its rows. For the head it is that of
h h^T over the last hidden states, times how unsure the model is. A tied table has their sum. So a
table is a layer with a column for each token, and M takes the place of its inputs' moments.
"""

from collections.abc import Callable, Collection, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxoff.core.compute import Compute
from jaxoff.fitting.problems.base import LayerProblem, ProblemSource
from jaxoff.fitting.problems.moments import Moments, add_moments, finish_moments
from jaxoff.models.architecture import Architecture
from jaxoff.models.parts.sublayer import Terms
from jaxoff.parallel.moves import to_numpy
from jaxoff.parallel.submesh import host_device
from jaxoff.quant.qarray import QArray
from jaxoff.quant.solver import damping
from jaxoff.runtime.backward import Rows
from jaxoff.runtime.tiers import to_device

ANNEALING_STEPS = 3  # a table's channels are much correlated, which multiplies this
UNSURENESS = 0.7  # the mean of 1 - p over the tokens that follow, in ordinary text
_MOST_GRADIENT = 16  # a token's squared gradient counts up to so many times its batch's median
_SCARCITY = np.float32(0.3)
_HEDGE = 0.5  # so much more scarcity at one token for each channel


class TableMoments:
    """Sums M over a backward walk, for the tables with these leaf names.

    It sums on the host, where the embedding's gradients arrive, so the walk needs no more of the
    device.
    """

    def __init__(self, architecture: Architecture, names: Collection[str]) -> None:
        self._head = architecture.head.name
        self._embedding = architecture.embedding
        shape = 1, architecture.width, architecture.width
        self._sums = {
            name: Moments(jax.device_put(np.zeros(shape, np.float32), host_device()))
            for name in names
        }
        self._tokens = 0

    def add_final_states(self, hidden: np.ndarray, mask: np.ndarray) -> None:
        """A batch's, [batch, length, width]. `mask` is false on its padding."""
        self._tokens += int(mask.sum())
        if self._head in self._sums:
            self._add(self._head, np.where(mask[..., None], hidden, 0), UNSURENESS * mask)

    def add_gradients(self, rows: Rows, tokens: int) -> None:
        """The embedding's, of a loss that is a mean over so many tokens."""
        for _, gradients in rows:
            gradients = gradients * np.float32(tokens)
            energy = (gradients**2).sum(axis=-1)
            if energy.any():
                most = _MOST_GRADIENT * np.median(energy[energy > 0])
                self._add(self._embedding, gradients, np.minimum(most / (energy + 1e-30), 1))

    def means(self) -> dict[str, np.ndarray]:
        """M, by table. The sums are used up."""
        grams = {name: np.asarray(finish_moments(sums).gram) for name, sums in self._sums.items()}
        tokens = max(self._tokens, 1)
        return {name: _hedged(gram / tokens, tokens) for name, gram in grams.items()}

    def _add(self, name: str, vectors: np.ndarray, token_weights: np.ndarray) -> None:
        batch = vectors.reshape(1, -1, vectors.shape[-1]), token_weights.reshape(1, -1)
        self._sums[name] = _add_vectors(self._sums[name], *jax.device_put(batch, host_device()))


def _hedged(moment: np.ndarray, tokens: int) -> np.ndarray:
    """Few tokens for each channel miss directions that matter, so the diagonal counts for more."""
    scarcity = min(_HEDGE * len(moment) / tokens, 1)
    return moment + np.diag(damping(jnp.asarray(np.diag(moment)), scarcity))


@jax.jit
def _add_vectors(sums: Moments, vectors: jax.Array, token_weights: jax.Array) -> Moments:
    """A table has no target but itself, so its sums have no `cross`, and the target is not read."""
    return add_moments(sums, Terms(vectors, vectors, token_weights), Compute())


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
