"""How long a model's samples may be."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Positions:
    """Both lengths are in tokens.

    Attributes:
        trained: the longest sample that the model was made for.
        limit: the length beyond which the model cannot run at all, if there is one.
        extrapolates: it may be given samples longer than `trained`.
    """

    trained: int
    limit: int | None
    extrapolates: bool
