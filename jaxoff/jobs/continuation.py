"""The text of a row's new tokens: where a stop string ends it, and how much of it a stream may
show.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

# A tokenizer that cleans up spaces turns "do n ' t" into "don't", so its last characters may still
# change.
_CLEANED_CHARACTERS = 8


class Continuation:
    """Its methods take all of the row's new tokens so far."""

    def __init__(
        self,
        tokenizer: Any,
        prompt: Sequence[int],
        endings: Sequence[int],
        stop: Sequence[str],
        keeps_special: bool = False,
    ) -> None:
        """Many models mark a tool call by special tokens, which `keeps_special` spells out."""
        self._tokenizer = tokenizer
        self._spell = partial(tokenizer.decode, skip_special_tokens=not keeps_special)
        self._prompt = list(prompt)
        self._endings = endings
        self._stop = stop
        self._prompt_text = self._spell(self._prompt)
        self._shown = 0  # characters
        # In tokens, with the one that ends the text, once that is found.
        self.length: int | None = None

    def find_end(self, new: np.ndarray) -> bool:
        """Whether the text has ended. Where it has does not depend on how often this is asked."""

        def has_ended(count: int) -> bool:
            return bool(np.isin(new[:count], self._endings).any()) or self._has_stop(new[:count])

        if self.length is None and has_ended(len(new)):
            self.length = bisect_left(range(len(new)), True, key=has_ended)
        return self.length is not None

    def read_text(self, new: np.ndarray) -> str:
        text = self._decode(new[: self.length])
        return text[: min((text.find(stop) for stop in self._stop if stop in text), default=None)]

    def take_piece(self, new: np.ndarray, is_last: bool) -> str:
        """The text since the last piece, as far as later tokens cannot change it."""
        text = self.read_text(new)
        if not is_last and self.length is None:
            text = text.rstrip("\ufffd")  # the first bytes of a character
            text = (
                text[:-_CLEANED_CHARACTERS]
                if self._tokenizer.clean_up_tokenization_spaces
                else text
            )
            begun = (
                size
                for stop in self._stop
                for size in range(len(stop) + 1)
                if text.endswith(stop[:size])
            )
            text = text[: len(text) - max(begun, default=0)]
        piece = text[self._shown :]
        self._shown += len(piece)
        return piece

    def _has_stop(self, new: np.ndarray) -> bool:
        return bool(self._stop) and any(map(self._decode(new).__contains__, self._stop))

    def _decode(self, new: np.ndarray) -> str:
        """Together with the prompt, since some tokenizers drop the space that a
        text starts with.
        """
        tokens = new[~np.isin(new, self._endings)].tolist()
        whole = self._spell([*self._prompt, *tokens])
        if whole.startswith(self._prompt_text):
            return whole[len(self._prompt_text) :]
        return self._spell(tokens)
