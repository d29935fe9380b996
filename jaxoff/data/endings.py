"""The tokens that end what a model writes. A fine-tune learns them, and then stops at them."""

import json
from collections.abc import Sequence
from copy import copy
from functools import cached_property

from jaxoff.data.records import Message
from jaxoff.data.samples import Samples
from jaxoff.data.templates import ANSWER, PROBED_TOOL, QUESTION, ChatTemplate, calling
from jaxoff.models.assets import GENERATION_CONFIG
from jaxoff.models.params import Params
from jaxoff.models.text_model import TextModel, special_tokens

_THOUGHTS = dict.fromkeys(("thinking", "reasoning", "reasoning_content"), "THOUGHTMARKER")
_NEXT_QUESTION: Message = {"role": "user", "content": "NEXTMARKER"}
_LAST_ANSWER: Message = {"role": "assistant", "content": "LASTMARKER"}
_RESULT: Message = {
    "role": "tool",
    "name": PROBED_TOOL,
    "tool_call_id": "call00000",
    "content": "RESULTMARKER",
}
# Without a generation config, transformers takes these from the model's config.
_OTHER_TOKENS = ("bos_token_id", "pad_token_id", "decoder_start_token_id")


class Endings:
    """They are found by rendering made-up chats, and reading what follows each kind of answer."""

    def __init__(self, model: TextModel, template: ChatTemplate) -> None:
        self._template = template
        self._tokenizer = model.assets.required_tokenizer()
        self._added = self._tokenizer.added_tokens_decoder
        self._known = list(special_tokens(model, "eos_token_id"))
        if self._tokenizer.eos_token_id is not None:
            self._known.insert(0, self._tokenizer.eos_token_id)

    @cached_property
    def stops(self) -> frozenset[int]:
        """All the tokens at which the model is meant to stop."""
        found = (self._after_last_answer, self.after_earlier_answer, self._after_call)
        return frozenset(token for token in (*self._known, *found) if token is not None)

    @cached_property
    def after_text(self) -> str:
        """The EOS token as it is spelt, or nothing if the model has none."""
        spellings = (str(self._added[token]) for token in self._known if token in self._added)
        return self._tokenizer.eos_token or next(spellings, "")

    @cached_property
    def after_earlier_answer(self) -> int | None:
        """The token to stop at in an answer that more turns follow, if the template writes one."""
        text = self._template.try_out(QUESTION, ANSWER, _NEXT_QUESTION, _LAST_ANSWER)
        return self._stop_after_answer(self._tokens_between(text, "ANSWERMARKER", "NEXTMARKER"))

    def closed(self, ids: list[int], answer: Message) -> tuple[list[int], int]:
        """`ids` are of a chat that ends with `answer`. Returns them with a stop token at the end of
        the answer, and that token's place.

        Some templates write none, since their model stops at the start of the next turn.
        """
        for place in range(max(len(ids) - len(self._last_closing) - 2, 0), len(ids)):
            if ids[place] in self.stops and self._is_in_closing(ids[place + 1 :]):
                return ids, place
        choices = [self.after_earlier_answer, *self._known]
        if answer.get("tool_calls"):
            choices.insert(0, self._after_call)
        ending = [token for token in choices if token is not None][:1]
        closed = ids + ending
        return closed, len(closed) - 1

    def may_trail(self, token: int) -> bool:
        """Whether it still belongs to an answer if it follows that answer's stop token."""
        return token in self.stops or self._is_blank(token)

    def _is_blank(self, token: int) -> bool:
        return not self._tokenizer.decode([token]).strip()

    def _is_in_closing(self, tokens: list[int]) -> bool:
        return all(token in self._last_closing or self.may_trail(token) for token in tokens)

    @cached_property
    def _last_closing(self) -> list[int]:
        return self._tokens_between(self._template.try_out(QUESTION, ANSWER), "ANSWERMARKER")

    @cached_property
    def _after_last_answer(self) -> int | None:
        return self._stop_after_answer(self._last_closing)

    @cached_property
    def _after_call(self) -> int | None:
        """The call's own syntax comes first, and what stands between two calls is no end."""
        text = self._template.try_out(QUESTION, calling("FIRSTMARKER", "SECONDMARKER"))
        between_calls = self._tokens_between(text, "FIRSTMARKER", "SECONDMARKER")
        text = self._template.try_out(QUESTION, calling("FIRSTMARKER"), _RESULT)
        closing = self._tokens_between(text, "FIRSTMARKER", "RESULTMARKER")
        known = {*self._known, self._after_last_answer, self.after_earlier_answer}
        stops = [token for token in closing if token in known]
        for token in closing:
            is_inside = token in between_calls or token in self._inside_answer
            if token in self._added and not is_inside and not self._is_blank(token):
                stops.append(token)
        return next(iter(stops), None)

    @cached_property
    def _inside_answer(self) -> list[int]:
        """What stands between an answer's thoughts and its text cannot end it."""
        text = self._template.try_out(QUESTION, {**ANSWER, **_THOUGHTS})
        return self._tokens_between(text, "THOUGHTMARKER", "ANSWERMARKER")

    def _stop_after_answer(self, closing: list[int]) -> int | None:
        """Only a token of the template's own will do: the model also writes an ordinary one."""
        for token in closing:
            if token in self._known:
                return token
        for token in closing:
            if self._is_blank(token):
                continue
            if token not in self._added:
                break
            if token not in self._inside_answer:
                return token
        return None

    def _tokens_between(self, text: str, first: str, second: str | None = None) -> list[int]:
        """There are none if a marker is missing. Without `second`, they reach to the end."""
        between = text.partition(first)[2]
        if second is not None:
            between = between.rpartition(second)[0]
        return self._tokenizer(between, add_special_tokens=False)["input_ids"]


def with_trained_stops(params: Params, parts: Sequence[Samples]) -> Params:
    """The same model, whose generation config also stops at the endings that the samples teach."""
    stops = Endings(params, ChatTemplate(params.assets.required_tokenizer())).stops
    listed = special_tokens(params, "eos_token_id")
    new = [
        token
        for token in sorted(stops - set(listed))
        if any((samples.columns["labels"] == token).any() for samples in parts)
    ]
    if not new:
        return params
    settings = params.assets.generation_config
    if not settings:
        for key in _OTHER_TOKENS:
            if tokens := special_tokens(params, key):
                settings[key] = tokens[0]
    # With this entry, some versions of transformers make the settings anew from the model's config.
    settings.pop("_from_model_config", None)
    # The first stands in for a missing BOS or pad token, and GGUF holds only the first three.
    settings["eos_token_id"] = [*listed[:1], *new, *listed[1:]]
    stopping = copy(params)
    stopping.assets = params.assets.with_files(
        {GENERATION_CONFIG: json.dumps(settings, indent=2).encode()}
    )
    return stopping
