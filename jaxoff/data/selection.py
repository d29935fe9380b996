"""Which of the data is used: all of it in order, or a seeded draw in bounded memory."""

import random
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from typing import Any

from jaxoff.core.errors import JaxoffError
from jaxoff.data.records import Record, Text, Tokens
from jaxoff.data.samples import Samples
from jaxoff.data.sources import read_records
from jaxoff.data.tokenizing import Encoder, Example
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params

# More than any tokenizer needs for a token of prose, so that a passage fills at least one window.
_CHARACTERS_PER_TOKEN = 8
# A stream of unknown length is drawn from its first items: this many for each sample.
_ITEMS_PER_SAMPLE = 50


def select_samples(
    params: Params, data: Any, samples: Any, seq_len: Any, seed: int, default_samples: int | None, default_length: int
) -> Samples:
    """`samples` and `seq_len` are numbers or "auto". Token ids stand as they are unless a number is given.

    Without `default_samples`, "auto" takes all of the data.
    """
    count = default_samples if samples == "auto" else samples
    length = min(default_length, params.architecture.max_positions) if seq_len == "auto" else seq_len
    check_length(params.architecture, length, "seq_len")
    records = read_records(data, length, count and count * _ITEMS_PER_SAMPLE)
    first = list(islice(records, 1))
    records, encoder = chain(first, records), Encoder(params)
    are_ids, cut_ids = bool(first) and isinstance(first[0], Tokens), seq_len != "auto"

    def examples_of(records: Iterable[Record]) -> list[Example]:
        every = encoder.examples(records, length, cut_ids)
        return [example for example in every if example.target and (example.prompt or len(example.target) > 1)]

    if count is None or (are_ids and samples == "auto"):
        examples = examples_of(records)
    else:
        drawn = _draw(_passages(records, length * _CHARACTERS_PER_TOKEN), 2 * count, seed)
        windows = [examples_of([record]) for record in drawn]
        # Every passage's first window comes before any second one. Short leftovers come last.
        ranked = [(rank, example) for rank, row in enumerate(zip_longest(*windows)) for example in row if example]
        ranked.sort(key=lambda item: item[0] and length + 1 - len(item[1].prompt) - len(item[1].target))
        examples = [example for _, example in ranked[:count]]
    if not examples:
        name = f"The data {data}" if isinstance(data, str) or hasattr(data, "__fspath__") else "The data"
        raise JaxoffError(f"{name} is empty: it has no sample of two tokens or more.")
    selected = Samples.of(examples, params)
    check_length(params.architecture, selected.length, "The length of the data's token ids")
    return selected


def check_length(architecture: Architecture, length: int, name: str) -> None:
    if length > architecture.max_positions and not architecture.extrapolates:
        raise JaxoffError(
            f"{name} is {length}, but the model has {architecture.max_positions} positions. Use a shorter seq_len."
        )


def _passages(records: Iterable[Record], characters: int) -> Iterator[Record]:
    """Long text in parts that break at a space, so that only the parts that are drawn get tokenized."""
    for record in records:
        if not isinstance(record, Text):
            yield record
            continue
        text, start = record.text, 0
        while len(text) - start >= 2 * characters:
            space = text.find(" ", start + characters, start + characters * 5 // 4)
            stop = space if space > 0 else start + characters
            yield Text(text[start:stop])
            start = stop
        yield Text(text[start:])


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
