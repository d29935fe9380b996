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
# Each pair has the characters that may be a word's capitals, and those that may be the rest of it.
_CASES = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]")
# llama.cpp knows the case of ASCII's letters alone, and takes combining marks for punctuation.
_ASCII_CASES = (r"[^\P{L}a-z]", r"[^\P{L}A-Z]")


def _uncased(digits: str, letter: str = r"\p{L}", letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}{letter}+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*{_SPACES}"


def _cased(digits: str, ending: str, cases: tuple[str, str] = _CASES) -> str:
    upper, lower = cases
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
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
    ignores_merges: bool = False  # A piece that is a token stays whole.
    adds_bos: bool = False  # A text starts with a BOS unless the header says otherwise.
    approximation: tuple[str, ...] = ()  # llama.cpp takes these steps instead, if there are any.


_THREE_DIGITS = (_uncased(r"\p{N}{1,3}"),)
# Up to build 9222 llama.cpp split "pixtral" as "llama-bpe", and merged "glm4" as "dbrx". It has
# since corrected both to what those models' own tokenizers do.
SPLITTINGS = (
    Splitting(
        ("gpt-2", "phi-2", "olmo", "mpt", "granite-docling", "trillion", "gigachat", "mellum"),
        (WORDS,),
    ),
    Splitting(("smollm", "refact", "starcoder", "command-r", "minerva-7b"), (DIGITS, WORDS)),
    Splitting(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"),
        _THREE_DIGITS,
        ignores_merges=True,
        adds_bos=True,
    ),
    Splitting(("glm4",), _THREE_DIGITS, ignores_merges=True),
    Splitting(("dbrx", "smaug-bpe", "chatglm-bpe"), _THREE_DIGITS),
    Splitting(("qwen2", "deepseek-r1-qwen", "kormo", "f2llmv2", "megrez"), (_uncased(r"\p{N}"),)),
    Splitting(("qwen35",), (_uncased(r"\p{N}", r"[\p{L}\p{M}]", r"\p{L}\p{M}"),)),
    Splitting(
        ("tekken", "pixtral"),
        (_cased(r"\p{N}", ""),),
        ignores_merges=True,
        adds_bos=True,
        approximation=(_cased(r"\p{N}", "", _ASCII_CASES),),
    ),
    Splitting(
        ("gpt-4o", "kanana2"),
        (_cased(r"\p{N}{1,3}", f"{_ENDINGS}?"),),
        approximation=(_cased(r"\p{N}{1,3}", f"{_ENDINGS}?", _ASCII_CASES),),
    ),
    Splitting(("deepseek-v3", "joyai-llm"), _DEEPSEEK),
    Splitting(("default",), _DEFAULT),
)
