"""How a model is used, in GGUF's terms: special tokens, where it stops, templates, sampling and
pooling.

Keys are the names of `GGUFWriter`'s methods, without `add_`.
"""

import warnings
from typing import Any

from jaxoff.core.errors import JaxoffWarning
from jaxoff.formats.gguf.descriptions import description_of
from jaxoff.formats.gguf.pooling import pooling_metadata
from jaxoff.formats.gguf.stops import spelled_stops
from jaxoff.models.params import Params
from jaxoff.models.text_model import special_tokens, token_ids_in

SAMPLING = {
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "temperature": ("temp", float),
    "repetition_penalty": ("penalty_repeat", float),
}


def usage_metadata(params: Params, tokens: list[str]) -> dict[str, Any]:
    tokenizer = params.assets.required_tokenizer()
    metadata = dict[str, Any]()
    for name in ("bos", "eos", "unk", "sep", "pad", "mask"):
        key = f"{name}_token_id"
        if ids := token_ids_in(params, getattr(tokenizer, key)) or special_tokens(params, key):
            metadata[key] = ids[0]
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    full = tokenizer("a")["input_ids"]
    pooling = pooling_metadata(params)
    # A tokenizer may append an EOS for training. llama.cpp would append it to a prompt, and so it
    # refuses to generate.
    architecture = params.architecture
    has_encoder = description_of(architecture).encodes_prompt
    is_encoded = bool(pooling) or not architecture.causal or has_encoder
    adds = {"bos": full[0] != bare[0], "eos": full[-1] != bare[-1] and is_encoded}
    for name, token in (("bos", full[0]), ("eos", full[-1])):
        metadata |= {f"add_{name}_token": adds[name]} | (
            {f"{name}_token_id": token} if adds[name] else {}
        )
    metadata |= _further_stops(params, tokens, metadata.get("eos_token_id"))
    return metadata | pooling | _sampling(params) | _templates(params)


def _further_stops(params: Params, tokens: list[str], eos: int | None) -> dict[str, int]:
    """Beside the EOS, a header has two keys for the stops that llama.cpp does not know."""
    spelled = spelled_stops(tokens)
    others = [token for token in stop_tokens(params) if token != eos]
    others.sort(key=lambda token: tokens[token] in spelled)
    if missed := [tokens[token] for token in others[2:] if tokens[token] not in spelled]:
        message = (
            f"GGUF holds three stop tokens. llama.cpp will run past {missed} unless they are "
            "given as stop strings."
        )
        warnings.warn(message, JaxoffWarning, stacklevel=1)
    # Without the first key, Ollama stops at a fixed id, whatever token that is in this vocabulary.
    engine = description_of(params.architecture).ollama_engine
    fixed = token_ids_in(params, engine and engine.default_stop)
    if not others and eos is not None and any(tokens[token] not in spelled for token in fixed):
        others = [eos]
    return dict(zip(("eot_token_id", "eom_token_id"), others, strict=False))


def stop_tokens(params: Params) -> list[int]:
    """Trainers often change one of the three places that name them, and not the others."""
    # A single one there may be a mere default, so it only stands in.
    listed = params.config.get("eos_token_id")
    named = (
        listed if isinstance(listed, list) else None,
        params.assets.required_tokenizer().eos_token_id,
    )
    ids = (
        *special_tokens(params, "eos_token_id"),
        *(token for each in named for token in token_ids_in(params, each)),
    )
    return list(dict.fromkeys(ids))


def _templates(params: Params) -> dict[str, Any]:
    templates = params.assets.required_tokenizer().chat_template
    if isinstance(templates, dict):
        templates = [{"name": name, "template": template} for name, template in templates.items()]
    return {"chat_template": templates} if templates else {}


def _sampling(params: Params) -> dict[str, Any]:
    given = {key: params.assets.generation_setting(key) for key in SAMPLING}
    numbers = {key: value for key, value in given.items() if isinstance(value, int | float)}
    return {
        f"sampling_{name}": kind(numbers[key])
        for key, (name, kind) in SAMPLING.items()
        if key in numbers
    }
