"""A tokenizer in GGUF's terms. Keys are the names of `GGUFWriter`'s methods, without `add_`.

llama.cpp knows each way of splitting text by a name. One that we cannot name is refused, since the
model would run on other tokens without any error.
"""

import base64
import json
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from jaxoff.core.errors import JaxoffError
from jaxoff.core.printable import on_one_line
from jaxoff.formats.gguf.agreement import Keys, differences, probes_of, sample_chat
from jaxoff.formats.gguf.descriptions import description_of
from jaxoff.formats.gguf.splitting import DIGITS, SPLITTINGS, WORDS
from jaxoff.formats.gguf.tokenizer_files import PHI3_NAME, PHI3_UNSTRIPPED
from jaxoff.formats.gguf.usage import usage_metadata
from jaxoff.formats.gguf.vocabulary import Definition, prepends_space, steps_of, tokens_of
from jaxoff.models.assets import Assets
from jaxoff.models.gguf.metadata import UnsupportedError
from jaxoff.models.params import Params

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_STRIPPING_NAME = "Phi-3"


class _Header(NamedTuple):
    keys: Keys
    lost: list[str]  # It names the kinds of text for which llama.cpp gives other tokens.


def tokenizer_metadata(params: Params) -> Keys:
    keys = _header_of(params).keys
    keys = keys | usage_metadata(params, keys["token_list"]) | {"name": _model_name(params, keys)}
    if _would_get_two_starts(params, keys):
        # With this kind llama.cpp adds the BOS whatever the header says, and Ollama does not.
        keys |= {"tokenizer_model": "gemma4", "add_bos_token": False}
    return keys


def _would_get_two_starts(params: Params, keys: Keys) -> bool:
    """Ollama's own code starts Gemma 4's chats with a BOS, and then adds the tokenizer's too."""
    has_renderer = bool(description_of(params.architecture).ollama_renderers)
    is_gemmas = keys["tokenizer_model"] == "llama" and not keys["add_space_prefix"]
    return has_renderer and is_gemmas and keys["add_bos_token"] and "chat_template" in keys


def tokenizer_caveats(params: Params) -> list[str]:
    lost = _header_of(params).lost
    if not lost:
        return []
    return [
        "GGUF cannot say all that this tokenizer does. llama.cpp will give other tokens than "
        f"transformers for {'; '.join(lost)}. Where that matters, send its server token ids, or "
        "use another format."
    ]


def _header_of(params: Params) -> _Header:
    architecture = params.architecture
    engine = description_of(architecture).ollama_engine
    needs_merges = engine is not None and engine.reads_merges
    try:
        return _closest_header(params.assets, architecture.vocab_size, needs_merges)
    except UnsupportedError as reason:
        raise JaxoffError(f"The format 'gguf' cannot hold this tokenizer: {reason}.") from None


def _model_name(params: Params, keys: Keys) -> str:
    """It is the tokenizer's business, since llama.cpp tokenizes by it."""
    name = on_one_line(params.assets.name or params.architecture.model_type)
    if keys.get("name") != _STRIPPING_NAME:
        return PHI3_NAME.sub(r"\1 \2", name)
    if PHI3_NAME.search(name):
        return name
    return f"{name} ({_STRIPPING_NAME})"


@lru_cache(maxsize=1)
def _closest_header(assets: Assets, size: int, needs_merges: bool) -> _Header:
    """Of the headers that could stand for the tokenizer, the one that does best on the probes."""
    tokenizer = assets.required_tokenizer()  # It also refuses a damaged file.
    definition = _definition_of(assets)
    tokens = tokens_of(tokenizer, definition, size)
    _check_used_tokens(tokenizer, size)
    spellings = [token.spelling for token in tokens]
    keys = {"token_list": spellings, "token_types": [token.type for token in tokens]}
    keys |= _model_keys(definition, spellings, needs_merges)
    if (unknown := tokenizer.unk_token_id) is not None and unknown < size:
        keys["unk_token_id"] = unknown
    probes = probes_of(tokenizer, tokens)
    tried = [(each, differences(each, probes)) for each in _variants(keys, tokenizer)]
    closest, found = min(tried, key=lambda pair: [each.tokens for each in pair[1]])
    return _Header(closest, [each.subject for each in found if each.tokens])


def _definition_of(assets: Assets) -> Definition:
    """As transformers has loaded it, since a tokenizer's class may overrule its file."""
    tokenizer = assets.required_tokenizer()
    if hasattr(tokenizer, "backend_tokenizer"):
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
    elif "tokenizer.json" in assets.files:
        definition = json.loads(assets.files["tokenizer.json"])
    else:
        raise JaxoffError(
            f"The format 'gguf' needs a tokenizer.json, which a {type(tokenizer).__name__} lacks."
        )
    model = definition["model"]
    if "merges" not in model and not isinstance(model["vocab"], list):
        raise JaxoffError(
            "The format 'gguf' needs a BPE tokenizer or a Unigram, and this one is "
            f"{model.get('type')}."
        )
    return definition


def _check_used_tokens(tokenizer: "PreTrainedTokenizerBase", size: int) -> None:
    """A token without a row may be left out only if no ordinary prompt or answer has it."""
    used = [*tokenizer.encode("a"), tokenizer.eos_token_id or 0]
    for chat in sample_chat(tokenizer):
        used += tokenizer.encode(chat, add_special_tokens=False)
    if (last := max(used)) >= size:
        raise JaxoffError(
            f"The tokenizer uses {tokenizer.convert_ids_to_tokens(last)!r}, whose id is {last}, "
            f"and the model has only {size} tokens. Resize the model's embedding, or give it its "
            "own tokenizer."
        )


def _variants(keys: Keys, tokenizer: "PreTrainedTokenizerBase") -> Iterator[Keys]:
    """llama.cpp has two switches for spaces, and each holds for all added tokens alike.

    It puts a space before every stretch of text between them, or before none. And it drops the
    spaces after them if the model's name says Phi-3.
    """
    variants = [keys]
    if keys["tokenizer_model"] == "llama" and keys["add_space_prefix"]:
        variants.append(keys | {"add_space_prefix": False})
    strips = any(token.rstrip for token in tokenizer.added_tokens_decoder.values())
    if strips and {"</s>", *PHI3_UNSTRIPPED} <= set(keys["token_list"]):
        yield from (variant | {"name": _STRIPPING_NAME} for variant in variants)
    yield from variants


def _model_keys(definition: Definition, spellings: list[str], needs_merges: bool) -> Keys:
    model = definition["model"]
    steps = steps_of(definition)
    if isinstance(model["vocab"], list):
        return _unigram(model, len(spellings), steps)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    if not model.get("byte_fallback"):
        splitting = _pre_tokenizer_name(steps, bool(model.get("ignore_merges")))
        return {"tokenizer_model": "gpt2", "tokenizer_pre": splitting, "token_merges": merges}
    keys = _sentencepiece(spellings, merges, steps)
    if needs_merges:
        keys["token_merges"] = merges
    return keys


def _unigram(model: Definition, size: int, steps: list[Definition]) -> Keys:
    """T5's. Its table of characters is what turns tabs and line ends into spaces."""
    by_type = {step["type"]: step for step in steps}
    is_known = by_type.keys() - {"Strip", "Replace", "WhitespaceSplit"} == {
        "Precompiled",
        "Metaspace",
    }
    replaced = [step["pattern"] for step in steps if step["type"] == "Replace"]
    if not is_known or replaced not in ([], [{"Regex": " {2,}"}]) or model.get("byte_fallback"):
        raise _unknown_tokenizer_error(steps)
    scores = [float(score) for _, score in model["vocab"][:size]]
    return {
        "tokenizer_model": "t5",
        "token_scores": scores + [-1e4] * (size - len(scores)),
        "add_space_prefix": prepends_space(by_type["Metaspace"]),
        "remove_extra_whitespaces": bool(replaced) or "WhitespaceSplit" in by_type,
        "precompiled_charsmap": base64.b64decode(by_type["Precompiled"]["precompiled_charsmap"]),
    }


def _sentencepiece(spellings: list[str], merges: list[str], steps: list[Definition]) -> Keys:
    """It joins the pair whose token scores highest, which is to say the earliest merge."""
    # Spaces may be replaced. Gemma then splits at spaces, of which none are left.
    others = (step for step in steps if step["type"] not in ("Prepend", "Metaspace"))
    if any(
        step.get("pattern") != {"String": " "} or "Replace" not in (step["type"], steps[0]["type"])
        for step in others
    ):
        raise _unknown_tokenizer_error(steps)
    ranks = dict[str, int]()
    for rank, merge in enumerate(merges):
        ranks.setdefault(merge.replace(" ", ""), rank)
    return {
        "tokenizer_model": "llama",
        "token_scores": [-float(ranks.get(spelling, len(merges))) for spelling in spellings],
        "add_space_prefix": any(map(prepends_space, steps)),
    }


def _pre_tokenizer_name(steps: list[Definition], ignores_merges: bool) -> str:
    names = []
    for step in steps:
        if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            if step.get("use_regex", True):
                names.append(WORDS)
        elif step["type"] == "Digits" and step["individual_digits"]:
            names.append(DIGITS)
        elif step["type"] != "NFC":  # It changes no ordinary text, and a caveat names the rest.
            pattern = step.get("pattern", {}).get("Regex", step["type"])
            names.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
    alike = [each for each in SPLITTINGS if tuple(names) in (each.steps, each.approximation)]
    if not names or not alike or steps[-1]["type"] != "ByteLevel":
        raise _unknown_tokenizer_error(steps)
    return min(alike, key=lambda each: each.ignores_merges != ignores_merges).names[0]


def _unknown_tokenizer_error(steps: list[Definition]) -> JaxoffError:
    return JaxoffError(
        "The format 'gguf' cannot hold this tokenizer, which splits text by "
        f"{[step['type'] for step in steps]}. It holds those of GPT-2, SmolLM, Llama, Mistral, "
        "Qwen, Gemma, Phi, Olmo, GLM, gpt-oss, DeepSeek-V3 and T5."
    )
