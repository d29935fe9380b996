"""Whether Ollama would compute with a file what llama.cpp does."""

from jaxoff.formats.gguf.agreement import Keys
from jaxoff.formats.gguf.descriptions import description_of
from jaxoff.formats.gguf.tokenizer import tokenizer_metadata
from jaxoff.formats.gguf.tokenizer_files import PHI3_NAME
from jaxoff.formats.gguf.vocabulary import ADDED
from jaxoff.models.architecture import specs_of
from jaxoff.models.gguf.ollama import SENTENCEPIECE
from jaxoff.models.params import Params


def engine_obstacle(params: Params) -> str | None:
    """Why Ollama would give other tokens or other logits, as a clause."""
    description = description_of(params.architecture)
    keys = tokenizer_metadata(params)
    splitting = _splitting_of(keys)
    if obstacle := description.ollama_obstacle(params.architecture, splitting):
        return obstacle
    if "pooling_type" in keys and keys["pooling_type"].name not in description.ollama_poolings:
        if not description.ollama_poolings:
            return "it cannot run an embedding model of this family"
        return "for this family it embeds a text by its last token, whatever the pooling"
    engine = description.ollama_engine
    if engine and engine.takes(splitting):
        return _added_token_obstacle(keys)
    return None


def engine_remarks(params: Params) -> list[str]:
    """Where Ollama departs a little from every model of this family, whoever wrote the file."""
    architecture = params.architecture
    description = description_of(architecture)
    engine = description.ollama_engine
    if engine is None:
        return []
    remarks = []
    keys = tokenizer_metadata(params)
    if keys["tokenizer_model"] == "gemma4":
        remarks.append("Start a `raw` prompt with the BOS token yourself.")
    if _splitting_of(keys) == engine.stands_in_for:
        remarks.append(
            "It gives other tokens for scripts with combining marks, such as Hindi and Thai, as "
            "with every file of this family."
        )
    if description.window_period:
        window = max(spec.window or 0 for spec in specs_of(architecture))
        if 0 < window < architecture.positions.trained:
            remarks.append(
                f"Its sliding windows span {window + 1:,} tokens and not {window:,}, as with every "
                "file of this family."
            )
    return remarks


def _splitting_of(keys: Keys) -> str:
    if keys["tokenizer_model"] in ("llama", "gemma4") and not keys["add_space_prefix"]:
        return SENTENCEPIECE
    return keys.get("tokenizer_pre") or keys["tokenizer_model"]


def _added_token_obstacle(keys: Keys) -> str | None:
    """Ollama's own engine looks for added tokens in the order of their ids, and as they stand."""
    if PHI3_NAME.search(keys["name"]):
        return "it keeps the spaces after added tokens, which this tokenizer drops"
    earlier = set[str]()
    for token, kind in zip(keys["token_list"], keys["token_types"], strict=True):
        if kind not in ADDED:
            continue
        parts = (token[start:stop] for stop in range(len(token) + 1) for start in range(stop))
        if inner := next((part for part in parts if part in earlier), None):
            return f"it cuts the added token {token!r} apart, since {inner!r} is one too"
        earlier.add(token)
    return None
