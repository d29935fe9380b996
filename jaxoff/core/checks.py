"""Checks of single settings, each with the same kind of message."""

import math
import reprlib
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from jaxoff.core.errors import JaxoffError
from jaxoff.core.sizes import parse_bytes


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise JaxoffError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}.")


def check_integer(
    name: str, value: Any, low: int, high: float = math.inf, also: Collection[Any] = ()
) -> None:
    if isinstance(value, str | None) and value in also:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        span = (
            f"of at least {low}"
            if high == math.inf
            else f"from {low} to {high}"
            if high > low
            else f"of {low}"
        )
        others = "".join(f", or {other!r}" for other in also)
        raise JaxoffError(f"{name} is {value!r}; expected an integer {span}{others}.")


def check_number(
    name: str, value: Any, below: float = math.inf, also: Collection[Any] = ()
) -> None:
    """A finite number in [0, below)."""
    if isinstance(value, str | None) and value in also:
        return
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        others = "".join(f", or {other!r}" for other in also)
        raise JaxoffError(f"{name} is {value!r}; expected a number of at least 0{limit}{others}.")


def check_size(name: str, value: Any) -> None:
    try:
        if value is not None:
            parse_bytes(value)
    except ValueError:
        raise JaxoffError(
            f"{name} is {value!r}; expected a size such as '6GiB' or '500MB', or bytes."
        ) from None


def check_kind(name: str, value: Any, kind: Any, optional: bool = False) -> None:
    if not isinstance(value, kind) and not (optional and value is None):
        raise JaxoffError(f"{name} is {reprlib.repr(value)}; expected a jaxoff.{kind.__name__}.")


def check_seed(value: Any) -> None:
    check_integer("seed", value, 0, 2**32 - 1)
