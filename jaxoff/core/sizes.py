"""Sizes and durations for people."""

import re
from typing import Any

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_bytes(size: Any) -> int:
    """From a count of bytes, or the like of "6GiB" or "1.5 GB". Raises ValueError."""
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower())
    if match is None or not float(match[1]):
        raise ValueError(size)
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _POWERS[match[2] or ""])


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def format_seconds(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def bytes_of(leaf: Any) -> int:
    """Of an array, a `QArray`, or just a shape and dtype."""
    return int(getattr(leaf, "nbytes", None) or leaf.size * leaf.dtype.itemsize)
