"""Where llama.cpp would give other tokens than transformers.

A header says less than a tokenizer.json can. So it is read back before it is written, and both
tokenizers are given texts that try each thing which a header may lose.
"""

import json
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxoff.core.gguf_package import import_gguf
from jaxoff.formats.gguf.stops import spelled_stops
from jaxoff.formats.gguf.tokenizer_files import tokenizer_definition
from jaxoff.formats.gguf.vocabulary import BYTE_TOKEN, NORMAL, SPACE, Token
from jaxoff.models.gguf.metadata import Metadata

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Keys = dict[str, Any]  # It has a header's values by `GGUFWriter`'s methods, without `add_`.

_CHAT = (
    {"role": "user", "content": "Is the tide in?"},
    {"role": "assistant", "content": "Not before six."},
    {"role": "user", "content": "And tomorrow?"},
)
_PLAIN = "The ferry's fare was $12,345.60 (in 1987), wasn't it? HTTPServer.readLine(a/b)"
_SCRIPTS = "Größe, café; прилив, παλίρροια, مد, ज्वार का समय, น้ำขึ้น, 潮の満ち干, 밀물 🌊"
_SAMPLED_TOKENS = 1000
# Most texts follow this, whose own tokens do not count, so that they try one thing each.
_OPENING = "The\n"


class Probe(NamedTuple):
    subject: str  # It says in a message what the texts try.
    opening: str
    texts: list[str]
    expected: list[list[int]]  # These are transformers' tokens for each text.


class Difference(NamedTuple):
    subject: str
    tokens: int  # So many are in one tokenizer's results and not in the other's.


def sample_chat(tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    """The prompt of a short chat, or nothing if the tokenizer has no template that takes it."""
    try:
        text = tokenizer.apply_chat_template(
            list(_CHAT), tokenize=False, add_generation_prompt=True
        )
    except Exception:  # noqa: BLE001 A template is a program, and may raise anything.
        return []
    return [str(text)]


def probes_of(tokenizer: "PreTrainedTokenizerBase", tokens: list[Token]) -> list[Probe]:
    """Those that matter most to a user come first."""
    added = [
        token.content
        for id, token in tokenizer.added_tokens_decoder.items()
        if id < len(tokens)
        and token.content.replace(SPACE, " ").strip()
        and not BYTE_TOKEN.fullmatch(token.content)
    ]
    at_start = {
        "chats": sample_chat(tokenizer),
        "the first word of a text that is no chat": ["The"],
        "a space at the start of a text": [" the"],
    }
    texts = {
        "plain text": [_PLAIN],
        "some scripts other than Latin": [_SCRIPTS],
        "a word right after an added token": [f"{token}the" for token in added],
        "a space after an added token": [f"{token} the" for token in added],
        "a line end after an added token": [f"{token}\nthe" for token in added],
        "an added token right after a word": [f"the{token}" for token in added],
        "a space before an added token": [f"the {token}" for token in added],
        "runs of white space": [f"a{blank * size}b" for blank in " \t\n" for size in (2, 3, 9)],
        "accents that are typed apart from their letters": ["cafe\u0301"],
        "some of its own words": _sampled_words(tokenizer, tokens),
    }
    # llama.cpp takes these for special tokens by their spelling.
    ordinary = [spelling for spelling, kind in tokens if kind == NORMAL]
    texts |= {f"the text {stop!r}": [f"a {stop}"] for stop in spelled_stops(ordinary)}

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    return [
        Probe(subject, opening, own, _tokens_after(opening, own, encode))
        for opening, group in (("", at_start), (_OPENING, texts))
        for subject, own in group.items()
    ]


def differences(keys: Keys, probes: list[Probe]) -> list[Difference]:
    """One for each probe, under a header with these keys."""
    from tokenizers import Tokenizer

    in_llama_cpp = Tokenizer.from_str(json.dumps(tokenizer_definition(_as_read(keys))))

    def encode(text: str) -> list[int]:
        return in_llama_cpp.encode(text, add_special_tokens=False).ids

    found = []
    for probe in probes:
        results = _tokens_after(probe.opening, probe.texts, encode)
        found.append(Difference(probe.subject, sum(map(_distance, results, probe.expected))))
    return found


def _tokens_after(
    opening: str, texts: list[str], encode: Callable[[str], list[int]]
) -> list[list[int]]:
    skipped = len(encode(opening))
    return [encode(opening + text)[skipped:] for text in texts]


def _sampled_words(tokenizer: "PreTrainedTokenizerBase", tokens: list[Token]) -> list[str]:
    """They show merges that llama.cpp would make in another order, or not at all."""
    ids = [id for id, token in enumerate(tokens) if token.type == NORMAL]
    words = (tokenizer.decode([id]).strip() for id in ids[:: len(ids) // _SAMPLED_TOKENS + 1])
    return [f"a {word}" for word in words if word.isascii() and word.isalpha()]


def _as_read(keys: Keys) -> Metadata:
    writer = import_gguf().GGUFWriter(None, "")
    for method, value in keys.items():
        getattr(writer, f"add_{method}")(value)
    entries = {key: entry.value for key, entry in writer.kv_data[0].items()}
    for key, value in entries.items():
        if isinstance(value, bytes):
            entries[key] = np.frombuffer(value, np.uint8)
        elif isinstance(value, list) and not isinstance(value[0], str):
            entries[key] = np.array(value)
    return Metadata(entries, "", (), {})


def _distance(left: list[int], right: list[int]) -> int:
    if left == right:
        return 0
    unshared = (Counter(left) - Counter(right)) + (Counter(right) - Counter(left))
    return max(unshared.total(), 1)
