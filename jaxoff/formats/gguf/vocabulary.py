"""A tokenizer's tokens as GGUF lists them: one spelling and one type for each row of the table."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxoff.core.errors import JaxoffError

if TYPE_CHECKING:
    from tokenizers import AddedToken
    from transformers import PreTrainedTokenizerBase

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
ADDED = (UNKNOWN, CONTROL, USER_DEFINED)  # These are found in the text before it is split.
SPACE = "\u2581"  # SentencePiece writes a space so.
BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# llama.cpp's converter takes these for control tokens, which are not printed, even where they are
# not marked so.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
# Gemma 4 marks these as special. llama.cpp must print them, or its server would find no thoughts
# and no tool calls.
_PRINTED = re.compile(
    r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>'
)

Definition = dict[str, Any]  # It is the content of a tokenizer.json, or a part of that.


class Token(NamedTuple):
    spelling: str
    type: int


def steps_of(definition: Definition) -> list[Definition]:
    """What the tokenizer does to a text before its model sees it, in order."""
    return [*_steps(definition.get("normalizer")), *_steps(definition.get("pre_tokenizer"))]


def prepends_space(step: Definition) -> bool:
    if step["type"] == "Metaspace":
        scheme = step.get("prepend_scheme", "always")
        return scheme != "never" and step.get("add_prefix_space", True)
    return step["type"] == "Prepend"


def tokens_of(
    tokenizer: "PreTrainedTokenizerBase", definition: Definition, size: int
) -> list[Token]:
    """An added token that has no row among the model's `size` is left out."""
    own = _own_spellings(definition["model"])
    added = tokenizer.added_tokens_decoder
    if beyond := [id for id in own if id >= size and id not in added]:
        raise JaxoffError(
            f"The tokenizer has the token id {max(beyond)}, and the model only {size} tokens. "
            "Give the model its own tokenizer."
        )
    tokens = {id: Token(spelling, NORMAL) for id, spelling in own.items()}
    for id, token in added.items():
        tokens[id] = _added_token(token, definition, is_own=id in own)
    if definition["model"].get("byte_fallback"):
        for id, (spelling, _) in tokens.items():
            if BYTE_TOKEN.fullmatch(spelling):
                tokens[id] = Token(spelling, BYTE)
    in_table = {id: token for id, token in tokens.items() if id < size}
    return _filled(_without_repeats(in_table, tokenizer), size)


def _own_spellings(model: Definition) -> dict[int, str]:
    if isinstance(model["vocab"], list):
        return {id: spelling for id, (spelling, _) in enumerate(model["vocab"])}
    return {id: spelling for spelling, id in model["vocab"].items()}


def _added_token(token: "AddedToken", definition: Definition, is_own: bool) -> Token:
    """`is_own` says that the tokenizer's model has the token too."""
    content = token.content
    if (token.special or _LOOKS_SPECIAL.fullmatch(content)) and not _PRINTED.fullmatch(content):
        return Token(content, CONTROL)
    if not definition["model"].get("byte_fallback"):
        return Token(content, USER_DEFINED)
    steps = steps_of(definition)
    if is_own and (SPACE in content or (content.isspace() and not any(map(prepends_space, steps)))):
        # Gemma's runs of spaces and line ends are such, and its merges make them too. Ollama looks
        # for added tokens in the order of their ids, and would cut each run into the shortest.
        return Token(content, NORMAL)
    if token.normalized and any(step["type"] == "Replace" for step in steps):
        # transformers finds it once the spaces are marked, and llama.cpp in the text as typed.
        content = content.replace(SPACE, " ")
    return Token(content, USER_DEFINED)


def _without_repeats(
    tokens: dict[int, Token], tokenizer: "PreTrainedTokenizerBase"
) -> dict[int, Token]:
    """llama.cpp aborts on a spelling that is listed twice, so only the id that text gets stays."""
    ids_of = defaultdict(list)
    for id, (spelling, _) in tokens.items():
        # llama.cpp would end a spelling at its first NUL, and so make it another token's.
        if "\0" not in spelling:
            ids_of[spelling].append(id)
    kept = []
    for spelling, ids in ids_of.items():
        if len(ids) > 1:
            given = tokenizer.encode(spelling, add_special_tokens=False)
            ids = [id for id in ids if id in given] or ids
        kept.append(ids[0])
    return {id: tokens[id] for id in kept}


def _filled(tokens: dict[int, Token], size: int) -> list[Token]:
    """Each row without a token gets a spelling that no other row has."""
    taken = {spelling for spelling, _ in tokens.values()}
    filled = []
    for id in range(size):
        if id in tokens:
            filled.append(tokens[id])
            continue
        spelling = f"[PAD{id}]"
        while spelling in taken:
            spelling = f"[{spelling}]"
        filled.append(Token(spelling, UNUSED))
    return filled


def _steps(step: Definition | None) -> Iterator[Definition]:
    if step is not None and step["type"] == "Sequence":
        for inner in step.get("pretokenizers") or step.get("normalizers") or ():
            yield from _steps(inner)
    elif step is not None:
        yield step
