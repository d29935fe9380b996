"""A `QArray` as `flax.serialization` stores it: the parts of its matrix, and a header.

The header is a JSON list: the version, the shape, the input axes, and the rest of the layout.
"""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxoff.quant.grids.base import Parts

if TYPE_CHECKING:
    from jaxoff.quant.qarray import QArray

_VERSION = 1
_HEADER = "grid"


class _Target(NamedTuple):
    """What a stored leaf must match, and how many of its axes come back as a stack."""

    template: "QArray"
    depth: int


def to_state(leaf: "QArray") -> Parts:
    leaf.check()
    return leaf.as_matrix().parts | {_HEADER: _header_of(leaf)}


def from_state(template: "QArray", state: object) -> "QArray":
    stored = state if isinstance(state, dict) else {}
    header = json.loads(stored.get(_HEADER, "[]"))
    template, depth = _upgrade(_Target(template, len(template.stack)), header)
    if json.dumps(header) != _header_of(template):
        raise ValueError(
            f"The stored leaf is not a {template!r}. Make the template with the same Config."
        )
    parts = {name: stored[name] for name in template.parts}
    matrix = template.from_parts(parts, **template.layout)
    leaf = matrix.reshape_parts(template.shape, template.input_axes, depth)
    leaf.check("the stored leaf")
    return leaf


def _header_of(leaf: "QArray") -> str:
    shape, *rest = leaf.layout.values()
    return json.dumps([_VERSION, shape, leaf.input_axes, *rest])


def _upgrade(target: _Target, header: list[Any]) -> _Target:
    """The first release guessed some input axes otherwise. Such a leaf keeps the stored ones."""
    match header:
        case [_, _, axes, _, group_size, *_] if tuple(axes) != target.template.input_axes:
            template = replace(target.template, input_axes=tuple(axes), group_size=group_size)
            return _Target(template, depth=0)
    return target
