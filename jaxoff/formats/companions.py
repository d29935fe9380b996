"""Which files beside the weights belong to a model: those of fixed names, and those that its
configs name.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxoff.formats.json_files import entries_of
from jaxoff.models.assets import (
    COMMON_TOKENIZER_FILES,
    GENERATION_CONFIG,
    MODULES,
    PROCESSOR_FILES,
    TOKENIZER_FILES,
)

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_SENTENCE_TRANSFORMERS = (MODULES, "config_sentence_transformers.json", "sentence_*_config.json")
_MODULE_FILES = (
    CONFIG,
    "*_config.json",
    "model.safetensors",
    "pytorch_model.bin",
    *TOKENIZER_FILES,
)
FIXED_FILES = (*TOKENIZER_FILES, *PROCESSOR_FILES, GENERATION_CONFIG, *_SENTENCE_TRANSFORMERS)
COMMON_FILES = (
    *COMMON_TOKENIZER_FILES,
    *PROCESSOR_FILES,
    GENERATION_CONFIG,
    *_SENTENCE_TRANSFORMERS[1:],
)  # no other program's


def companion_patterns(folder: Path) -> list[str]:
    """Globs for all of them but the licence.

    Code is only searched for the names of the files that it imports.
    """
    code = [f"{module}.py" for module in _code_modules(folder)]
    paths = (str(module.get("path") or "") for module in _pooling_modules(folder))
    subfolders = [path for path in paths if re.fullmatch(r"\w[\w.-]*", path)]
    of_modules = [f"{path}/{name}" for path in subfolders for name in _MODULE_FILES]
    return [*FIXED_FILES, *code, *of_modules]


def _pooling_modules(folder: Path) -> list[dict[str, Any]]:
    """None if the list is damaged, which `Assets.check` reports."""
    try:
        modules = json.loads((folder / MODULES).read_bytes())
        return [
            module
            for module in modules
            if isinstance(module, dict) and {"idx", "type"} <= module.keys()
        ]
    except (OSError, ValueError, TypeError, RecursionError):
        return []


def _code_modules(folder: Path) -> list[str]:
    """A reference such as `owner/name--module.Class` is to another repository, and
    needs no file.
    """
    references = [
        entries_of(folder / name).get("auto_map") for name in (CONFIG, "tokenizer_config.json")
    ]
    references += [entries_of(folder / CONFIG).get("custom_pipelines"), _pooling_modules(folder)]
    modules = [
        match[1] for text in _strings_in(references) if (match := re.fullmatch(r"(\w+)\.\w+", text))
    ]
    for module in modules:  # it grows
        if (path := folder / f"{module}.py").is_file():
            imports = re.findall(
                r"(?m)^\s*from\s+\.(\w*)\s+import\s+([\w, ]*)", path.read_text(errors="replace")
            )
            named = (
                name for source, names in imports for name in re.findall(r"\w+", source or names)
            )
            modules += [name for name in dict.fromkeys(named) if name not in modules]
    return list(dict.fromkeys(modules))


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)
