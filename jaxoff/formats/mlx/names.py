"""The names of tensors in mlx-lm, which stacks each layer of a block's routed experts."""

import re
from typing import NamedTuple

from jaxoff.formats.mlx.agreement import description_of
from jaxoff.models.architecture import Architecture
from jaxoff.models.multimodal import IN_LANGUAGE_MODEL
from jaxoff.models.names import rename

_READERS = ("gate_proj", "up_proj")
_WRITER = "down_proj"
_LANGUAGE_MODEL = "language_model."


class Place(NamedTuple):
    """Where mlx-lm has a module or a tensor.

    Attributes:
        names: one, or two where it has the even and the odd outputs of a layer apart.
        is_expert: it is one of a stack.
    """

    names: tuple[str, ...]
    is_expert: bool


class Stack(NamedTuple):
    """Whose a stacked tensor is.

    Attributes:
        names: the plain name of each expert's tensor.
        half: 0 or 1 if the stack has only the even or the odd outputs of those.
    """

    names: list[str]
    half: int | None


class Names:
    """Between the plain names of tensors, as `torch_name` gives them, and mlx-lm's."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self._description = description_of(architecture)
        self._experts = architecture.chain.experts

    def place_of(self, plain: str) -> Place:
        experts = self._experts
        match = experts and re.fullmatch(rf"(.*)\.{experts.module}\.\d+\.(\w+)\.(\w+)", plain)
        if not experts or not match:
            name = rename(plain, self._architecture.names.written_names)
            return Place((self._with_prefix(name),), False)
        block, layer, part = match.groups()
        layers: tuple[str, ...] = _READERS
        if layer == experts.writer:
            layers = (_WRITER,)
        elif len(experts.readers) > 1:
            layers = (_READERS[experts.readers.index(layer)],)
        module = self._with_prefix(f"{block}.{self._description.experts_module}")
        return Place(tuple(f"{module}.{each}.{part}" for each in layers), True)

    def plain_name(self, name: str) -> str:
        """Of a tensor that is no stack."""
        return self._architecture.names.from_tensor(self._without_prefix(name))

    def stack_named(self, name: str) -> Stack | None:
        experts = self._experts
        pattern = rf"(.*)\.{self._description.experts_module}\.(gate|up|down)_proj\.(\w+)"
        match = re.fullmatch(pattern, self._without_prefix(name))
        if experts is None or match is None:
            return None
        block, role, part = match.groups()
        half = None
        if role == "down":
            layer = experts.writer
        elif len(experts.readers) > 1:
            layer = experts.readers[_READERS.index(f"{role}_proj")]
        else:
            (layer,) = experts.readers
            half = _READERS.index(f"{role}_proj")
        module = f"{block}.{experts.module}"
        return Stack([f"{module}.{at}.{layer}.{part}" for at in range(experts.count)], half)

    def _with_prefix(self, name: str) -> str:
        for ours, theirs in self._description.prefixes:
            if name.startswith(ours):
                return theirs + name.removeprefix(ours)
        return name

    def _without_prefix(self, name: str) -> str:
        for ours, theirs in self._description.prefixes:
            if name.startswith(theirs):
                return ours + name.removeprefix(theirs)
        return rename(name, IN_LANGUAGE_MODEL)


def is_of_language_model(name: str) -> bool:
    """In the folder of a multimodal model."""
    return name.startswith(_LANGUAGE_MODEL)
