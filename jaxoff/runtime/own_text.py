"""Calibration text that the model writes itself, which is the nearest thing to its training data."""

import warnings
from functools import partial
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
from jaxoff.runtime.decoding import decode

if TYPE_CHECKING:
    from jaxoff.runtime.run import Run

_TASK = "Writing calibration text"
_BYTES_PER_SECOND = {"device": 500e9, "host": 10e9, "disk": 2e9}  # assumed
_ROWS_AT_ONCE = 64
_CACHE_VALUES = 2**30  # bounds the rows that are written at once, by the size of their KV cache


def place_writing(run: "Run", params: Params, workload: Workload) -> tuple["Run", float]:
    """And the seconds that it takes to read all the weights once a token. Warns if that alone is hours."""
    rounds, rows = _rounds_and_rows(params.architecture, workload)
    run = run.place(needs := run.footprint(params, rows, workload.length).generation(1))
    tier = run.placement.weights
    rate = _BYTES_PER_SECOND["host" if run.compute.on_cpu and tier == "device" else tier]
    if (seconds := rounds * workload.length * needs.weights / rate) > 3600:
        warnings.warn(
            f"With its weights on {tier}, the model may take {format_seconds(seconds)} to write its "
            "own calibration text. Pass data (--data FILE) instead.",
            JaxoffWarning,
            stacklevel=1,  # one place, so that a plan and its run warn once
        )
    return run, seconds


def write_samples(run: "Run", params: Params, workload: Workload) -> Samples:
    run, _ = place_writing(run, params, workload)
    (rounds, rows), steps = _rounds_and_rows(params.architecture, workload), workload.length - 1

    def write(index: int, run: "Run") -> dict[str, np.ndarray]:
        columns, key = [np.full(rows, first_token(params))], jax.random.fold_in(jax.random.key(run.seed), index)
        run.notify(Progress(_TASK, index * steps, rounds * steps))
        for tokens in decode(run, params, columns[0][:, None].tolist(), steps, 1.0, key):
            columns.append(tokens)
            run.notify(Progress(_TASK, index * steps + len(columns) - 1, rounds * steps))
        return {"tokens": np.stack(columns, axis=1).astype(np.int32)}

    written = (run.journal.once(f"samples-{at}", partial(run.walk, partial(write, at))) for at in range(rounds))
    documents = [document for each in written for document in each["tokens"].tolist()]
    return Samples.of([Example([], document) for document in documents[: workload.count]], params)


def _rounds_and_rows(architecture: Architecture, workload: Workload) -> tuple[int, int]:
    cached_per_row = 2 * workload.length * architecture.kv_width * len(architecture.blocks)
    rounds = -(-workload.count // max(min(_ROWS_AT_ONCE, _CACHE_VALUES // cached_per_row), 1))
    return rounds, -(-workload.count // rounds)
