"""The date in a chat template, which asks for today's by calling `strftime_now`."""

import re
from datetime import date

_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def date_formats(template: str) -> set[str]:
    return {call[2] for call in _CALL.finditer(template)}


def with_date(template: str, day: date) -> str:
    """The template as it would be on that day, where its calls spell their formats out."""
    return _CALL.sub(lambda call: repr(day.strftime(call[2])), template)
