"""`tokenizer.json` in GGUF's terms. Keys are the names of `GGUFWriter`'s methods, without `add_`.

llama.cpp knows each way of splitting text by a name. One that we cannot name is refused, since the
model would run on other tokens without any error.
"""

import base64
import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from jaxoff.core.errors import JaxoffError
from jaxoff.formats.gguf.splitting import DIGITS, SPLITTINGS, WORDS
from jaxoff.formats.gguf.usage import usage_metadata
from jaxoff.models.assets import Assets
from jaxoff.models.params import Params

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
# llama.cpp's converter takes these for control tokens, which are not printed, even where they are
# not marked so.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
# Gemma 4 marks these as special. llama.cpp must print them, or its server would find no thoughts
# and no tool calls.
_PRINTED = re.compile(
    r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>'
)
# In a model whose name matches, llama.cpp drops the spaces after added tokens, and aborts unless it
# finds these.
PHI3_NAME = re.compile("(?i)(phi)-?(3)")
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def tokenizer_metadata(params: Params) -> dict[str, Any]:
    vocabulary = _vocabulary(params.assets, params.architecture.vocab_size)
    return (
        vocabulary
        | usage_metadata(params, vocabulary["token_list"])
        | {"name": _model_name(params, vocabulary)}
    )


def _model_name(params: Params, vocabulary: dict[str, Any]) -> str:
    """It is the tokenizer's business, since llama.cpp tokenizes by it."""
    name = params.assets.name or params.architecture.model_type
    added = params.tokenizer.added_tokens_decoder.values()
    if any(token.rstrip for token in added) and {"</s>", *PHI3_UNSTRIPPED} <= set(
        vocabulary["token_list"]
    ):
        return name if PHI3_NAME.search(name) else f"{name} (Phi-3)"
    return PHI3_NAME.sub(r"\1 \2", name)


@lru_cache(maxsize=1)
def _vocabulary(assets: Assets, size: int) -> dict[str, Any]:
    tokenizer = assets.required_tokenizer()  # it also refuses a damaged file
    if "tokenizer.json" not in assets.files and not hasattr(tokenizer, "backend_tokenizer"):
        raise JaxoffError(
            f"The format 'gguf' needs a tokenizer.json, which a {type(tokenizer).__name__} lacks."
        )
    definition = json.loads(
        assets.files.get("tokenizer.json") or tokenizer.backend_tokenizer.to_str()
    )
    model = definition["model"]
    if is_unigram := isinstance(model["vocab"], list):
        entries = {id: (token, NORMAL) for id, (token, _) in enumerate(model["vocab"])}
        unknown = entries.get(model.get("unk_id"), [None])[0]
    elif "merges" in model:
        entries = {id: (token, NORMAL) for token, id in model["vocab"].items()}
        unknown = model.get("unk_token")
    else:
        raise JaxoffError(
            "The format 'gguf' needs a BPE tokenizer or a Unigram, and this one is "
            f"{model.get('type')}."
        )
    # Some tokens are only in tokenizer_config.json.
    decoder = tokenizer.added_tokens_decoder
    loaded = (
        {"id": id, "content": each.content, "special": each.special} for id, each in decoder.items()
    )
    for added in (*definition.get("added_tokens", ()), *loaded):
        if (content := added["content"]) == unknown:
            entries[added["id"]] = content, UNKNOWN
        elif (added["special"] or _LOOKS_SPECIAL.fullmatch(content)) and not _PRINTED.fullmatch(
            content
        ):
            entries[added["id"]] = content, CONTROL
        else:  # llama.cpp looks for it in the text as that was typed
            entries[added["id"]] = content.replace("▁", " "), USER_DEFINED
    if max(entries) >= size:
        raise JaxoffError(
            f"The tokenizer has the token id {max(entries)}, and the model only {size} tokens."
        )
    tokens, kinds = map(
        list, zip(*(entries.get(id, (f"[PAD{id}]", UNUSED)) for id in range(size)), strict=True)
    )
    steps = [*_steps(definition.get("normalizer")), *_steps(definition.get("pre_tokenizer"))]
    listed = {"token_list": tokens, "token_types": kinds}
    if is_unigram:
        return listed | _unigram(model, size, steps)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if model.get("byte_fallback"):
        return listed | _sentencepiece(tokens, kinds, merges, steps)
    splitting = _pre_tokenizer_name(steps, bool(model.get("ignore_merges")))
    return listed | {
        "tokenizer_model": "gpt2",
        "tokenizer_pre": splitting,
        "token_merges": list(map(" ".join, merges)),
    }


def _unigram(model: dict[str, Any], size: int, steps: list[dict[str, Any]]) -> dict[str, Any]:
    """T5's. Its table of characters is what turns tabs and line ends into spaces."""
    by_type = {step["type"]: step for step in steps}
    is_known = by_type.keys() - {"Strip", "Replace", "WhitespaceSplit"} == {
        "Precompiled",
        "Metaspace",
    }
    replaced = [step["pattern"] for step in steps if step["type"] == "Replace"]
    if not is_known or replaced not in ([], [{"Regex": " {2,}"}]) or model.get("byte_fallback"):
        raise _unknown_tokenizer_error(steps)
    scores = [float(score) for _, score in model["vocab"]]
    return {
        "tokenizer_model": "t5",
        "token_scores": scores + [-1e4] * (size - len(scores)),
        "add_space_prefix": _prepends_space(by_type["Metaspace"]),
        "remove_extra_whitespaces": bool(replaced) or "WhitespaceSplit" in by_type,
        "precompiled_charsmap": base64.b64decode(by_type["Precompiled"]["precompiled_charsmap"]),
    }


def _prepends_space(step: dict[str, Any]) -> bool:
    by_scheme = step.get("prepend_scheme", "always") != "never" and step.get(
        "add_prefix_space", True
    )
    return step["type"] == "Prepend" or (step["type"] == "Metaspace" and by_scheme)


def _sentencepiece(
    tokens: list[str], kinds: list[int], merges: list[Any], steps: list[dict[str, Any]]
) -> dict[str, Any]:
    """It joins the pair whose token scores highest, which is to say the earliest merge."""
    # Spaces may be replaced. Gemma then splits at spaces, of which none are left.
    others = (step for step in steps if step["type"] not in ("Prepend", "Metaspace"))
    if any(
        step.get("pattern") != {"String": " "} or "Replace" not in (step["type"], steps[0]["type"])
        for step in others
    ):
        raise _unknown_tokenizer_error(steps)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    return {
        "tokenizer_model": "llama",
        "token_scores": [-float(ranks.get(token, len(merges))) for token in tokens],
        "token_types": [
            BYTE if re.fullmatch("<0x[0-9A-F]{2}>", token) else kind
            for token, kind in zip(tokens, kinds, strict=True)
        ],
        "add_space_prefix": any(map(_prepends_space, steps)),
    }


def _pre_tokenizer_name(steps: list[dict[str, Any]], ignores_merges: bool) -> str:
    names = []
    for step in steps:
        if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            names += [WORDS] if step.get("use_regex", True) else []
        elif step["type"] == "Digits" and step["individual_digits"]:
            names.append(DIGITS)
        elif step["type"] != "NFC":  # which changes no ordinary text
            pattern = step.get("pattern", {}).get("Regex", step["type"])
            names.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
    alike = [each for each in SPLITTINGS if each.steps == tuple(names)]
    if not alike or steps[-1]["type"] != "ByteLevel":
        raise _unknown_tokenizer_error(steps)
    return min(alike, key=lambda each: each.ignores_merges != ignores_merges).names[0]


def _steps(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step is not None and step["type"] == "Sequence":
        for inner in step.get("pretokenizers") or step.get("normalizers") or ():
            yield from _steps(inner)
    elif step is not None:
        yield step


def _unknown_tokenizer_error(steps: list[dict[str, Any]]) -> JaxoffError:
    return JaxoffError(
        "The format 'gguf' cannot hold this tokenizer, which splits text by "
        f"{[step['type'] for step in steps]}. It holds those of GPT-2, SmolLM, Llama, Mistral, "
        "Qwen, Gemma, Phi, Olmo, GLM, gpt-oss, DeepSeek-V3 and T5."
    )
