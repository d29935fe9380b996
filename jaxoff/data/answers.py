"""Examples to train on: an answer ends with the token that stops the model, and a chat's prompts
may be left out.
"""

from dataclasses import replace
from itertools import takewhile
from operator import eq

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.data.records import Chat
from jaxoff.data.tokenizing import Encoder, Example, cut_from
from jaxoff.models.params import Params
from jaxoff.models.tasks import IGNORED


class TrainingEncoder(Encoder):
    def __init__(self, params: Params, answers_only: bool) -> None:
        super().__init__(params)
        if answers_only and self._prompt_apart:
            raise JaxoffError(
                "answers_only is for causal models. Give an encoder-decoder pairs, and leave it "
                "out."
            )
        self._answers_only = answers_only

    def _answer(self, text: str) -> list[int]:
        ids = self.plain(text)
        end = self.tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def _chat_example(self, chat: Chat, seq_len: int) -> Example:
        if not self._answers_only:
            return super()._chat_example(chat, seq_len)
        ids = np.array(self.chat(chat), np.int32)
        labels = np.where(self._mark_answers(chat, ids.tolist()), ids, IGNORED)
        return cut_from(
            Example.labelled(ids[:seq_len], labels[:seq_len]),
            Example.labelled(ids, labels),
            seq_len,
        )

    def _mark_answers(self, chat: Chat, ids: list[int]) -> np.ndarray:
        """An answer is what its turn adds to the chat so far, beyond the prompt from which the
        model would write.
        """
        turns = [
            at
            for at, message in enumerate(chat.messages)
            if at and message.get("role") == "assistant"
        ]
        if not turns:
            raise JaxoffError(
                f"{chat.where} has no assistant's turn, and answers_only predicts nothing else."
            )
        text = self.render(chat)
        marks = np.zeros(len(ids), bool)
        for turn in turns:
            before = replace(chat, messages=chat.messages[:turn], awaits_answer=False)
            prompt = self.render(before, opens_answer=True)
            through = self.render(replace(before, messages=chat.messages[: turn + 1]))
            # Some templates close a whole chat with a token that does not stand between its turns.
            if not text.startswith(through.removesuffix(self.tokenizer.eos_token or "")):
                raise JaxoffError(
                    f"The model's chat template writes the earlier turns of {chat.where} "
                    "otherwise once more follow, so answers_only cannot find them. Leave it out, "
                    "or give rows of input_ids with labels."
                )
            start, stop = (_shared_length(self.prompt(part), ids) for part in (prompt, through))
            marks[start:stop] = True
        return marks


def _shared_length(one: list[int], other: list[int]) -> int:
    """Of their common start."""
    return sum(1 for _ in takewhile(bool, map(eq, one, other)))
