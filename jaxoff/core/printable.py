"""Text that is safe to print. Names and metadata come from other people's files."""

import re

# These are the control characters, those that break or reorder a line, and the stand-ins for the
# bytes of a file's name that are not UTF-8.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object, keep: str = "\n\t") -> str:
    """Spell out each character that a terminal would obey, as Python does, but those in `keep`."""

    def spell(match: re.Match[str]) -> str:
        if match[0] in keep:
            return match[0]
        return match[0].encode("unicode_escape").decode()

    return _UNSAFE.sub(spell, str(text))


def on_one_line(text: object) -> str:
    """For a name, or a cell of a table, which must not pass for further lines of output."""
    return printable(text, keep="")
