"""A user's model as they describe it: which subtree each stage reads, and what runs it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from flax import linen, nnx

from jaxoff.core.errors import JaxoffError


@dataclass(frozen=True, eq=False)
class Sequential:
    stages: tuple[tuple[tuple[str, ...], Callable[..., Any]], ...]

    @classmethod
    def of(cls, stages: Any) -> "Sequential":
        pairs = (
            list(stages.items() if isinstance(stages, Mapping) else stages)
            if isinstance(stages, Iterable)
            else []
        )
        checked = []
        for pair in pairs or [stages]:
            where, what = (
                pair if isinstance(pair, tuple | list) and len(pair) == 2 else (None, None)
            )
            paths = (where,) if isinstance(where, str) else where
            if (
                not isinstance(paths, tuple)
                or not all(isinstance(path, str) for path in paths)
                or not callable(what)
            ):
                raise JaxoffError(
                    f"The stage {pair!r} is not understood. Expected a path in the params, and a "
                    "module or a function (subtree, x), such as ('block_0', Block())."
                )
            checked.append((paths, _as_function(what)))
        return cls(tuple(checked))


def is_own_code(model: Any, tree: Any) -> bool:
    """Whether the user's code runs `tree`, and no built-in family. An NNX module runs itself."""
    if model is None:
        return isinstance(tree, nnx.Module)
    return isinstance(model, Sequential) or callable(model)


def stages_of(model: Any, tree: Any) -> Sequential:
    """A model that is not described by stages is a single one, which reads the whole tree."""
    if isinstance(model, Sequential):
        return model
    if model is None and not isinstance(tree, nnx.Module):
        raise JaxoffError(
            f"One model is an NNX module, and the other a {type(tree).__name__}. Give two modules, "
            "or the module as model=."
        )
    if isinstance(model, linen.Module) and isinstance(tree, Mapping) and "params" in tree:
        # These are all its variables, perhaps with statistics beside the parameters.
        return Sequential.of([("", model.apply)])
    return Sequential.of([("", tree if model is None else model)])


@dataclass(frozen=True)
class _Linen:
    """Equal modules make equal functions, so that blocks share one compilation."""

    module: Any

    def __call__(self, params: Any, x: Any) -> Any:
        return self.module.apply({"params": params}, x)


def _as_function(what: Any) -> Callable[..., Any]:
    if isinstance(what, nnx.Module):
        (for_inference := nnx.clone(what)).eval()
        graph, own = nnx.split(for_inference)
        # Its own state supplies whatever the caller's tree leaves out, such as statistics.
        return lambda state, x: nnx.merge(graph, nnx.merge_state(own, state), copy=True)(x)
    function = _Linen(what) if isinstance(what, linen.Module) else what
    try:
        hash(function)
    except TypeError:  # a module with a list among its fields
        return lambda *arguments: function(*arguments)
    return function
