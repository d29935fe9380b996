"""Calibration text that the model writes itself, which is the nearest thing to its training data."""

import math
import warnings
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxoff.core.errors import JaxoffWarning
from jaxoff.core.events import Progress
from jaxoff.core.sizes import format_seconds
from jaxoff.data.openings import draw_openings, keep_most_varied
from jaxoff.data.samples import OwnText, Samples, Workload
from jaxoff.data.tokenizing import Example
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params, without_tokenizer
from jaxoff.models.tasks import pad_rows
from jaxoff.runtime.decoding import Sampling, decode, place_decoding
from jaxoff.runtime.tiers import BYTES_PER_SECOND

if TYPE_CHECKING:
    from jaxoff.runtime.run import Run

_TASK = "Writing calibration text"
_ROWS_AT_ONCE = 288
_CACHE_BYTES = 2**32  # bounds the rows that are written at once
_AFFORDABLE_BYTES = 10**13  # of weights read: a quarter of an hour from the host


def place_writing(run: "Run", params: Params, workload: Workload) -> tuple["Run", float]:
    """And the seconds that it takes to read all the weights once a token. Warns if that alone is hours."""
    assert workload.own is not None
    run = run.replace(compute=run.compute.for_sampling(params.architecture.width))
    own, rows = workload.own, _rows_at_once(run, params.architecture, workload.own)
    run = place_decoding(run, params, rows, 1, own.length)
    tier, steps = run.placement.weights, -(-own.count // rows) * own.length
    rate = BYTES_PER_SECOND["host" if run.compute.on_cpu and tier == "device" else tier]
    if (seconds := steps * run.needs.weights / rate) > 3600:
        remedy = "Pass data (--data FILE) and" if workload.given is None else "Pass"
        warnings.warn(
            f"With its weights on {tier}, the model may take {format_seconds(seconds)} to write its "
            f"own calibration text. {remedy} own_share=0 (--own-share 0) instead.",
            JaxoffWarning,
            stacklevel=1,  # one place, so that a plan and its run warn once
        )
    # A cache that waits off the device comes and goes for every token.
    moved = 0 if run.placement.activations == "device" else steps * run.needs.activations
    return run, seconds + moved / BYTES_PER_SECOND[run.placement.activations]


def with_own_text(run: "Run", params: Params, workload: Workload) -> Samples | None:
    """All of the workload's samples."""
    if (own := workload.own) is None:
        return workload.given
    run, _ = place_writing(run, params, workload)
    rows, steps, texts = _rows_at_once(run, params.architecture, own), own.length - 1, list[np.ndarray]()
    writer = own.writer if run.may_load_tokenizer else without_tokenizer(own.writer)
    openings = draw_openings(writer, own.count, own.length, [run.seed, own.draw])

    def write(index: int, run: "Run") -> dict[str, np.ndarray]:
        def show(done: int) -> None:
            rounds = index + math.ceil((own.count - len(texts)) / rows)
            run.notify(Progress(_TASK, index * steps + done, rounds * steps))

        show(0)
        # The last round is filled up, so that it runs the same compiled code.
        begun, _ = pad_rows([openings[(len(texts) + at) % own.count].tokens for at in range(rows)], -1)
        forced = np.pad(begun[:, 1:], ((0, 0), (0, own.length - begun.shape[1])), constant_values=-1)
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(run.seed), own.draw), index)
        sampling = Sampling(key, np.float32(1), np.zeros(0, np.int32), forced)
        return {"tokens": np.hstack([begun[:, :1], decode(run, params, begun[:, :1].tolist(), steps, sampling, show)])}

    # Rounds that the journal has may be of another width, from other hardware.
    for index in count():
        texts += list(run.journal.once(f"samples-{index}", partial(run.walk, partial(write, index)))["tokens"])
        if len(texts) >= own.count:
            break
    kinds = [opening.kind for opening in openings]
    kept = keep_most_varied(np.array(texts[: own.count]), kinds, own.kept)
    joined = kept.reshape(workload.written, -1)[:, : workload.length]
    written = Samples.of([Example([], row) for row in joined], params)
    return written if workload.given is None else workload.given.joined(written)


def affordable_texts(params: Params, length: int) -> int:
    """How many are soon written even if the weights wait off the device. The hardware has no say in it."""
    return _AFFORDABLE_BYTES // (length * params.nbytes) * _most_rows(params.architecture, length, itemsize=2)


def _rows_at_once(run: "Run", architecture: Architecture, own: OwnText) -> int:
    rounds = -(-own.count // _most_rows(architecture, own.length, run.compute.cache_dtype.itemsize))
    return -(-own.count // rounds)


def _most_rows(architecture: Architecture, length: int, itemsize: int) -> int:
    per_row = architecture.cache_bytes(length, itemsize) * len(architecture.blocks)
    return max(min(_ROWS_AT_ONCE, _CACHE_BYTES // per_row), 1)
