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
from jaxoff.data.samples import Samples, Workload
from jaxoff.data.tokenizing import Example
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params, first_token
from jaxoff.runtime.decoding import Sampling, decode, place_decoding
from jaxoff.runtime.tiers import BYTES_PER_SECOND

if TYPE_CHECKING:
    from jaxoff.runtime.run import Run

_TASK = "Writing calibration text"
_ROWS_AT_ONCE = 256
_CACHE_BYTES = 2**32  # bounds the rows that are written at once


def place_writing(run: "Run", params: Params, workload: Workload) -> tuple["Run", float]:
    """And the seconds that it takes to read all the weights once a token. Warns if that alone is hours."""
    rows = _rows_at_once(run, params.architecture, workload)
    run = place_decoding(run, params, rows, 1, workload.length)
    tier, steps = run.placement.weights, -(-workload.count // rows) * workload.length
    rate = BYTES_PER_SECOND["host" if run.compute.on_cpu and tier == "device" else tier]
    if (seconds := steps * run.needs.weights / rate) > 3600:
        warnings.warn(
            f"With its weights on {tier}, the model may take {format_seconds(seconds)} to write its "
            "own calibration text. Pass data (--data FILE) instead.",
            JaxoffWarning,
            stacklevel=1,  # one place, so that a plan and its run warn once
        )
    # A cache that waits off the device comes and goes for every token.
    moved = 0 if run.placement.activations == "device" else steps * run.needs.activations
    return run, seconds + moved / BYTES_PER_SECOND[run.placement.activations]


def write_samples(run: "Run", params: Params, workload: Workload) -> Samples:
    run, _ = place_writing(run, params, workload)
    rows, steps, documents = _rows_at_once(run, params.architecture, workload), workload.length - 1, list[list[int]]()

    def write(index: int, run: "Run") -> dict[str, np.ndarray]:
        def show(done: int) -> None:
            rounds = index + math.ceil((workload.count - len(documents)) / rows)
            run.notify(Progress(_TASK, index * steps + done, rounds * steps))

        show(0)
        first = np.full((rows, 1), first_token(params), np.int32)
        sampling = Sampling(jax.random.fold_in(jax.random.key(run.seed), index), np.float32(1), np.zeros(0, np.int32))
        return {"tokens": np.hstack([first, decode(run, params, first.tolist(), steps, sampling, show)])}

    # Rounds that the journal has may be of another width, from other hardware or an earlier release.
    for index in count():
        documents += run.journal.once(f"samples-{index}", partial(run.walk, partial(write, index)))["tokens"].tolist()
        if len(documents) >= workload.count:
            break
    return Samples.of([Example([], document) for document in documents[: workload.count]], params)


def _rows_at_once(run: "Run", architecture: Architecture, workload: Workload) -> int:
    per_row = architecture.cache_bytes(workload.length, run.compute.dtype.itemsize) * len(architecture.blocks)
    rounds = -(-workload.count // max(min(_ROWS_AT_ONCE, _CACHE_BYTES // per_row), 1))
    return -(-workload.count // rounds)
