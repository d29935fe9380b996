"""Grids for a size: each layer's harm on each grid, and the exact choice among them."""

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
    options = {"mip_rel_gap": _GAP * (len(limits) > 1)}
    solution = milp(
        objective, constraints=constraints, integrality=1, bounds=Bounds(0, 1), options=options
    )
    choice = solution.x.reshape(rows, columns).argmax(axis=1)
    overshoots = [
        max(int(cost[np.arange(rows), choice].sum()) - budget, 0) for cost, budget in limits
    ]
    tighter = (
        Limit(cost, budget - over) for (cost, budget), over in zip(limits, overshoots, strict=True)
    )
    return allocate(harm, *tighter) if any(overshoots) else choice
