"""The choice among a method's candidates, by their loss on samples that none was fitted to."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.models.names import Leaves
from jaxoff.parallel.submesh import Submesh
from jaxoff.runtime.store import Store


class Candidate(NamedTuple):
    """Packed weights with their held-out loss. A bank has a loss for each of its experts.

    The outputs of the two sets of samples are kept where they came by the way.
    """

    weights: Leaves
    loss: np.ndarray
    trained: bool = False
    held_out_outputs: Store | None = None
    training_outputs: Store | None = None


class Choice(NamedTuple):
    best: Candidate
    plain_loss: np.ndarray
    untrained_loss: np.ndarray | None  # the least before the training, if there was one

    @property
    def kept_plain(self) -> bool:
        return self.best.loss is self.plain_loss


def choose(candidates: Iterator[Candidate], early_stop: int, submesh: Submesh) -> Choice:
    """The first candidate is plain rounding. The others are made only when they are asked for.

    Each expert of a bank chooses and stops by itself, so that the bank's size changes no result.
    """
    best = next(candidates)
    plain_loss = best.loss
    untrained_loss = None
    stale_epochs = np.zeros(best.loss.shape, int)
    has_stopped = np.zeros(best.loss.shape, bool)
    for candidate in candidates:
        if candidate.trained:
            if untrained_loss is None:
                untrained_loss = best.loss
            wins = (candidate.loss < best.loss) & ~has_stopped
            stale_epochs = np.where(wins, 0, stale_epochs + 1)
            has_stopped |= ~np.isfinite(candidate.loss)
            if early_stop:
                has_stopped |= stale_epochs >= early_stop
        else:
            # An expert without held-out tokens has a loss of 0. It takes the solve, and keeps it.
            wins = candidate.loss <= best.loss
        best = _keep_winners(best, candidate, wins, submesh)
        del candidate  # the next one needs its room
        if has_stopped.all():
            break
    return Choice(best, plain_loss, untrained_loss)


def _keep_winners(old: Candidate, new: Candidate, wins: np.ndarray, submesh: Submesh) -> Candidate:
    if wins.all():
        return new
    if not wins.any():
        return old
    weights = _select_experts(submesh.whole(wins), new.weights, old.weights)
    return Candidate(weights, np.where(wins, new.loss, old.loss))


@jax.jit
def _select_experts(wins: jax.Array, new: Leaves, old: Leaves) -> Leaves:
    def select(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(wins, range(1, new.ndim)), new, old)

    return jax.tree.map(select, new, old)
