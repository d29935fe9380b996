"""Lists of modules, and finding a module in a tree of them."""

from collections.abc import Iterable, Iterator, MutableSequence
from functools import reduce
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
        return iter([vars(self)[str(index)] for index in range(len(self))])

    def __len__(self) -> int:
        length = 0
        while str(length) in vars(self):
            length += 1
        return length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return ModuleList(list(self)[index])
        return list(self)[int(index)]

    def __setitem__(self, index: Any, module: Any) -> None:
        modules = list(self)
        modules[index] = module
        self._hold(modules)

    def __delitem__(self, index: Any) -> None:
        modules = list(self)
        del modules[index]
        self._hold(modules)

    def insert(self, index: int, module: Any) -> None:
        modules = list(self)
        modules.insert(index, module)
        self._hold(modules)


def module_at(root: Any, path: str) -> Any:
    return reduce(getattr, path.split("."), root)
