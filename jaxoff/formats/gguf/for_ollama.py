"""What a GGUF export holds for Ollama beside the weights."""

from jaxoff.formats.gguf.descriptions import description_of
from jaxoff.formats.gguf.header import GGUF_WEIGHTS, VISION
from jaxoff.formats.gguf.tokenizer import tokenizer_metadata
from jaxoff.formats.gguf.usage import stop_tokens
from jaxoff.formats.gguf.vision import vision_file
from jaxoff.formats.ollama.chat_template import ChatTemplate, carried_template, matching_renderer
from jaxoff.formats.ollama.modelfile import modelfile
from jaxoff.models.params import Params


def modelfile_of(params: Params, first_part: str) -> str:
    spellings = tokenizer_metadata(params)["token_list"]
    stops = [spellings[token] for token in stop_tokens(params)]
    files = [GGUF_WEIGHTS]
    if vision_file(params) and _takes_vision_file(params):
        files.append(VISION)
    text = modelfile(files, chat_template_of(params), stops, params.assets.generation_config)
    if first_part == GGUF_WEIGHTS:
        return text
    joining = f"llama-gguf-split --merge ./{first_part} ./{GGUF_WEIGHTS}"
    return f"# Ollama reads no split file. Join the parts first:\n# {joining}\n{text}"


def chat_template_of(params: Params) -> ChatTemplate:
    tokenizer = params.assets.required_tokenizer()
    if renderers := description_of(params.architecture).ollama_renderers:
        return matching_renderer(tokenizer, renderers)
    metadata = tokenizer_metadata(params)
    added_start = ""
    if metadata["add_bos_token"]:
        added_start = metadata["token_list"][metadata["bos_token_id"]]
    return carried_template(tokenizer, added_start)


def picture_remarks(params: Params) -> list[str]:
    if vision_file(params) and not _takes_vision_file(params):
        return ["It takes only text, since it reads no separate vision file for this family."]
    return []


def _takes_vision_file(params: Params) -> bool:
    """Given one, Ollama leaves its own engine for an older llama.cpp, which lacks such families."""
    return description_of(params.architecture).ollama_engine is None
