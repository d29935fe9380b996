"""What travels with a model's weights: tokenizer, processor, settings, pooling, code, other towers,
licence, origin.
"""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import check_is_not_pointer, is_pointer, read_mapped

GENERATION_CONFIG = "generation_config.json"
MODULES = "modules.json"  # of sentence-transformers: what follows the model, such as its pooling
_COMMON_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "tekken.json",
)
_RARE_VOCABULARIES = (
    *("tokenizer.[0-9]*.[0-9]*.json", "tokenizer.model.v[0-9]", "vocab.txt"),
    *("sentencepiece*.model", "spm.model", "tiktoken.model", "*.tiktoken"),
)
_VOCABULARIES = (*_COMMON_VOCABULARIES, *_RARE_VOCABULARIES)
COMMON_TOKENIZER_FILES = (
    *_COMMON_VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
TOKENIZER_FILES = (*COMMON_TOKENIZER_FILES, *_RARE_VOCABULARIES)
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
LICENCE_FILES = ("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "USE_POLICY*")


@dataclass(frozen=True, eq=False, repr=False)
class Assets:
    """The files are held as bytes, so that an export copies them exactly, whatever became of their
    folder.
    """

    files: Mapping[str, bytes] = field(default_factory=dict)
    # A Hub id, or a folder's last part: it ends up in published model cards.
    name: str | None = None
    folders: tuple[Path, ...] = ()  # that the model was read from: its own, and then its adapters'
    # From the front matter of the source's model card.
    licence: Mapping[str, Any] = field(default_factory=dict)
    # The config's entries that choose its class.
    tokenizer_hints: Mapping[str, Any] = field(default_factory=dict)
    # Of other towers and extra prediction layers, mapped.
    tensors: Mapping[str, Any] = field(default_factory=dict)

    def with_tokenizer(self, tokenizer: Any) -> "Assets":
        if not hasattr(tokenizer, "save_pretrained"):
            raise JaxoffError(
                f"tokenizer is a {type(tokenizer).__name__}; expected a transformers tokenizer."
            )
        with _temporary_folder() as folder:
            tokenizer.save_pretrained(folder)
            return self.with_files(read_files(folder, ["**/*"]))

    def with_files(self, files: Mapping[str, bytes]) -> "Assets":
        """If they have a vocabulary, no file of the old tokenizer stays."""
        kept = self.without_tokenizer() if _has_vocabulary(files) else self
        return replace(self, files={**kept.files, **files})

    def without_tokenizer(self) -> "Assets":
        return replace(
            self,
            files={
                name: own for name, own in self.files.items() if not matches(name, TOKENIZER_FILES)
            },
        )

    @property
    def has_tokenizer(self) -> bool:
        return _has_vocabulary(self.files)

    def check(self) -> None:
        """Raise for a file that its runtime could not read."""
        for name, data in self.files.items():
            holder = f"The {name} of {self.name or 'the model'}"
            check_is_not_pointer(holder, data)
            if name.endswith(".json"):
                try:
                    json.loads(data)
                except (ValueError, RecursionError) as error:
                    raise JaxoffError(
                        f"{holder} cannot be read: it is not valid JSON ({error})."
                    ) from error

    def write(self, folder: Path) -> None:
        for name, data in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            disk.create_with(folder / name, data)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.name, sorted(self.licence.items()))).encode())
        for name in sorted(self.files):
            digest.update(name.encode(errors="replace") + self.files[name])
        # Their first rows: reading them whole would take long.
        for name, tensor in sorted(self.tensors.items()):
            digest.update(
                name.encode() + read_mapped(np.atleast_1d(jax.tree.leaves(tensor)[0])[:1]).tobytes()
            )
        return digest.hexdigest()

    @property
    def tokenizer_files(self) -> dict[str, bytes]:
        return {name: data for name, data in self.files.items() if matches(name, TOKENIZER_FILES)}

    @property
    def tokenizer_digest(self) -> list[str]:
        return [
            hashlib.sha256(data).hexdigest() for _, data in sorted(self.tokenizer_files.items())
        ]

    @cached_property
    def tokenizer(self) -> Any:
        """None if the model came without one."""
        if not self.has_tokenizer:
            return None
        from transformers import AutoTokenizer  # slow, and it imports torch where that is installed

        own = replace(self, files=self.tokenizer_files)
        own.check()
        with _temporary_folder() as folder:
            own.write(folder)
            if self.tokenizer_hints:
                disk.create_with(folder / "config.json", json.dumps(self.tokenizer_hints).encode())
            try:
                return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:  # the tokenizers library raises plain Exception
                raise JaxoffError(
                    f"The tokenizer of {self.name or 'the model'} cannot be read: {error}"
                ) from error

    @property
    def tokenizer_is_loaded(self) -> bool:
        return "tokenizer" in vars(self)

    def required_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise JaxoffError(
                f"Text needs a tokenizer, and that of {self.name or 'this model'} is missing. "
                "Pass token ids, or add the tokenizer's files to the model."
            )
        return self.tokenizer

    @property
    def generation_config(self) -> dict[str, Any]:
        """Empty if the model came without one."""
        try:
            return {**json.loads(self.files.get(GENERATION_CONFIG, b"{}"))}
        except (ValueError, TypeError) as error:
            raise JaxoffError(
                f"The {GENERATION_CONFIG} of {self.name} is not a JSON object."
            ) from error

    def generation_setting(self, key: str) -> Any:
        return self.generation_config.get(key)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """From the folder's top: a pooling module may have a vocabulary of its own."""
    return any(Path("/", name).match(f"/{pattern}") for pattern in patterns)


def find_files(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()]


def read_files(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    try:
        return {
            path.relative_to(folder).as_posix(): path.read_bytes()
            for path in find_files(folder, patterns)
        }
    except OSError as error:
        raise JaxoffError(f"{error.filename} cannot be read: {error.strerror}.") from error


def without_spare_pointers(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Beside a tokenizer.json no other vocabulary is read, and a clone without Git LFS often has
    only its pointer.
    """
    pointers = {
        name for name, data in files.items() if is_pointer(data) and matches(name, _VOCABULARIES)
    }
    is_spare = "tokenizer.json" in files.keys() - pointers
    return {name: data for name, data in files.items() if not (is_spare and name in pointers)}


def _has_vocabulary(files: Iterable[str]) -> bool:
    return any(matches(name, _VOCABULARIES) for name in files)


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    # Where it cannot write, the tokenizers library raises plain Exception.
    except Exception as error:
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        raise JaxoffError(
            f"Writing to the temporary folder failed: {error}. Make room, or set TMPDIR."
        ) from error
