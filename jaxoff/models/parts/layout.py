"""Noticing the changes to a `LanguageModel` that it would otherwise pass over."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flax import nnx

from jaxoff.core.errors import JaxoffError

_LAYOUT = "_layout"


@dataclass(frozen=True, repr=False)
class _Layout:
    """A module's attributes as they were built.

    It is static, so it passes through NNX's transforms.
    """

    names: frozenset[str]
    variables: tuple[str, ...]
    called: tuple[str, ...]  # children that anything callable may replace
    # Children that are not called: their parent reaches into them.
    opened: tuple[tuple[str, type], ...]
    optional: frozenset[str]  # attributes that are read if all of them are attached

    def __repr__(self) -> str:
        return "..."


def record_layout(module: nnx.Module, optional: Sequence[str] = ()) -> None:
    children = {
        name: child for name, child in sorted(vars(module).items()) if isinstance(child, nnx.Module)
    }
    layout = _Layout(
        names=frozenset(vars(module)),
        variables=tuple(
            sorted(name for name, value in vars(module).items() if isinstance(value, nnx.Variable))
        ),
        called=tuple(name for name, child in children.items() if callable(child)),
        opened=tuple(
            (name, Sequence if isinstance(child, Sequence) else type(child))
            for name, child in children.items()
            if not callable(child)
        ),
        optional=frozenset(optional),
    )
    setattr(module, _LAYOUT, layout)


def check_layout(module: Any, path: str = "") -> None:
    """Of `module` and all below it.

    Without a `path`, a module that has no record, as in a walk, is passed by.
    """
    attributes = vars(module)
    if (layout := attributes.get(_LAYOUT)) is None and not path:
        return
    path = path or type(module).__name__
    if layout is not None:
        _check_level(layout, attributes, path)
    for name, child in attributes.items():
        # What a user's module holds is checked when it is called. That module may hold its own
        # parent.
        if isinstance(child, nnx.Module) and (
            _LAYOUT in vars(child) or isinstance(child, Sequence)
        ):
            check_layout(child, f"{path}.{name}")


def _check_level(layout: _Layout, attributes: dict[str, Any], path: str) -> None:
    known = layout.names | layout.optional if layout.optional <= attributes.keys() else layout.names
    for name in sorted(attributes.keys() - known):
        if not name.startswith(("__", "_pytree__")) and (
            callable(attributes[name]) or nnx.is_data(attributes[name])
        ):
            raise JaxoffError(
                f"{path}.{name} was attached, but nothing would use it. Put a module in the place "
                "of a layer, as in `mlp.up_proj = nnx.LoRA(..., base_module=mlp.up_proj)`, or "
                "keep it in a module of your own."
            )
    wrong = [
        (name, "an nnx.Variable")
        for name in layout.variables
        if not _holds(attributes, name, nnx.Variable)
    ]
    wrong += [
        (name, "a module that can be called")
        for name in layout.called
        if not callable(attributes.get(name))
    ]
    wrong += [
        (
            name,
            f"a {kind.__name__}: the model uses its layers one by one. Swap or wrap those, or a "
            "whole block",
        )
        for name, kind in layout.opened
        if not _holds(attributes, name, kind) or callable(attributes[name])
    ]
    for name, expected in wrong:
        found = f"a {type(attributes[name]).__name__}" if name in attributes else "missing"
        raise JaxoffError(f"{path}.{name} is {found}; expected {expected}.")


def _holds(attributes: dict[str, Any], name: str, kind: type) -> bool:
    return isinstance(attributes.get(name), kind)


def attributes_named(root: Any, name: str) -> list[Any]:
    """The attributes of that name in `root` and the modules below it, each once.

    It finds a part wherever wrapping has moved it.
    """
    found = (vars(module)[name] for _, module in nnx.iter_modules(root) if name in vars(module))
    return list({id(each): each for each in found}.values())
