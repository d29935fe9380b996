"""The walks by which models of the built-in families write answers and are scored on them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby

import jax
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener, Progress
from jaxoff.data.samples import Samples
from jaxoff.data.tokenizing import Example
from jaxoff.jobs.scoring_walk import Compared, Finals
from jaxoff.models.params import Params
from jaxoff.models.tasks import Batch
from jaxoff.parallel import hosts
from jaxoff.planning.writing import place_decoding
from jaxoff.runtime.decoding import decode
from jaxoff.runtime.identity import check_finite
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.run import Run, Walk
from jaxoff.runtime.sampling import Sampling
from jaxoff.runtime.scoring import TokenScores, batch_scores

# Each token takes a walk over all the weights, so many answers are written at once. This many
# tokens of prompts and answers bound their cache.
_TOKENS_AT_ONCE = 2**15
_SHORT = 256  # Below this length, padding costs less than compiling for another shape.
_BYTES_PER_TOKEN = 36  # for its id, mask and label, with their copies
_BYTES_PER_SCORE = 4 * len(TokenScores._fields)


class FamilyRunner:
    """A `Runner`. Rows go in groups of like length, so that one long chat pads no others."""

    def __init__(self, machine: Machine, compared: Compared) -> None:
        self._machine = machine
        self._compared = compared

    def prepare(self, examples: Sequence[Example], new_tokens: int) -> None:
        check_finite(*(params for _, params in self._compared.everyone))
        hosts.check_same_arrays([each.ids for each in examples], "data")
        lengths = [each.size + new_tokens for each in examples]
        per_token = _BYTES_PER_TOKEN + _BYTES_PER_SCORE * len(self._compared.models)
        self._machine = self._machine.reserving(per_token * sum(lengths))
        for group in _by_length(lengths):
            self._compared.place(self._machine, len(group), lengths[group[-1]])
        for _, params in self._compared.everyone:
            place_decoding(self._machine, params, 1, max(lengths) - new_tokens, max(lengths))

    def write(
        self, index: int, prompts: Sequence[np.ndarray], count: int, endings: Collection[int]
    ) -> list[np.ndarray]:
        name, params = self._compared.everyone[index]
        sampling = Sampling(jax.random.key(0), None, np.array(sorted(endings), np.int32))
        answers: dict[int, np.ndarray] = {}

        def write_part(part: list[int], walk: Walk) -> np.ndarray:
            def show(tokens: np.ndarray) -> None:
                done = len(answers) * count + tokens.size
                walk.notify(Progress(f"Writing the answers of {name}", done, len(prompts) * count))

            show(np.zeros(0))
            return decode(walk, params, [prompts[at] for at in part], count, sampling, show)

        for group in _by_length([len(prompt) + count for prompt in prompts]):
            run, rows = self._place_writing(params, len(group), len(prompts[group[-1]]), count)
            for start in range(0, len(group), rows):
                part = group[start : start + rows]
                answers.update(zip(part, run.walk(partial(write_part, part)), strict=True))
        return [answers[at] for at in range(len(prompts))]

    def score(self, examples: Sequence[Example]) -> list[list[TokenScores]]:
        _, reference = self._compared.everyone[-1]
        by_model: list[dict[int, TokenScores]] = [{} for _ in self._compared.models]
        for group in _by_length([each.size for each in examples]):
            samples = Samples.of([examples[at] for at in group], reference)
            scored = self._compared.score(self._machine, samples, _scores_by_row)
            for own, rows in zip(by_model, scored, strict=True):
                own.update(zip(group, rows, strict=False))  # Padding fills up the last batch.
        return [[own[at] for at in range(len(examples))] for own in by_model]

    def _place_writing(
        self, params: Params, prompts: int, longest: int, count: int
    ) -> tuple[Run, int]:
        """The run, and how many answers it writes at once."""
        rows = min(prompts, max(_TOKENS_AT_ONCE // (longest + count), 1))
        while True:
            try:
                return place_decoding(self._machine, params, rows, longest, longest + count), rows
            except JaxoffError:
                if rows == 1:
                    raise
                rows //= 2


def _by_length(lengths: Sequence[int]) -> Iterator[list[int]]:
    """The indices from the shortest up, in groups within which none is twice as long as another."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    for _, group in groupby(order, lambda at: (max(lengths[at], _SHORT) - 1).bit_length()):
        yield list(group)


def _scores_by_row(
    batches: Iterable[Batch], model: Finals, reference: Finals | None, notify: Listener
) -> list[TokenScores]:
    """Of each row only the places that have a label."""
    rows = []
    for scores in batch_scores(batches, model, reference, notify):
        for row, counted in enumerate(scores.counted):
            rows.append(TokenScores(*(each[row][counted > 0][None] for each in scores)))
    return rows
