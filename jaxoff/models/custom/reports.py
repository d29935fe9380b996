"""A tree's report.

A user's own dict or module has no place for one, so it goes with the tree's `QArray`s.
"""

from collections.abc import Iterable
from typing import Any

from jaxoff.core.report import Report
from jaxoff.models.names import flatten
from jaxoff.models.params import Params
from jaxoff.quant.qarray import QArray, is_quantized


def attach_report(leaves: Iterable[QArray], report: Report) -> None:
    """It is no part of the pytree, so a transformed leaf has none."""
    for leaf in leaves:
        vars(leaf)["_report"] = report


def report(params: Any) -> Report | None:
    """The figures of the run that quantized these weights, in any kind of tree.

    None if no single run made them, or if they have since gone through `jit` or `tree.map`.
    """
    if isinstance(params, Params):
        return params.report
    first, *others = [
        vars(leaf).get("_report") for leaf in flatten(params).values() if is_quantized(leaf)
    ] or [None]
    return first if all(other is first for other in others) else None
