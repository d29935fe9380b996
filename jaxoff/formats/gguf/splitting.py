"""The ways in which byte-level tokenizers split text before they merge. llama.cpp knows each by a
name.
"""

from typing import NamedTuple

# The steps `ByteLevel` and `Digits`. Any other step is a regular expression.
WORDS = "words"
DIGITS = "digits"
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _uncased(digits: str, letter: str = r"\p{L}", letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}{letter}+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*{_SPACES}"


def _cased(digits: str, ending: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*{_SPACES}"


_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*" + _SPACES,
)
_DEFAULT = (
    r"[\p{P}\$\+<=>\^~\|]+",
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)",
    r"\p{N}+",
    "[0-9][0-9][0-9]",
)


class Splitting(NamedTuple):
    names: tuple[str, ...]  # we write the first
    steps: tuple[str, ...]
    # A piece that is a token stays whole. These also start with a BOS by default.
    ignores_merges: bool = False


SPLITTINGS = (
    Splitting(("gpt-2", "phi-2", "olmo", "mpt", "granite-docling"), (WORDS,)),
    Splitting(("smollm", "refact", "starcoder", "command-r"), (DIGITS, WORDS)),
    Splitting(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral"), (_uncased(r"\p{N}{1,3}"),), True
    ),
    Splitting(("dbrx", "smaug-bpe", "glm4", "chatglm-bpe"), (_uncased(r"\p{N}{1,3}"),)),
    Splitting(("qwen2", "deepseek-r1-qwen"), (_uncased(r"\p{N}"),)),
    Splitting(("qwen35",), (_uncased(r"\p{N}", r"[\p{L}\p{M}]", r"\p{L}\p{M}"),)),
    Splitting(("tekken",), (_cased(r"\p{N}", ""),), True),
    Splitting(("gpt-4o",), (_cased(r"\p{N}{1,3}", f"{_ENDINGS}?"),)),
    Splitting(("deepseek-v3",), _DEEPSEEK),
    Splitting(("default",), _DEFAULT),
)
