"""The exact choice of a grid for each set of layers, from their harms and their costs."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import eye, kron

_TRUST = 0.7  # the power to which estimated sensitivities are raised
_GAP = 1e-3  # under two limits, it can take very long to prove an allocation the best


class Limit(NamedTuple):
    cost: np.ndarray  # integers, [rows, columns]
    budget: int


def temper_harms(harm: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each row drawn towards the others' harm per weight.

    Later blocks repair part of a layer's error, which no estimate here sees. So a bit should move
    only where the difference is clear.
    """
    per_weight = np.maximum(harm.sum(axis=1) / sizes, np.finfo(np.float64).tiny)
    return harm * per_weight[:, None] ** (_TRUST - 1)


def allocate(harm: np.ndarray, *limits: Limit) -> np.ndarray:
    """One column for each row, with the least total harm within the limits.

    This multiple-choice knapsack is solved as an integer program.
    """
    rows, columns = harm.shape
    constraints = [LinearConstraint(kron(eye(rows), np.ones((1, columns))), 1, 1)]
    for cost, budget in limits:
        # Small integers and harms near 1 keep the solver's tolerances from mattering.
        extra = cost - cost.min(axis=1, keepdims=True)
        room = budget - int(cost.min(axis=1).sum())
        unit = max(int(np.gcd.reduce(extra, axis=None)), 1)
        constraints.append(LinearConstraint((extra // unit).reshape(1, -1), 0, room // unit))
    objective = (harm / (np.median(harm) or harm.max() or 1)).ravel()
    options = {"mip_rel_gap": _GAP if len(limits) > 1 else 0}
    solution = milp(
        objective, constraints=constraints, integrality=1, bounds=Bounds(0, 1), options=options
    )
    choice = solution.x.reshape(rows, columns).argmax(axis=1)
    tighter = []
    for cost, budget in limits:
        overshoot = max(int(cost[np.arange(rows), choice].sum()) - budget, 0)
        tighter.append(Limit(cost, budget - overshoot))
    if all(new.budget == old.budget for new, old in zip(tighter, limits, strict=True)):
        return choice
    # Within its tolerance the solver may pass a budget, which a user's size must never do.
    return allocate(harm, *tighter)
