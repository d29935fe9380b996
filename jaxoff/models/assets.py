"""What travels with a model's weights: tokenizer, processor, settings, pooling, code, other towers,
licence, origin.
"""

import hashlib
import json
import os
import re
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
from jaxoff.models.private import public_file
from jaxoff.models.settings_files import read_settings_file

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
VOCABULARIES = (*_COMMON_VOCABULARIES, *_RARE_VOCABULARIES)
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
COMMON_TOKENIZER_FILES = (
    *_COMMON_VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *_TEMPLATE_FILES,
)
TOKENIZER_FILES = (*COMMON_TOKENIZER_FILES, *_RARE_VOCABULARIES)
PROCESSOR_FILES = (
    "normalizer.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
# Every licence has such a name, but not every such file is a licence.
LICENCE_FILES = ("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "N[Oo][Tt][Ii][Cc][Ee]*", "USE_POLICY*")


@dataclass(frozen=True, eq=False, repr=False)
class Assets:
    """The files are held as bytes, so that an export has them whatever became of their folder."""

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
    # The model's parts, if it was read from files that stand alone in their folder.
    lone_files: frozenset[Path] = frozenset()
    # The weights were read packed, from an export or a GGUF file, and not from a checkpoint.
    was_packed: bool = False

    def with_tokenizer(self, tokenizer: Any) -> "Assets":
        if not hasattr(tokenizer, "save_pretrained"):
            raise JaxoffError(
                f"tokenizer is a {type(tokenizer).__name__}; expected a transformers tokenizer."
            )
        with _temporary_folder() as folder:
            tokenizer.save_pretrained(folder)
            return self.with_files(read_files(folder, ["**/*"]))

    def with_files(self, files: Mapping[str, bytes]) -> "Assets":
        """If they have a vocabulary, no file of the old tokenizer stays.

        If they have a chat template, no old one stays for a loader to prefer. If they have none,
        the processor's stays, since a tokenizer is saved without that.
        """
        kept = dict(self.files)
        if _has_vocabulary(files):
            kept = dict(self.without_tokenizer().files)
        if _has_template(files):
            kept = {name: kept[name] for name in kept if not matches(name, _TEMPLATE_FILES)}
        elif "chat_template.json" in self.files:
            kept["chat_template.json"] = self.files["chat_template.json"]
        return replace(self, files={**kept, **files})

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
            holder = self._holder(name)
            check_is_not_pointer(holder, data)
            if name.endswith(".json"):
                read_settings_file(name, holder, data)

    def write(self, folder: Path) -> None:
        for name, data in self._public_files().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            disk.create_with(folder / name, data)

    @contextmanager
    def in_folder(self, config: Mapping[str, Any]) -> Iterator[Path]:
        """A temporary one with these files and that config, for transformers' loaders."""
        with _temporary_folder() as folder:
            self.write(folder)
            if config:
                disk.create_with(folder / "config.json", json.dumps(config).encode())
            yield folder

    def _public_files(self) -> dict[str, bytes]:
        """Without what is private, and with JSON in the plain UTF-8 that transformers reads."""
        files = {}
        for name, data in self.files.items():
            if name.endswith(".json"):
                data = data.decode(json.detect_encoding(data), errors="replace").encode()
            files[name] = public_file(name, data)
        return files

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.name, sorted(self.licence.items()))).encode())
        for name, data in sorted(self._public_files().items()):
            digest.update(name.encode(errors="replace") + data)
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
        with own.in_folder(self.tokenizer_hints) as folder:
            try:
                tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:  # the tokenizers library raises plain Exception
                raise JaxoffError(
                    f"The tokenizer of {self.name or 'the model'} cannot be read: {error}"
                ) from error
        if not tokenizer.chat_template:
            tokenizer.chat_template = self._processor_template()
        return tokenizer

    def _processor_template(self) -> str | None:
        """A multimodal model may keep its chat template where only its processor looks."""
        for name in ("processor_config.json", "chat_template.json"):
            template = self._settings_in(name).get("chat_template")
            if isinstance(template, str) and template:
                return template
        return None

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
        return self._settings_in(GENERATION_CONFIG)

    @property
    def image_settings(self) -> dict[str, Any] | None:
        """Those of the image processor, if the model came with any. Its own file is the older."""
        nested = self._settings_in("processor_config.json").get("image_processor")
        if isinstance(nested, dict):
            return nested
        return self._settings_in("preprocessor_config.json") or None

    def _settings_in(self, name: str) -> dict[str, Any]:
        return read_settings_file(name, self._holder(name), self.files.get(name, b"{}"))

    def _holder(self, name: str) -> str:
        """How messages call one of the files."""
        return f"The {name} of {self.name or 'the model'}"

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


def without_spare_vocabularies(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Beside a tokenizer.json no other vocabulary is read.

    A clone without Git LFS often has only a pointer to one, and a vocab.txt may be any list of
    words.
    """
    pointers = {
        name for name, data in files.items() if is_pointer(data) and matches(name, VOCABULARIES)
    }
    if "tokenizer.json" not in files.keys() - pointers:
        return dict(files)
    return {name: data for name, data in files.items() if name not in (*pointers, "vocab.txt")}


def published_name(folder: Path) -> str | None:
    """The folder's last part, unless that is the user's own name."""
    if folder.resolve() == Path(os.path.realpath(os.path.expanduser("~"))):  # noqa: PTH111 - Path.home raises without a home
        return None
    return folder.resolve().name


def _has_vocabulary(files: Iterable[str]) -> bool:
    return any(matches(name, VOCABULARIES) for name in files)


def _has_template(files: Mapping[str, bytes]) -> bool:
    is_in_config = re.search(
        rb'"chat_template"\s*:\s*["[]', files.get("tokenizer_config.json", b"")
    )
    return bool(is_in_config) or any(matches(name, _TEMPLATE_FILES) for name in files)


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
