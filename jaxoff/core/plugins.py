"""Folders in which a new file is all that it takes to add something."""

import pkgutil
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

Base = TypeVar("Base")


def classes_in(package: str, key: str) -> dict[str, Any]:
    """The classes of the package's modules that set the attribute `key` to a name, by that name."""
    classes: dict[str, Any] = {}
    for file in pkgutil.iter_modules(import_module(package).__path__):
        classes |= classes_of(f"{package}.{file.name}", key)
    return classes


def classes_of(module: str, key: str) -> dict[str, Any]:
    """The classes of one module that set the attribute `key` to a name, by that name."""
    classes = {}
    for member in vars(import_module(module)).values():
        if isinstance(member, type) and key in vars(member):
            classes[vars(member)[key]] = member
    return classes


def names_in(folder: Path, key: str) -> list[str]:
    """The names that `classes_in` would find in a folder, read from its sources.

    Importing them would load JAX, which the command's help does not wait for.
    """
    names = []
    for path in sorted(folder.glob("*.py")):
        source = path.read_text(encoding="utf-8")
        names += re.findall(rf'^    {key} = "(\w+)"', source, re.MULTILINE)
    return names


def descendants(base: type[Base]) -> Iterator[type[Base]]:
    """All the subclasses that are defined by now. Each comes before its own subclasses."""
    for child in base.__subclasses__():
        yield child
        yield from descendants(child)
