"""A model that is one file, with its config and its tokenizer inside."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from jaxoff.models.names import Leaves


class SingleFile(ABC):
    """A format's reader of such files. Opening one reads no weights.

    Attributes:
        label: what messages call this kind of file.
        suffix: of its name.
        exported_name: the file's name in an export.
        exported_parts: a glob for the names of its parts there, if it is split.
        config: the entries that a folder would have in its config.json.
    """

    label: ClassVar[str]
    suffix: ClassVar[str]
    exported_name: ClassVar[str]
    exported_parts: ClassVar[str]
    config: dict[str, Any]

    @abstractmethod
    def __init__(self, path: Path) -> None: ...

    @staticmethod
    @abstractmethod
    def is_one(path: Path) -> bool:
        """Whether the file is of this kind, whatever its name."""

    @staticmethod
    @abstractmethod
    def models_in(folder: Path) -> list[str]:
        """The name of one file for each model of this kind."""

    @staticmethod
    @abstractmethod
    def part_names(name: str) -> list[str]:
        """All the files of the model, if it is split, that the file of this name belongs to."""

    @property
    @abstractmethod
    def is_quantized(self) -> bool: ...

    @property
    @abstractmethod
    def licence(self) -> dict[str, str]:
        """As entries of a model card's front matter."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """The files that a folder would have: the tokenizer's, and the generation config."""

    @abstractmethod
    def leaves(self) -> Leaves: ...
