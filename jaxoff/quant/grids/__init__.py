"""A file for each kind of grid. `base.py` has the interface."""

from jaxoff.core.plugins import classes_in
from jaxoff.quant.grids.base import Grid

GRIDS: dict[str, type[Grid]] = classes_in(__name__, "kind")
