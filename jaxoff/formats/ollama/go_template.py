"""A layout as a template for Go's `text/template`, with the values that Ollama gives it.

That language has no arithmetic and no functions on strings. `len (slice $text $n)` is its way to
subtract, and a template that calls itself is its way to strip.
"""

import calendar
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from jaxoff.data.chats import THOUGHT_END, THOUGHT_START
from jaxoff.formats.ollama.layout import (
    POSITIONS_BY_TURNS_LEFT,
    WHITESPACE,
    Day,
    Entry,
    Layout,
    Piece,
    Place,
    Slot,
)

# A line is what stands between "{{" and "}}". Text is always a quoted string there, so nothing in a
# model's template can be taken for Go, or end the Modelfile's quotes.
Lines = list[str]

_DATE_FUNCTIONS = ("currentDate", "yesterdayDate")  # Both give YYYY-MM-DD.
_DATE_SPANS = {"%Y": "0 4", "%y": "2 4", "%m": "5 7", "%d": "8 10"}
_MONTH_NAMES = {"%b": calendar.month_abbr, "%B": calendar.month_name}
_STRIPPED_NAMES = {"": "nothing", "\n": "line breaks", WHITESPACE: "whitespace"}
_LONGEST_SPACE = 3  # In bytes of UTF-8.


class UnknownToGoError(Exception):
    """The layout has something that Ollama's templates cannot write."""


def go_template(layout: Layout) -> str:
    for_turns = {place: entry for place, entry in layout.entries.items() if place.role != "end"}
    for_ending = {place: entry for place, entry in layout.entries.items() if place.role == "end"}
    for_turn = _choice(for_turns)
    ending = _choice(for_ending)
    used = set(re.findall(r"\$(\w+)", "\n".join(for_turn + ending)))
    lines = [
        *_chat_variables(used),
        '$previous := "start"',
        "range $index, $turn := $turns",
        *_turn_variables(used, layout),
        *for_turn,
        "$previous = $role",
        "end",
        *ending,
    ]
    for left, right in sorted(set(_strippings(layout))):
        lines += _stripping_template(left, right)
    text = _indented(lines)
    if layout.thinks:
        # Ollama looks for this shape to learn the tags, and then keeps thoughts apart from answers.
        shape = f"{{{{ range .Messages }}}}{THOUGHT_START}{{{{ .Thinking }}}}{THOUGHT_END}"
        text += f"\n{{{{- if false }}}}{shape}{{{{ end }}}}{{{{ end }}}}"
    return text


def _chat_variables(used: set[str]) -> Lines:
    lines = [
        "$turns := .Messages",
        '$system := ""',
        '$system_form := "absent"',
        "with $first := index $turns 0",
        'if eq $first.Role "system"',
        "$turns = slice $turns 1",
        "$system = $first.Content",
        '$system_form = or (and $system "given") "empty"',
        "end",
        "end",
    ]
    if "thinking" in used:
        lines += [
            '$thinking := "default"',
            "if and .IsThinkSet (not .Think)",
            '$thinking = "off"',
            'else if eq .ThinkLevel "low" "high"',
            "$thinking = .ThinkLevel",
            "end",
        ]
    return lines


def _turn_variables(used: set[str], layout: Layout) -> Lines:
    lines = [
        "$role := $turn.Role",
        "$content := $turn.Content",
        'if or $turn.ToolCalls (not (eq $role "user" "assistant" "system"))',
        _failure("Tools, and roles beside user, assistant and system, are not in this template"),
        "end",
    ]
    if "position" in used:
        lines.append('$position := "earlier"')
        for turns_left, position in POSITIONS_BY_TURNS_LEFT.items():
            lines += [
                f"if eq (len (slice $turns $index)) {turns_left}",
                f"$position = {_quoted(position)}",
                "end",
            ]
    takes_inline_thoughts = any(place.thought_form == "inline" for place in layout.entries)
    if takes_inline_thoughts or used & {"thought", "thought_form"}:
        lines += [
            "$thought := $turn.Thinking",
            '$thought_form := or (and (eq $role "assistant") $thought "field") "absent"',
        ]
    if takes_inline_thoughts:
        lines += _inline_thought()
    return lines


def _inline_thought() -> Lines:
    start = _quoted(THOUGHT_START)
    end = _quoted(THOUGHT_END)
    return [
        'if and (eq $role "assistant") (not $thought)'
        f' (eq (printf "%.{len(THOUGHT_START)}s" $content) {start})',
        "range $at := len $content",
        f'if eq (printf "%.{len(THOUGHT_END)}s" (slice $content $at)) {end}',
        '$thought_form = "inline"',
        f"$thought = slice $content {len(THOUGHT_START)} $at",
        f"$content = slice (slice $content $at) {len(THOUGHT_END)}",
        "break",
        "end",
        "end",
        "end",
    ]


def _choice(entries: Mapping[Place, Entry]) -> Lines:
    """Branches on as few of a place's fields as tell the entries apart."""
    bodies = {place: tuple(_body(place, entry)) for place, entry in entries.items()}
    return _branches(bodies, ("role", *(field for field in Place._fields if field != "role")))


def _branches(bodies: Mapping[Place, tuple[str, ...]], fields: Sequence[str]) -> Lines:
    for field in reversed(fields):
        others = [other for other in fields if other != field]
        if _tell_apart(others, bodies):
            fields = others
    if not fields:
        return list(next(iter(bodies.values())))
    field, *others = fields
    by_value = defaultdict[str, dict[Place, tuple[str, ...]]](dict)
    for place, body in bodies.items():
        by_value[getattr(place, field)][place] = body
    values_by_branch = defaultdict[tuple[str, ...], list[str]](list)
    for value, part in by_value.items():
        values_by_branch[tuple(_branches(part, others))].append(value)
    # The first branch is the plainest chats', so it stands for any value that was never seen.
    usual, *special = values_by_branch
    lines: Lines = []
    for branch in special:
        values = " ".join(map(_quoted, values_by_branch[branch]))
        keyword = "else if" if lines else "if"
        lines += [f"{keyword} eq ${field} {values}", *branch]
    return [*lines, "else", *usual, "end"]


def _tell_apart(fields: Sequence[str], bodies: Mapping[Place, tuple[str, ...]]) -> bool:
    seen: dict[tuple[str, ...], tuple[str, ...]] = {}
    for place, body in bodies.items():
        key = tuple(getattr(place, field) for field in fields)
        if seen.setdefault(key, body) != body:
            return False
    return True


def _body(place: Place, entry: Entry) -> Iterator[str]:
    if entry is not None:
        for piece in entry:
            yield from _writing(piece)
    elif place.is_opening_answer:
        # Ollama drops old messages when a chat outgrows the context, and may leave an answer first.
        yield "continue"
    else:
        yield _failure("This model's chat template does not take these messages in this order")


def _failure(message: str) -> str:
    """Go has no way to raise an error, but that of a missing template quotes its name."""
    return f"template {_quoted(message)} ."


def _writing(piece: Piece) -> Lines:
    if isinstance(piece, Day):
        return _date(piece)
    if not isinstance(piece, Slot):
        return [_quoted(piece)]
    if piece.left or piece.right:
        return [f"template {_stripping_name(piece.left, piece.right)} ${piece.name}"]
    return [f"${piece.name}"]


def _date(day: Day) -> Lines:
    today = _DATE_FUNCTIONS[day.days_ago]
    lines = []
    for part in re.findall(r"%-?.|[^%]+", day.format):
        if part in _DATE_SPANS:
            lines.append(f"slice {today} {_DATE_SPANS[part]}")
        elif part in _MONTH_NAMES:
            choices = (
                f'(and (eq $month "{month:02}") {_quoted(_MONTH_NAMES[part][month])})'
                for month in range(1, 13)
            )
            lines += [f"with $month := slice {today} 5 7", f"or {' '.join(choices)}", "end"]
        elif part.startswith("%"):
            raise UnknownToGoError(f"it writes the date as {day.format!r}")
        else:
            lines.append(_quoted(part))
    return lines


def _strippings(layout: Layout) -> Iterator[tuple[str, str]]:
    for entry in layout.entries.values():
        for piece in entry or ():
            if isinstance(piece, Slot) and (piece.left or piece.right):
                yield piece.left, piece.right


def _stripping_name(left: str, right: str) -> str:
    if left == right:
        return _quoted(f"strip {_STRIPPED_NAMES[left]}")
    return _quoted(f"strip {_STRIPPED_NAMES[left]} before, {_STRIPPED_NAMES[right]} after")


def _stripping_template(left: str, right: str) -> Lines:
    """It takes one character off, and calls itself until there is none to take."""
    name = _stripping_name(left, right)
    lines = [
        f"define {name}",
        "$rest := $",
        f"range $width := {_LONGEST_SPACE + 1}",
        "if le $width (len $)",
    ]
    if left:
        characters = " ".join(map(_quoted, left))
        lines += [f"if eq (slice $ 0 $width) {characters}", "$rest = slice $ $width", "end"]
    if right:
        characters = " ".join(map(_quoted, right))
        lines += [
            "$end := len (slice $ $width)",
            f"if eq (slice $ $end) {characters}",
            "$rest = slice $ 0 $end",
            "end",
        ]
    return [
        *lines,
        "end",
        "end",
        "if eq $rest $",
        "$",
        "else",
        f"template {name} $rest",
        "end",
        "end",
    ]


def _quoted(text: str) -> str:
    """Only ASCII is written, since a Modelfile loses the characters that Go finds unprintable."""

    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        usual = {"\n": r"\n", '"': r"\"", "\\": r"\\"}
        return usual.get(match[0]) or (f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}")

    return '"' + re.sub(r'[^ -~]|["\\]', escape, text) + '"'


def _indented(lines: Lines) -> str:
    rows = []
    depth = 0
    for line in lines:
        keyword = line.partition(" ")[0]
        if keyword in ("else", "end"):
            depth -= 1
        rows.append(f"{'  ' * depth}{{{{- {line} }}}}")
        if keyword in ("if", "else", "range", "with", "define"):
            depth += 1
    return "\n".join(rows)
