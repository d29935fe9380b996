"""Sizes and durations for people."""

from typing import Any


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
