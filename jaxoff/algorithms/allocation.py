"""Bit widths for a size: each layer's harm at each width, and the exact choice among them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import eye, kron

from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import plain_latent

_TRUST = 0.7  # the power to which estimated sensitivities are raised


@partial(jax.jit, static_argnums=2)
def estimate_harms(fisher: jax.Array, weight: jax.Array, grids: tuple[Grid, ...]) -> jax.Array:
    """To second order, what rounding to each grid adds to the loss, up to a common factor."""
    errors = (grid.fake_quant(plain_latent(weight, grid)) - weight for grid in grids)
    return jnp.stack([(fisher * error**2).sum() for error in errors])


def temper_harms(harm: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each row drawn towards the others' harm per weight.

    Later blocks repair part of a layer's error, which no estimate here sees. So a bit should move only
    where the difference is clear.
    """
    per_weight = np.maximum(harm.sum(axis=1) / sizes, np.finfo(np.float64).tiny)
    return harm * per_weight[:, None] ** (_TRUST - 1)


def allocate(harm: np.ndarray, cost: np.ndarray, budget: int) -> np.ndarray:
    """One column for each row, with the least total harm at a total integer cost within the budget.

    This multiple-choice knapsack is solved to optimality as an integer program.
    """
    rows, columns = harm.shape
    extra = cost - cost.min(axis=1, keepdims=True)
    # Small integers and harms near 1 keep the solver's tolerances from mattering.
    unit = max(int(np.gcd.reduce(extra, axis=None)), 1)
    room = (budget - int(cost.min(axis=1).sum())) // unit
    one_choice_each = LinearConstraint(kron(eye(rows), np.ones((1, columns))), 1, 1)
    constraints = [one_choice_each, LinearConstraint((extra // unit).reshape(1, -1), 0, room)]
    objective = (harm / (np.median(harm) or harm.max() or 1)).ravel()
    solution = milp(objective, constraints=constraints, integrality=1, bounds=Bounds(0, 1), options={"mip_rel_gap": 0})
    choice = solution.x.reshape(rows, columns).argmax(axis=1)
    overshoot = int(cost[np.arange(rows), choice].sum()) - budget
    return choice if overshoot <= 0 else allocate(harm, cost, budget - overshoot)
