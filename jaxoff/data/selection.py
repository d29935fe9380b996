"""Which of the data is used: all of it in order, or a seeded draw in bounded memory."""

import os
import random
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.data.omissions import Omissions
from jaxoff.data.records import Record, Text, Tokens
from jaxoff.data.samples import Samples
from jaxoff.data.sources import Data, read_records
from jaxoff.data.tokenizing import Encoder, Example, split_text
from jaxoff.data.windows import choose_windows
from jaxoff.models.positions import Positions
from jaxoff.models.text_model import TextModel

# More than any tokenizer needs for a token of prose, so that a passage fills at least one window.
_CHARACTERS_PER_TOKEN = 8
# A stream of unknown length is drawn from its first items: this many for each sample.
ITEMS_PER_SAMPLE = 50


class Selection(NamedTuple):
    samples: Samples
    are_ids: bool  # whether the data is token ids


@dataclass(frozen=True)
class Draw:
    """The examples that were chosen, before they are padded to one shape.

    Attributes:
        length: the most tokens that one may have, unless they are token ids that stand as given.
        omissions: of the rows that were read.
        unusable: how many more examples had nothing to predict.
    """

    examples: list[Example]
    length: int
    are_ids: bool
    omissions: Omissions
    unusable: int


def select_samples(
    model: TextModel,
    data: Data,
    samples: Any,
    seq_len: Any,
    seed: int,
    default_samples: int | None,
    default_length: int,
    encoder: Encoder | None = None,
) -> Selection:
    """`samples` and `seq_len` are numbers or "auto". Token ids stand as they are unless a number is
    given.

    Without `default_samples`, "auto" takes all of the data.
    """
    encoder = encoder or Encoder(model)
    draw = draw_examples(
        model, data, samples, seq_len, seed, default_samples, default_length, encoder
    )
    return Selection(samples_of(draw, model, data, seed), draw.are_ids)


def draw_examples(
    model: TextModel,
    data: Data,
    samples: Any,
    seq_len: Any,
    seed: int,
    default_samples: int | None,
    default_length: int,
    encoder: Encoder,
) -> Draw:
    """The first half of `select_samples`, which warns of nothing."""
    count = default_samples if samples == "auto" else samples
    length = (
        min(default_length, model.text_side.positions.trained) if seq_len == "auto" else seq_len
    )
    check_length(model.text_side.positions, length, "seq_len")
    omissions = Omissions()
    records = omissions.sift(read_records(data, length, count and count * ITEMS_PER_SAMPLE))
    first = list(islice(records, 1))
    records = chain(first, records)
    are_ids = bool(first) and isinstance(first[0], Tokens)
    cut_ids = seq_len != "auto"
    unusable = 0

    def examples_of(records: Iterable[Record], most: int | None = None) -> list[Example]:
        nonlocal unusable
        examples = list[Example]()
        longest = 0
        tokens = 0
        for example in encoder.examples(records, length, cut_ids):
            if not (example.is_of_use or example.whole):
                # The last window of a text may be left with one token.
                unusable += not example.is_text
                continue
            examples.append(example)
            # Those beyond `length` may yet be cut to it, so their padding does not count here.
            longest = max(longest, min(example.size, length))
            tokens += example.size
            data.limits.check_tokens(max(len(examples) * longest, tokens))
            if len(examples) == most:
                break
        return examples

    if count is None or (are_ids and samples == "auto"):
        examples = examples_of(records)
    else:
        drawn = draw_records(
            _passages(records, length, count * length if cut_ids else None), 2 * count, seed
        )
        windows = [examples_of([record], count) for record in drawn]
        # Every passage's first window comes before any second one. Short leftovers come last.
        ranked = [
            (rank, example)
            for rank, row in enumerate(zip_longest(*windows))
            for example in row
            if example
        ]
        ranked.sort(key=lambda item: (item[0] > 0, item[0] and -item[1].size))
        examples = [example for _, example in ranked[:count]]
    for example in examples:
        for omission in example.omissions:
            omissions.add(omission)
    return Draw(examples, encoder.row_length(length), are_ids, omissions, unusable)


def samples_of(draw: Draw, model: TextModel, data: Data, seed: int) -> Samples:
    """Pad the examples, and tell the user what they lack of the data."""
    draw.omissions.warn()
    examples = draw.examples
    if examples:
        prompt_apart = not model.text_side.task.continues_prompt
        examples = choose_windows(examples, draw.length, seed, prompt_apart)
    usable = [example for example in examples if example.is_of_use]
    if not usable:
        name = (
            f"The data {data.content}"
            if isinstance(data.content, str | os.PathLike)
            else "The data"
        )
        raise JaxoffError(f"{name} is empty: it has no sample with a token to predict.")
    if unusable := draw.unusable + len(examples) - len(usable):
        message = f"{unusable} of the data's samples have no token to predict, and are skipped."
        warnings.warn(message, JaxoffWarning, stacklevel=1)
    data.limits.check_tokens(len(usable) * max(example.size for example in usable))
    selected = Samples.of(usable, model)
    check_length(model.text_side.positions, selected.length, "The length of the data's token ids")
    return selected


def check_length(positions: Positions, length: int, name: str) -> None:
    if length > positions.trained and not positions.extrapolates:
        raise JaxoffError(
            f"{name} is {length}, but the model has {positions.trained} positions. "
            "Use a shorter seq_len."
        )


def _passages(records: Iterable[Record], length: int, most_ids: int | None) -> Iterator[Record]:
    """Long text in parts, so that only those that are drawn get tokenized.

    Of a row of ids, only what can be used.
    """
    for record in records:
        if isinstance(record, Text):
            *parts, last = split_text(record.text, length * _CHARACTERS_PER_TOKEN)
            yield from (Text(part, ends_row=False) for part in parts)
            yield replace(record, text=last, continues=False)
        elif (
            isinstance(record, Tokens)
            and record.labels is None
            and most_ids
            and len(record.ids) > most_ids
        ):
            ids = record.ids if record.mask is None else record.ids[record.mask != 0]
            yield Tokens(ids[:most_ids].copy(), where=record.where)
        else:
            yield record


def draw_records(records: Iterable[Record], count: int, seed: int) -> list[Record]:
    """Reservoir sampling, in random order."""
    generator = random.Random(int(seed))
    drawn: list[Record] = []
    for seen, record in enumerate(records):
        if seen < count:
            drawn.append(record)
        elif (slot := generator.randrange(seen + 1)) < count:
            drawn[slot] = record
    generator.shuffle(drawn)
    return drawn
