"""`tokenizer.json` in GGUF's terms. Keys are the names of `GGUFWriter`'s methods, without `add_`.

llama.cpp knows each way of splitting text by a name. One that we cannot name is refused, since the model
would run on other tokens without any error.
"""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from jaxoff.core.errors import JaxoffError
from jaxoff.formats.gguf.usage import usage_metadata
from jaxoff.models.assets import Assets
from jaxoff.models.params import Params

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
# llama.cpp's converter takes these for control tokens, which are not printed, even where they are not marked so.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SIGNS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
_SPLITTINGS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _SIGNS,): "llama-bpe",
    (_WORDS + r"\p{N}" + _SIGNS,): "qwen2",
    (_CASED_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",): "tekken",
}


def tokenizer_metadata(params: Params) -> dict[str, Any]:
    vocabulary = _vocabulary(params.assets, params.architecture.vocab_size)
    return vocabulary | usage_metadata(params, vocabulary["token_list"])


@lru_cache(maxsize=1)
def _vocabulary(assets: Assets, size: int) -> dict[str, Any]:
    tokenizer = assets.required_tokenizer()  # it also refuses a damaged file
    if "tokenizer.json" not in assets.files and not hasattr(tokenizer, "backend_tokenizer"):
        raise JaxoffError(f"The format 'gguf' needs a tokenizer.json, which a {type(tokenizer).__name__} lacks.")
    definition = json.loads(assets.files.get("tokenizer.json") or tokenizer.backend_tokenizer.to_str())
    model = definition["model"]
    if "merges" not in model:
        raise JaxoffError(f"The format 'gguf' needs a BPE tokenizer, and this one is {model.get('type')}.")
    entries = {id: (token, _NORMAL) for token, id in model["vocab"].items()}
    # Some tokens are only in tokenizer_config.json.
    decoder = tokenizer.added_tokens_decoder
    loaded = ({"id": id, "content": each.content, "special": each.special} for id, each in decoder.items())
    for added in (*definition.get("added_tokens", ()), *loaded):
        if (content := added["content"]) == model.get("unk_token"):
            entries[added["id"]] = content, _UNKNOWN
        elif added["special"] or _LOOKS_SPECIAL.fullmatch(content):
            entries[added["id"]] = content, _CONTROL
        else:  # llama.cpp looks for it in the text as that was typed
            entries[added["id"]] = content.replace("▁", " "), _USER_DEFINED
    if max(entries) >= size:
        raise JaxoffError(f"The tokenizer has the token id {max(entries)}, and the model only {size} tokens.")
    tokens, kinds = map(list, zip(*(entries.get(id, (f"[PAD{id}]", _UNUSED)) for id in range(size)), strict=True))
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    steps = [*_steps(definition.get("normalizer")), *_steps(definition.get("pre_tokenizer"))]
    if model.get("byte_fallback"):
        return {"token_list": tokens} | _sentencepiece(tokens, kinds, merges, steps)
    splitting = {"tokenizer_model": "gpt2", "tokenizer_pre": _pre_tokenizer_name(steps)}
    return splitting | {"token_list": tokens, "token_types": kinds, "token_merges": list(map(" ".join, merges))}


def _sentencepiece(
    tokens: list[str], kinds: list[int], merges: list[Any], steps: list[dict[str, Any]]
) -> dict[str, Any]:
    """It joins the pair whose token scores highest, which is to say the earliest merge."""
    if any(step["type"] not in ("Prepend", "Replace", "Metaspace") for step in steps):
        raise _unknown_tokenizer_error(steps)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return {
        "tokenizer_model": "llama",
        "token_scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "token_types": [
            _BYTE if re.fullmatch("<0x[0-9A-F]{2}>", token) else kind for token, kind in zip(tokens, kinds, strict=True)
        ],
        "add_space_prefix": any(
            step["type"] == "Prepend" or step.get("prepend_scheme") in ("first", "always") for step in steps
        ),
    }


def _pre_tokenizer_name(steps: list[dict[str, Any]]) -> str:
    names = []
    for step in steps:
        if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            names += ["words"] if step.get("use_regex", True) else []
        elif step["type"] == "Digits" and step["individual_digits"]:
            names.append("digits")
        elif step["type"] != "NFC":  # which changes no ordinary text
            names.append(step.get("pattern", {}).get("Regex", step["type"]))
    if tuple(names) not in _SPLITTINGS:
        raise _unknown_tokenizer_error(steps)
    return _SPLITTINGS[tuple(names)]


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step is not None and step["type"] == "Sequence":
        for inner in step.get("pretokenizers") or step.get("normalizers") or ():
            yield from _steps(inner)
    elif step is not None:
        yield step


def _unknown_tokenizer_error(steps: list[dict[str, Any]]) -> JaxoffError:
    return JaxoffError(
        f"The format 'gguf' cannot hold this tokenizer, which splits text by {[step['type'] for step in steps]}. "
        "It holds those of GPT-2, SmolLM, Llama 2 and 3, Mistral and Qwen."
    )
