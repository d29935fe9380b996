"""Folders in which a new file is all that it takes to add something."""

import pkgutil
from importlib import import_module
from typing import Any


def classes_in(package: str, key: str) -> dict[str, Any]:
    """The classes of the package's modules that set the attribute `key` to a name, by that name."""
    files = pkgutil.iter_modules(import_module(package).__path__)
    members = (
        member
        for file in files
        for member in vars(import_module(f"{package}.{file.name}")).values()
    )
    return {
        vars(member)[key]: member
        for member in members
        if isinstance(member, type) and key in vars(member)
    }
