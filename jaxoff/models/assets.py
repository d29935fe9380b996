"""What travels with a model's weights: tokenizer, generation settings, licence, and where it came from."""

import hashlib
import json
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxoff.core.errors import JaxoffError

GENERATION_CONFIG = "generation_config.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
LICENCE_FILES = ("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*", "NOTICE*", "USE_POLICY*")
ASSET_FILES = (*TOKENIZER_FILES, GENERATION_CONFIG, *LICENCE_FILES)


@dataclass(frozen=True, eq=False, repr=False)
class Assets:
    """The files are held as bytes, so that an export copies them exactly, whatever became of their folder."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    name: str | None = None  # a Hub id, or a folder's last part: it ends up in published model cards
    folder: Path | None = None
    licence_lines: tuple[str, ...] = ()  # from the front matter of the source's model card
    model_type: str | None = None  # tells the tokenizer's class where its own files do not

    @classmethod
    def read(cls, folder: Path, name: str, model_type: str | None) -> "Assets":
        card = folder / "README.md"
        text = card.read_text(encoding="utf-8", errors="replace") if card.is_file() else ""
        front_matter = text.split("\n---")[0] if text.startswith("---") else ""
        licence = re.findall(r"(?m)^license\w*:(?: *\S.*|(?:\n *- .*)+)", front_matter)
        return cls(_read_files(folder, ASSET_FILES), name, folder.resolve(), tuple(licence), model_type)

    def with_tokenizer(self, tokenizer: Any) -> "Assets":
        if not hasattr(tokenizer, "save_pretrained"):
            raise JaxoffError(f"tokenizer is a {type(tokenizer).__name__}; expected a transformers tokenizer.")
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            files = _read_files(Path(folder), TOKENIZER_FILES)
        others = {name: data for name, data in self.files.items() if not _is_tokenizer_file(name)}
        return replace(self, files=others | files)

    def write(self, folder: Path) -> None:
        for name, data in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.name, self.licence_lines)).encode())
        for name in sorted(self.files):
            digest.update(self.files[name])
        return digest.hexdigest()

    @cached_property
    def tokenizer(self) -> Any:
        """None if the model came without one."""
        if not any(name in self.files for name in _VOCABULARIES):
            return None
        from transformers import AutoTokenizer  # slow, and it imports torch where that is installed

        with tempfile.TemporaryDirectory() as folder:
            self.write(Path(folder))
            if self.model_type:
                (Path(folder) / "config.json").write_text(json.dumps({"model_type": self.model_type}))
            try:
                return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:  # the tokenizers library raises plain Exception
                raise JaxoffError(f"The tokenizer of {self.name or 'the model'} cannot be read: {error}") from error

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

    def generation_setting(self, key: str) -> Any:
        try:
            return json.loads(self.files.get(GENERATION_CONFIG, b"{}")).get(key)
        except (ValueError, AttributeError) as error:
            raise JaxoffError(f"The {GENERATION_CONFIG} of {self.name} is not a JSON object.") from error


def _is_tokenizer_file(name: str) -> bool:
    return any(Path(name).match(pattern) for pattern in TOKENIZER_FILES)


def _read_files(folder: Path, patterns: tuple[str, ...]) -> dict[str, bytes]:
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
