"""A file for each kind of grid. `base.py` has the interface.

A class here that sets `kind` is found by that alone. One from elsewhere takes `register_grid`.
"""

from typing import TypeVar

from jaxoff.core.errors import JaxoffError
from jaxoff.core.plugins import classes_in
from jaxoff.core.recipes import GRID_NAMES
from jaxoff.quant.grids.base import Grid

GRIDS: dict[str, type[Grid]] = classes_in(__name__, "kind")
_BUILT_IN = frozenset(GRIDS)
GridClass = TypeVar("GridClass", bound=type[Grid])


def register_grid(grid_class: GridClass) -> GridClass:
    """A class decorator, after which `Config`, rules and `load` know the grid by its `kind`.

    A later class of that kind takes its place, as when a notebook's cell runs again.
    """
    kind = vars(grid_class).get("kind")
    if not isinstance(kind, str) or kind in _BUILT_IN:
        raise JaxoffError(
            f"{grid_class.__name__}.kind is {kind!r}; expected a name that no built-in grid has."
        )
    GRIDS[kind] = grid_class
    if kind not in GRID_NAMES:
        GRID_NAMES.append(kind)
    return grid_class
