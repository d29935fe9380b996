"""Lists of modules, and finding a module in a tree of them."""

import operator
from collections.abc import Iterable, Iterator, MutableSequence
from functools import reduce
from itertools import count, takewhile
from typing import Any

from flax import nnx


class ModuleList(nnx.Module, MutableSequence[Any]):
    """Unlike `nnx.List`, it has strings for keys in `nnx.state`, as `Params` has."""

    def __init__(self, modules: Iterable[Any] = ()) -> None:
        self._hold(list(modules))

    def _hold(self, modules: list[Any]) -> None:
        for index in range(len(modules), len(self)):
            delattr(self, str(index))
        for index, module in enumerate(modules):
            setattr(self, str(index), module)

    def __iter__(self) -> Iterator[Any]:
        return iter(
            [vars(self)[key] for key in takewhile(vars(self).__contains__, map(str, count()))]
        )

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: Any) -> Any:
        modules = [*self]
        return ModuleList(modules[index]) if isinstance(index, slice) else modules[int(index)]

    def __setitem__(self, index: Any, module: Any) -> None:
        self._edit(operator.setitem, index, module)

    def __delitem__(self, index: Any) -> None:
        self._edit(operator.delitem, index)

    def insert(self, index: int, module: Any) -> None:
        self._edit(list.insert, index, module)

    def _edit(self, change: Any, *arguments: Any) -> None:
        change(modules := [*self], *arguments)
        self._hold(modules)


def module_at(root: Any, path: str) -> Any:
    return reduce(getattr, path.split("."), root)


def attributes_named(root: Any, name: str) -> list[Any]:
    """Of `root` and the modules below it, each once.

    It finds a part wherever wrapping has moved it.
    """
    found = (vars(module)[name] for _, module in nnx.iter_modules(root) if name in vars(module))
    return list({id(each): each for each in found}.values())
