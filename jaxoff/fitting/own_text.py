"""Calibration text that the model writes itself, which is the nearest thing to its
training data.
"""

import math
import warnings
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.events import Progress
from jaxoff.core.sizes import format_seconds
from jaxoff.data.openings import draw_openings, keep_most_varied
from jaxoff.data.samples import OwnText, Samples, Workload
from jaxoff.data.tokenizing import Example
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params, without_tokenizer
from jaxoff.models.tasks import pad_rows
from jaxoff.runtime.decoding import decode, place_decoding
from jaxoff.runtime.sampling import Sampling
from jaxoff.runtime.tiers import BYTES_PER_SECOND

if TYPE_CHECKING:
    from jaxoff.runtime.run import Run

_TASK = "Writing calibration text"
_ROWS_PER_ROUND = 288  # each round goes to the journal
_CACHE_BYTES = 2**32  # bounds the rows of a round
_AFFORDABLE_BYTES = 10**13  # of weights read: a quarter of an hour from the host


class Writing(NamedTuple):
    run: "Run"
    per_round: int  # texts
    rows: int  # that are written at once
    reading_seconds: float  # of all the weights, once a token
    seconds: float


def place_writing(run: "Run", params: Params, workload: Workload) -> Writing:
    """A round is written in parts where that keeps its cache on the device, and saves time.

    Warns if it takes hours.
    """
    assert workload.own is not None
    run = run.replace(compute=run.compute.for_sampling(params.architecture.width))
    own = workload.own
    per_round = _rows_per_round(run, params.architecture, own)
    options = list[Writing]()
    for halvings in count():
        rows = -(-per_round // 2**halvings)
        try:
            options.append(_writing(run, params, own, per_round, rows))
        except JaxoffError:
            if rows == 1 and not options:
                raise
        if rows == 1 or (options and options[-1].run.placement.activations == "device"):
            break
    writing = min(options, key=lambda each: each.seconds)
    if writing.reading_seconds > 3600:
        remedy = "Pass data (--data FILE) and" if workload.given is None else "Pass"
        warnings.warn(
            f"With its weights on {writing.run.placement.weights}, the model may take "
            f"{format_seconds(writing.reading_seconds)} to write its own calibration text. "
            f"{remedy} own_share=0 (--own-share 0) instead.",
            JaxoffWarning,
            stacklevel=1,  # one place, so that a plan and its run warn once
        )
    return writing


def _writing(run: "Run", params: Params, own: OwnText, per_round: int, rows: int) -> Writing:
    run = place_decoding(run, params, rows, 1, own.length)
    tier = run.placement.weights
    steps = math.ceil(own.count / per_round) * math.ceil(per_round / rows) * own.length
    reading = (
        steps
        * run.needs.weights
        / BYTES_PER_SECOND["host" if run.compute.on_cpu and tier == "device" else tier]
    )
    # A cache that waits off the device comes and goes for every token.
    moved = 0 if run.placement.activations == "device" else steps * run.needs.activations
    return Writing(
        run, per_round, rows, reading, reading + moved / BYTES_PER_SECOND[run.placement.activations]
    )


def with_own_text(run: "Run", params: Params, workload: Workload) -> Samples | None:
    """All of the workload's samples."""
    if (own := workload.own) is None:
        return workload.given
    run, per_round, rows, *_ = place_writing(run, params, workload)
    steps = own.length - 1
    texts = list[np.ndarray]()
    writer = own.writer if run.may_load_tokenizer else without_tokenizer(own.writer)
    openings = draw_openings(writer, own.count, own.length, [run.seed, own.draw])
    parts = math.ceil(per_round / rows)

    def write(index: int, run: "Run") -> dict[str, np.ndarray]:
        def show(part: int, tokens: np.ndarray) -> None:
            rounds = index + math.ceil((own.count - len(texts)) / per_round)
            run.notify(
                Progress(
                    _TASK, (index * parts + part) * steps + tokens.shape[1], rounds * parts * steps
                )
            )

        show(0, np.zeros((rows, 0)))
        # The last round and its last part are filled up, so that they run the same compiled code.
        begun, _ = pad_rows(
            [openings[(len(texts) + at) % own.count].tokens for at in range(per_round)], -1
        )
        forced = np.pad(
            begun[:, 1:], ((0, 0), (0, own.length - begun.shape[1])), constant_values=-1
        )
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(run.seed), own.draw), index)
        # Random numbers are drawn for the whole round, so that a text does not depend on its part.
        whole = Sampling(key, np.float32(1), np.zeros(0, np.int32), batch_rows=per_round)
        written = []
        for part, at in enumerate(np.arange(parts * rows).reshape(parts, rows) % per_round):
            sampling = replace(whole, forced=forced[at], first_row=part * rows)
            written.append(
                decode(run, params, begun[at, :1].tolist(), steps, sampling, partial(show, part))
            )
        return {"tokens": np.hstack([begun[:, :1], np.vstack(written)[:per_round]])}

    # Rounds that the journal has may be of another width, from other hardware.
    for index in count():
        texts += list(
            run.journal.once(f"samples-{index}", partial(run.walk, partial(write, index)))["tokens"]
        )
        if len(texts) >= own.count:
            break
    kinds = [opening.kind for opening in openings]
    kept = keep_most_varied(np.array(texts[: own.count]), kinds, own.kept)
    joined = kept.reshape(workload.written, -1)[:, : workload.length]
    written = Samples.of([Example([], row) for row in joined], params)
    return written if workload.given is None else workload.given.joined(written)


def affordable_texts(params: Params, length: int) -> int:
    """How many are soon written even if the weights wait off the device.

    The hardware has no say in it.
    """
    return (
        _AFFORDABLE_BYTES
        // (length * params.nbytes)
        * _most_rows(params.architecture, length, itemsize=2)
    )


def _rows_per_round(run: "Run", architecture: Architecture, own: OwnText) -> int:
    rounds = -(-own.count // _most_rows(architecture, own.length, run.compute.cache_dtype.itemsize))
    return -(-own.count // rounds)


def _most_rows(architecture: Architecture, length: int, itemsize: int) -> int:
    per_row = architecture.cache_bytes(length, itemsize) * len(architecture.blocks)
    return max(min(_ROWS_PER_ROUND, _CACHE_BYTES // per_row), 1)
