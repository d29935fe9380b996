"""The samples that a model is fitted on: the user's, or text that the model writes itself."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import tee
from typing import Any

import jax
import numpy as np

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.events import Progress, ignore
from jaxoff.core.parallel import Parallel
from jaxoff.core.sizes import format_seconds
from jaxoff.data.samples import Samples
from jaxoff.data.selection import check_length, select_samples
from jaxoff.data.tokenizing import Example
from jaxoff.jobs.generate import Writer, first_token
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params, checked_leaves
from jaxoff.models.parts.layers import matmul_dtype
from jaxoff.parallel.choice import parallel_for
from jaxoff.runtime.budget import Needs, on_accelerator
from jaxoff.runtime.footprint import Footprint
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.store import Store
from jaxoff.runtime.tiers import Placement
from jaxoff.runtime.workspace import Workspace

_WRITING = "Writing calibration text"
_BYTES_PER_SECOND = {"device": 500e9, "host": 10e9, "disk": 2e9}  # assumed
_ROWS_AT_ONCE = 64
_CACHE_VALUES = 2**30  # bounds the rows that are written at once, by the size of their KV cache


@dataclass(frozen=True)
class Workload:
    """The calibration data, or the size of what the model is yet to write."""

    count: int
    length: int
    given: Samples | None = None
    from_text: bool = False
    for_tuning: "Workload | None" = None  # where E2E-QP has a length of its own

    @property
    def self_written(self) -> bool:
        return self.given is None and self.count > 0

    @property
    def identity(self) -> Any:
        return self.given.fingerprint if self.given else [self.count, self.length]


def workload_of(params: Params, cfg: Config, accelerator: bool = False) -> Workload:
    if isinstance(cfg.data, Workload):  # the command reads the data once, for the plan and for the run
        return cfg.data
    if not cfg.e2e_epochs or cfg.tuning.seq_len == "auto":
        return _workload(params, cfg, accelerator)
    data, again = tee(cfg.data) if isinstance(cfg.data, Iterator) else (cfg.data, cfg.data)
    for_tuning = tuning_workload(params, replace(cfg, data=again), accelerator)
    return replace(_workload(params, replace(cfg, data=data), accelerator), for_tuning=for_tuning)


def tuning_workload(params: Params, cfg: Config, accelerator: bool = False) -> Workload:
    length = cfg.seq_len if cfg.tuning.seq_len == "auto" else cfg.tuning.seq_len
    return _workload(params, replace(cfg, seq_len=length, e2e_epochs=1), accelerator)


def _workload(params: Params, cfg: Config, accelerator: bool) -> Workload:
    architecture = params.architecture
    accelerator = accelerator or on_accelerator()
    if cfg.data is not None:
        count, length = (128, 2048) if accelerator else (64, 256)
        given = select_samples(params, cfg.data, cfg.samples, cfg.seq_len, cfg.seed, count, length)
        return Workload(len(given), given.length, given, params.assets.tokenizer_is_loaded)
    if cfg.method == "rtn" and not cfg.allocates and not cfg.e2e_epochs:
        return Workload(0, 0)
    if architecture.encoder:
        raise JaxoffError(
            f"A {architecture.model_type} model cannot write its own calibration text. "
            'Pass data (--data FILE), or method="rtn" (--method rtn), which needs none.'
        )
    count, length = (256, 512) if accelerator else (64, 256)  # shorter, since each token takes a whole walk
    length = min(length, architecture.max_positions) if cfg.seq_len == "auto" else cfg.seq_len
    check_length(architecture, length, "seq_len")
    return Workload(count if cfg.samples == "auto" else cfg.samples, length)


def needs_to_write(params: Params, workload: Workload, dtype: Any, parallel: Parallel) -> Needs:
    rows = _rounds_and_rows(params.architecture, workload)[1]
    return Footprint(params.architecture, checked_leaves(params), rows, workload.length, dtype, parallel).generation(1)


def samples_of(params: Params, workload: Workload, cfg: Config, journal: Journal) -> Samples | None:
    if not workload.self_written:
        return workload.given
    notify = cfg.on_event or ignore
    needs = needs_to_write(params, workload, matmul_dtype(), parallel_for(params, cfg.parallel))
    workspace = Workspace(needs, cfg.offload, notify)
    streaming_seconds(params, workload, needs, workspace.placement, not on_accelerator())
    rounds, rows = _rounds_and_rows(params.architecture, workload)
    writer, steps = cache(lambda: Writer(params, workspace.placement)), workload.length - 1

    def write(index: int, store: Store) -> dict[str, np.ndarray]:
        """Documents from the model's own distribution, which is the nearest thing to its training data."""
        columns, key = [np.full(rows, first_token(params))], jax.random.fold_in(jax.random.key(cfg.seed), index)
        notify(Progress(_WRITING, index * steps, rounds * steps))
        for tokens in writer().write(columns[0][:, None].tolist(), steps, 1.0, key, store):
            columns.append(tokens)
            notify(Progress(_WRITING, index * steps + len(columns) - 1, rounds * steps))
        return {"tokens": np.stack(columns, axis=1).astype(np.int32)}

    written = (journal.once(f"samples-{at}", partial(workspace.run, partial(write, at))) for at in range(rounds))
    documents = [document for each in written for document in each["tokens"].tolist()]
    return Samples.of([Example([], document) for document in documents[: workload.count]], params)


def streaming_seconds(params: Params, workload: Workload, needs: Needs, placement: Placement, on_cpu: bool) -> float:
    """Writing reads all the weights once a token. Warns if that alone will take hours."""
    rate = _BYTES_PER_SECOND["host" if on_cpu and placement.weights == "device" else placement.weights]
    seconds = _rounds_and_rows(params.architecture, workload)[0] * workload.length * needs.weights / rate
    if seconds > 3600:
        warnings.warn(
            f"With its weights on {placement.weights}, the model may take {format_seconds(seconds)} to write its "
            "own calibration text. Pass data (--data FILE) instead.",
            JaxoffWarning,
            stacklevel=1,  # one place, so that a plan and its run warn once
        )
    return seconds


def _rounds_and_rows(architecture: Architecture, workload: Workload) -> tuple[int, int]:
    cached_per_row = 2 * workload.length * architecture.kv_width * len(architecture.blocks)
    rounds = -(-workload.count // max(min(_ROWS_AT_ONCE, _CACHE_VALUES // cached_per_row), 1))
    return rounds, -(-workload.count // rounds)


def warn_if_scarce(architecture: Architecture, tokens: int) -> None:
    widest = max(architecture.shapes[f"{layer}.kernel"][0] for layer in architecture.layers)
    if tokens < 2 * widest:
        warnings.warn(
            f"There is too little calibration data: {tokens} tokens, for layers with up to {widest} inputs. "
            f"The result will be poorer than it could be. Give at least {10 * widest} tokens.",
            JaxoffWarning,
            stacklevel=3,
        )
