"""The plain matrix that turns the last stage's hidden state into logits."""

from dataclasses import dataclass
from typing import Any

from jaxoff.quant.qarray import is_quantized

HEAD = "lm_head.kernel"


@dataclass(frozen=True)
class HeadSpec:
    """In a class that predicts no tokens, the last stage gives the output itself.

    Attributes:
        name: the leaf that makes the logits, which is `HEAD` or the token table.
        tied: the config ties it to the token table, and the weights hold no other.
        predicts_tokens: the class has such a head. So does a bare model whose table is tied.
        logit_cap: a soft cap on the logits.
        is_implied: the config calls for a head of its own, though it says that the head is tied.
    """

    name: str
    tied: bool
    predicts_tokens: bool
    logit_cap: float | None
    is_implied: bool

    @property
    def is_own(self) -> bool:
        return self.name == HEAD

    def columns(self, leaf: Any, start: int = 0, stop: int | None = None) -> Any:
        """[width, stop - start]: the part of the head's leaf for a range of the vocabulary."""
        if is_quantized(leaf):
            return leaf.columns(slice(start, stop))
        if self.tied:
            return leaf[start:stop].T
        return leaf[:, start:stop]
