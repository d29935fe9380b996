import jax.numpy as jnp
import numpy as np

from jaxoff import Parallel
from jaxoff.fitting.held_out import Candidate, choose
from jaxoff.parallel.submesh import submeshes_of


def chosen(losses, early_stop=0):
    """Each expert's candidate, and how many were made. The third and later ones are trained."""
    made = []

    def candidates():
        for number, loss in enumerate(map(np.array, losses)):
            made.append(number)
            yield Candidate({"number": jnp.full(loss.shape, number)}, loss, trained=number > 1)

    choice = choose(candidates(), early_stop, submeshes_of(Parallel())[0])
    return choice.best.weights["number"].tolist(), len(made)


def test_the_least_loss_wins_and_one_that_is_not_finite_ends_the_training():
    assert chosen([3.0, 4.0, 2.0, 2.5]) == (2, 4)
    assert chosen([3.0, 4.0, 5.0]) == (0, 3)
    assert chosen([3.0, 2.0, np.nan, 1.0]) == (1, 3)


def test_an_expert_without_held_out_tokens_keeps_the_solve():
    assert chosen([[0.0, 3.0], [0.0, 2.0], [0.0, 1.0]]) == ([1, 2], 3)


def test_each_expert_stops_early_as_it_would_alone():
    losses = np.array([[5, 5], [4, 4], [4, 3], [1, 2], [1, 2], [0, 0]], float)
    assert chosen(losses, early_stop=1) == ([1, 3], 5)
    assert [chosen(each, early_stop=1)[0] for each in losses.T] == [1, 3]
