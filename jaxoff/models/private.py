"""What a model's settings say of the machine and the account that they were saved from.

Trainers leave their folders, data files and access tokens in them. No loader needs those, and
people publish what jaxoff writes.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

_PRIVATE_KEY = re.compile(
    r"_?name_or_path|token|(host|user)_?name|"
    r"(\w+_)?((auth|access|api|hub|hf)_token|(api|access|secret|wandb)_key|secret|password)",
    re.IGNORECASE,
)
# The values of these are the model's own text, where "/think" or "/Arts/Music" is no path.
_TEXT_KEY = re.compile(
    r".*(_token|_tokens|template|label|labels)|added_tokens_decoder|label2id|stop_strings|"
    r"prompts|prefix"
)
_PATH_KEY = re.compile(r"(.*_)?(path|dir|directory|folder|file)s?")
# It starts at a root, a home, the working directory, a drive, a share or a bucket.
_PATH = re.compile(r"/[^/\s]|~\w*/|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\\w|(?!https?:)\w+://")
# A command line or a note may have a path or one of the Hub's tokens among its words.
_AMONG_WORDS = re.compile(r"""[\s='"](~|/[\w.-]+)/\w|\bhf_[A-Za-z0-9]{30}""")
_DATA_FILE = re.compile(
    r".+\.(jsonl|csv|tsv|parquet|arrow)(\.\w+)?|(?!https?:).*[/\\].*\.(json|txt)"
)


def without_private(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without those entries, at any depth."""
    public = {}
    for key, value in settings.items():
        if _PRIVATE_KEY.fullmatch(str(key)):
            continue
        if _TEXT_KEY.fullmatch(str(key)):
            public[key] = value
        elif not _holds_path(str(key), value):
            public[key] = _without_private_inside(value)
    return public


def public_file(name: str, content: bytes) -> bytes:
    """The file as it may be published. One that has nothing private keeps its bytes."""
    if not re.fullmatch(r".*config[^/]*\.json", name):
        return content
    try:
        settings = json.loads(content)
        public = _without_private_inside(settings)
    except (ValueError, RecursionError):
        return content  # `Assets.check` refuses it before anything is written.
    if public == settings:
        return content
    return (json.dumps(public, indent=2) + "\n").encode()


def _without_private_inside(value: Any) -> Any:
    if isinstance(value, Mapping):
        return without_private(value)
    if isinstance(value, list):
        return [_without_private_inside(item) for item in value]
    return value


def _holds_path(key: str, value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(_holds_path(key, item) for item in value)
    if not isinstance(value, str):
        return False
    if _PATH_KEY.fullmatch(key) and re.search(r"[/\\]", value):
        return True
    return bool(_PATH.match(value) or _AMONG_WORDS.search(value) or _DATA_FILE.fullmatch(value))
