"""From a GGUF header to the files of a transformers tokenizer that gives llama.cpp's tokens."""

import base64
import json
import re
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from jaxoff.formats.gguf.splitting import DIGITS, SPLITTINGS, WORDS
from jaxoff.formats.gguf.stops import INFILL_STOPS, exempt_stops, spelled_stops
from jaxoff.formats.gguf.usage import SAMPLING
from jaxoff.formats.gguf.vocabulary import (
    ADDED,
    CONTROL,
    NORMAL,
    SPACE,
    UNUSED,
    USER_DEFINED,
    Definition,
)
from jaxoff.models.assets import GENERATION_CONFIG
from jaxoff.models.gguf.metadata import Metadata, UnsupportedError

# In a model whose name matches, llama.cpp drops the spaces after added tokens, and aborts unless it
# finds these.
PHI3_NAME = re.compile("(?i)(phi)-?(3)")
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
_KEY = "tokenizer.ggml."
ALL_STOPS = f"{_KEY}eos_token_ids"  # Ollama's own engine reads this key, and llama.cpp does not.
_FURTHER_STOPS = ("eot", "eom", *INFILL_STOPS)
_SPECIAL_KEYS = {
    **{name: name for name in ("bos", "eos", "mask", *_FURTHER_STOPS)},
    **{"unk": "unknown", "sep": "seperator", "pad": "padding"},  # as GGUF spells it
}
_DEFAULT_IDS = {"llama": {"unk": 0, "bos": 1, "eos": 2}, "t5": {"pad": 0, "eos": 1, "unk": 2}}
# Bounds on what a header can make us derive.
_MAX_ADDED = 2**16
_MAX_MERGES = 2**21
_MAX_MERGED_LENGTH = 128
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}


def special_ids(metadata: Metadata, vocab_size: int) -> dict[str, int]:
    """By transformers' short names, such as "bos". llama.cpp too passes over an id that the model
    lacks.
    """
    defaults = _DEFAULT_IDS.get(metadata.text(f"{_KEY}model", ""), {})
    ids = {
        name: metadata.size(
            f"{_KEY}{key}_token_id", defaults.get(name, vocab_size), least=-1, most=2**32
        )
        for name, key in _SPECIAL_KEYS.items()
    }
    return {name: token for name, token in ids.items() if 0 <= token < vocab_size}


def generation_files(metadata: Metadata, ids: dict[str, int]) -> dict[str, bytes]:
    settings: dict[str, Any] = {
        f"{name}_token_id": ids[name] for name in ("bos", "pad") if name in ids
    }
    if stops := _stop_ids(metadata, ids):
        settings["eos_token_id"] = stops
    given: dict[str, Any] = {
        key: metadata.entries.get(f"general.sampling.{name}") for key, (name, _) in SAMPLING.items()
    }
    if sampling := {
        key: value
        for key, value in given.items()
        if type(value) in (int, float) and 0 < value < 2**31
    }:
        settings |= sampling | {"do_sample": True}
    return {GENERATION_CONFIG: json.dumps(settings).encode()}


def _stop_ids(metadata: Metadata, ids: dict[str, int]) -> list[int]:
    """Those that the header lists, and those that llama.cpp knows by their spelling."""
    tokens = metadata.texts(f"{_KEY}tokens", [])
    stops = [ids[name] for name in ("eos", *_FURTHER_STOPS) if name in ids]
    if metadata.is_array(ALL_STOPS):
        listed = metadata.entries[ALL_STOPS].tolist()
        stops += [id for id in listed if type(id) is int and 0 <= id < len(tokens)]
    stops += [tokens.index(token) for token in spelled_stops(tokens, ids)]
    exempt = [tokens.index(token) for token in exempt_stops(tokens) if token in tokens]
    return [id for id in dict.fromkeys(stops) if id not in exempt]


def tokenizer_files(metadata: Metadata, ids: dict[str, int]) -> dict[str, bytes]:
    """`metadata` has no prefix."""
    definition = tokenizer_definition(metadata)
    tokens = metadata.texts(f"{_KEY}tokens")
    named = {f"{name}_token": tokens[id] for name, id in ids.items() if name not in _FURTHER_STOPS}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **named, **_chat_templates(metadata)}
    return {
        "tokenizer.json": json.dumps(definition).encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
    }


def tokenizer_definition(metadata: Metadata) -> Definition:
    if (kind := metadata.text(f"{_KEY}model", "none")) not in _DEFINITIONS:
        raise UnsupportedError(f"it is of the kind {kind[:40]!r}")
    tokens = metadata.texts(f"{_KEY}tokens")
    ids = special_ids(metadata, len(tokens))
    types = _token_types(metadata, tokens, ids)
    # What only fills up the embedding's rows is no token.
    count = 1 + max(
        [*ids.values(), *(id for id, each in enumerate(types) if each != UNUSED)], default=-1
    )
    definition = _DEFINITIONS[kind](metadata, tokens[:count], ids)
    default_adds = definition.pop("adds")
    adds = [
        name
        for name in ("bos", "eos")
        if name in ids and metadata.flag(f"{_KEY}add_{name}_token", name in default_adds)
    ]
    if kind == "gemma4" and "bos" in ids:  # llama.cpp overrules the header here.
        adds.append("bos")
    strips = bool(PHI3_NAME.search(metadata.text("general.name", "")))
    return definition | {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": token, "special": each != USER_DEFINED, "normalized": False}
            | {
                "single_word": False,
                "lstrip": False,
                "rstrip": strips and token not in PHI3_UNSTRIPPED,
            }
            for id, (token, each) in enumerate(zip(tokens, types, strict=True))
            if each in ADDED
        ],
        "post_processor": _template({name: (tokens[ids[name]], ids[name]) for name in adds}),
    }


def _token_types(metadata: Metadata, tokens: list[str], ids: dict[str, int]) -> list[int]:
    """As llama.cpp has them once it has looked for its stops."""
    types = metadata.numbers(f"{_KEY}token_type", len(tokens), [NORMAL] * len(tokens))
    if sum(each in ADDED for each in types) > _MAX_ADDED:
        raise UnsupportedError(f"it has more than {_MAX_ADDED:,} special tokens")
    for token in spelled_stops(tokens, ids):
        types[tokens.index(token)] = CONTROL
    for token, kind in exempt_stops(tokens).items():
        if token in tokens:
            types[tokens.index(token)] = kind
    return types


def _byte_level(metadata: Metadata, tokens: list[str], ids: dict[str, int]) -> Definition:
    name = metadata.text(f"{_KEY}pre", "") or "default"
    if (splitting := next((each for each in SPLITTINGS if name in each.names), None)) is None:
        raise UnsupportedError(f"it splits text in the manner of {name[:40]!r}")
    steps = [
        {"type": "Digits", "individual_digits": True}
        if step == DIGITS
        else {"type": "Split", "pattern": {"Regex": step}, "behavior": "Isolated", "invert": False}
        for step in splitting.approximation or splitting.steps
        if step != WORDS
    ]
    steps.append(_BYTE_LEVEL | {"use_regex": WORDS in splitting.steps})
    return {
        "model": _bpe(tokens, _listed_merges(metadata, tokens))
        | {"ignore_merges": splitting.ignores_merges},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": _BYTE_LEVEL,
        "adds": ["bos"] * splitting.adds_bos,
    }


def _sentencepiece(metadata: Metadata, tokens: list[str], ids: dict[str, int]) -> Definition:
    """Any two tokens that spell a third are merged, the best score first."""
    scores = _scores(metadata)
    known = set(tokens)
    by_score = (
        token for _, token in sorted(zip(scores, tokens, strict=False), key=lambda pair: -pair[0])
    )
    cuts = (
        (token[:at], token[at:])
        for token in by_score
        if len(token) <= _MAX_MERGED_LENGTH
        for at in range(1, len(token))
    )
    merges = list(
        islice((pair for pair in cuts if pair[0] in known and pair[1] in known), _MAX_MERGES)
    )
    if len(merges) == _MAX_MERGES:
        raise UnsupportedError(f"it has more than {_MAX_MERGES:,} merges")
    return _with_marked_spaces(tokens, merges, ids, metadata.flag(f"{_KEY}add_space_prefix", True))


def _gemma4(metadata: Metadata, tokens: list[str], ids: dict[str, int]) -> Definition:
    return _with_marked_spaces(tokens, _listed_merges(metadata, tokens), ids, prepends=False)


def _with_marked_spaces(
    tokens: list[str], merges: list[Any], ids: dict[str, int], prepends: bool
) -> Definition:
    unknown = {"unk_token": tokens[ids["unk"]], "fuse_unk": True} if "unk" in ids else {}
    unmark = {"type": "Replace", "pattern": {"String": SPACE}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return {
        "model": _bpe(tokens, merges) | unknown | {"byte_fallback": True},
        "normalizer": {
            "type": "Sequence",
            "normalizers": [*[{"type": "Prepend", "prepend": SPACE}] * prepends, _MARK_SPACES],
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [unmark, {"type": "ByteFallback"}, {"type": "Fuse"}, *[strip] * prepends],
        },
        "adds": ["bos"],
    }


def _unigram(metadata: Metadata, tokens: list[str], ids: dict[str, int]) -> Definition:
    if "unk" not in ids:
        raise UnsupportedError("it has no token for unknown text")
    scheme = "always" if metadata.flag(f"{_KEY}add_space_prefix", False) else "never"
    spaces = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": True}
    trims = metadata.flag(f"{_KEY}remove_extra_whitespaces", False)
    return {
        "model": {
            "type": "Unigram",
            "unk_id": ids["unk"],
            "vocab": list(zip(tokens, _scores(metadata), strict=False)),
        },
        "normalizer": _character_table(metadata),
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*[{"type": "WhitespaceSplit"}] * trims, spaces],
        },
        "decoder": spaces,
        "adds": ["eos"],
    }


def _character_table(metadata: Metadata) -> Definition | None:
    """SentencePiece's. The tokenizers library panics at a damaged one, so it must never see it."""
    if not metadata.is_array(key := f"{_KEY}precompiled_charsmap"):
        return None
    table = metadata.entries[key].tobytes()
    if not _is_sound_table(table):
        raise UnsupportedError("its table of characters is damaged")
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}


def _is_sound_table(table: bytes) -> bool:
    """It has the size of a double-array trie, the trie, and the text into which the
    leaves point.
    """
    size = int.from_bytes(table[:4], "little")
    text = table[4 + size :]
    if size % 1024 or not size or not text or text.decode(errors="ignore").encode() != text:
        return False
    units = np.frombuffer(table, "<u4", size // 4, 4)
    nodes = np.union1d(np.flatnonzero(units < 2**31), [0])
    children = nodes ^ (units[nodes] >> 10 << (units[nodes] >> 6 & 8))
    if children.max() >= len(units):
        return False
    starts = units[children[units[nodes] & 256 > 0]] & 2**31 - 1
    return bool(
        (starts < len(text)).all() and (np.frombuffer(text, np.uint8)[starts] >> 6 != 2).all()
    )


def _bpe(tokens: list[str], merges: list[Any]) -> Definition:
    return {
        "type": "BPE",
        "vocab": {token: id for id, token in enumerate(tokens)},
        "merges": merges,
    }


def _scores(metadata: Metadata) -> list[float]:
    count = len(metadata.texts(f"{_KEY}tokens"))
    return metadata.numbers(f"{_KEY}scores", count, [0.0] * count)


def _listed_merges(metadata: Metadata, tokens: list[str]) -> list[tuple[str, str]]:
    """Without those that make no token, which the tokenizers library would refuse."""
    known = set(tokens)
    cuts = ((merge, merge.find(" ", 1)) for merge in metadata.texts(f"{_KEY}merges"))
    pairs = ((merge[:at], merge[at + 1 :]) for merge, at in cuts if at > 0)
    return [
        (left, right)
        for left, right in pairs
        if left in known and right in known and left + right in known
    ]


def _template(added: dict[str, tuple[str, int]]) -> Definition:
    def around(sequence: str) -> list[Definition]:
        before, after = (
            [{"SpecialToken": {"id": added[name][0], "type_id": 0}}] if name in added else []
            for name in ("bos", "eos")
        )
        return [*before, {"Sequence": {"id": sequence, "type_id": 0}}, *after]

    special = {token: {"id": token, "ids": [id], "tokens": [token]} for token, id in added.values()}
    return {
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": around("A") + around("B"),
        "special_tokens": special,
    }


def _chat_templates(metadata: Metadata) -> dict[str, Any]:
    """They go where a folder's would, into transformers' sandbox.

    Saving makes a file of each name.
    """
    key = "tokenizer.chat_template"
    names = (name for name in metadata.texts(f"{key}s", []) if re.fullmatch(r"\w+", name, re.ASCII))
    keys = {"default": key} | {name: f"{key}.{name}" for name in names}
    templates = [
        {"name": name, "template": metadata.text(own)}
        for name, own in keys.items()
        if own in metadata
    ]
    if [each["name"] for each in templates] == ["default"]:
        return {"chat_template": templates[0]["template"]}
    return {"chat_template": templates} if templates else {}


# Each also gives "adds", which names what llama.cpp puts around a text by default.
_DEFINITIONS: dict[str, Callable[[Metadata, list[str], dict[str, int]], Definition]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
    "t5": _unigram,
}
