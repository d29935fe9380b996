"""How much of the data may be in memory at once."""

import math
from dataclasses import dataclass

from jaxoff.core.errors import JaxoffError
from jaxoff.core.sizes import format_bytes, parse_bytes

_ROW_BYTES = 2**28
_LEAST_BUDGET = 10**9  # no job runs in less, and its own refusal says what it needs
_BUDGET_PER_ROW_BYTE = 32  # a row of JSON takes up to ten times its size once it is parsed
_BUDGET_PER_TOKEN = 128  # the samples take 36 bytes a token, with their shuffled copies


@dataclass(frozen=True)
class Limits:
    host_memory: str | int | None = None

    @property
    def row_bytes(self) -> int:
        return int(min(_ROW_BYTES, self._budget / _BUDGET_PER_ROW_BYTE))

    @property
    def document_bytes(self) -> float:
        """Of a file that can only be read whole."""
        return math.inf if self.host_memory is None else self.row_bytes

    def check_row(self, size: float, where: str) -> None:
        if size > self.row_bytes:
            raise JaxoffError(
                f"{where} is larger than {format_bytes(self.row_bytes)}, the most that a row may be"
                f"{self._within}. Split it into several rows, or put a long text into a .txt file."
            )

    def check_document(self, size: int, where: str, remedy: str) -> None:
        if size > self.document_bytes:
            raise JaxoffError(
                f"{where} can only be read whole, and is larger than "
                f"{format_bytes(self.row_bytes)}, the most for such a file{self._within}. {remedy}"
            )

    def check_tokens(self, count: int) -> None:
        if count > (most := self._budget / _BUDGET_PER_TOKEN):
            raise JaxoffError(
                f"The samples have more than {most:,.0f} tokens with their padding, the "
                f"most{self._within}. Draw some of the data with --samples (samples=), or raise "
                "the budget."
            )

    @property
    def _budget(self) -> float:
        return (
            math.inf
            if self.host_memory is None
            else max(parse_bytes(self.host_memory), _LEAST_BUDGET)
        )

    @property
    def _within(self) -> str:
        return (
            ""
            if self.host_memory is None
            else f" within a host_memory of {format_bytes(self._budget)}"
        )
