"""Which of the data is used: all of it in order, or a seeded draw in bounded memory."""

import os
import random
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

from jaxoff.core.errors import JaxoffError
from jaxoff.data.records import Record, Text, Tokens
from jaxoff.data.samples import Samples
from jaxoff.data.sources import Data, read_records
from jaxoff.data.tokenizing import Encoder, Example, split_text
from jaxoff.data.windows import choose_windows
from jaxoff.models.params import Params
from jaxoff.models.positions import Positions

# More than any tokenizer needs for a token of prose, so that a passage fills at least one window.
_CHARACTERS_PER_TOKEN = 8
# A stream of unknown length is drawn from its first items: this many for each sample.
_ITEMS_PER_SAMPLE = 50


class Selection(NamedTuple):
    samples: Samples
    are_ids: bool  # whether the data is token ids


def select_samples(
    params: Params,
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
    count = default_samples if samples == "auto" else samples
    length = (
        min(default_length, params.architecture.positions.trained) if seq_len == "auto" else seq_len
    )
    check_length(params.architecture.positions, length, "seq_len")
    records = read_records(data, length, count and count * _ITEMS_PER_SAMPLE)
    first = list(islice(records, 1))
    records = chain(first, records)
    encoder = encoder or Encoder(params)
    are_ids = bool(first) and isinstance(first[0], Tokens)
    cut_ids = seq_len != "auto"

    def examples_of(records: Iterable[Record], most: int | None = None) -> list[Example]:
        every = (
            each
            for each in encoder.examples(records, length, cut_ids)
            if each.is_of_use or each.whole
        )
        examples = []
        longest = 0
        for example in islice(every, most):
            examples.append(example)
            longest = max(longest, example.size)
            data.limits.check_tokens(len(examples) * longest)
        return examples

    if count is None or (are_ids and samples == "auto"):
        examples = examples_of(records)
    else:
        drawn = _draw(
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
        ranked.sort(key=lambda item: item[0] and length + 1 - item[1].size)
        examples = [example for _, example in ranked[:count]]
    if examples:
        examples = choose_windows(examples, length, seed, not params.chain.task.continues_prompt)
    if not (examples := [example for example in examples if example.is_of_use]):
        name = (
            f"The data {data.content}"
            if isinstance(data.content, str | os.PathLike)
            else "The data"
        )
        raise JaxoffError(f"{name} is empty: it has no sample of two tokens or more.")
    selected = Samples.of(examples, params)
    check_length(
        params.architecture.positions, selected.length, "The length of the data's token ids"
    )
    return Selection(selected, are_ids)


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
            yield from map(Text, split_text(record.text, length * _CHARACTERS_PER_TOKEN))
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


def _draw(records: Iterable[Record], count: int, seed: int) -> list[Record]:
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
