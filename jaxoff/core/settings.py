"""A setting is written once, as a field.

Its check, its entry in `help()` and its flag all follow from that.
"""

import math
from dataclasses import Field, field, fields, is_dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, get_args, get_origin

from jaxoff.core.checks import check_choice, check_integer, check_kind, check_number, check_size

Auto = Literal["auto"]


def setting(
    default: Any,
    text: str,
    low: int = 0,
    high: float = math.inf,
    *,
    shown: bool = True,
    **more: Any,
) -> Any:
    """An integer is within [low, high], and a float within [0, high).

    `more` may give `choices`, `flag` and `panel`.
    """
    text += f" One of {', '.join(more['choices'])}." if "choices" in more else ""
    return field(
        default=default, repr=shown, metadata={"text": text, "low": low, "high": high} | more
    )


def kinds_of(each: Field[Any]) -> tuple[list[Any], list[Any]]:
    """The types that its annotation allows, and the words: those of a `Literal`, and None."""
    options = get_args(each.type) or (each.type,)
    words = [
        word for option in options if get_origin(option) is Literal for word in get_args(option)
    ]
    return [option for option in options if get_origin(option) is not Literal], words + [None] * (
        type(None) in options
    )


class Settings:
    """The base of a frozen dataclass of settings."""

    flag_pattern: ClassVar[str] = "--{}"
    panel: ClassVar[str | None] = None  # of the command's help

    def __init_subclass__(cls) -> None:
        described = (
            (name, each)
            for name, each in vars(cls).items()
            if isinstance(each, Field) and each.metadata
        )
        entries = "".join(f"\n    {name}: {each.metadata['text']}" for name, each in described)
        cls.__doc__ = f"{cls.__doc__}\n\nAttributes:{entries}"

    def __post_init__(self) -> None:
        for each in fields(self):  # type: ignore[arg-type]
            name = each.name
            value = getattr(self, each.name)
            types, words = kinds_of(each)
            facts = each.metadata
            if "choices" in facts or bool in types:
                check_choice(name, value, facts.get("choices") or [True, False, *words])
            elif int in types and str in types:
                check_size(name, value)
            elif int in types:
                check_integer(name, value, facts["low"], facts["high"], also=words)
            elif float in types:
                check_number(name, value, facts["high"], also=words)
            elif is_dataclass(types[0]):
                check_kind(name, value, types[0], optional=None in words)
            # NumPy's numbers, as from a sweep over `np.arange`, would fail only at the end, in the
            # JSON record.
            if (
                isinstance(value, Real)
                and not isinstance(value, bool)
                and type(value) is not type(each.default)
            ):
                object.__setattr__(
                    self, name, int(value) if isinstance(value, Integral) else float(value)
                )
