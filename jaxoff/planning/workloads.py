"""Which samples a job reads: those from the data, those that the model is to write, and fresh ones
to distil on.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import tee

import numpy as np

from jaxoff.core.config import Config
from jaxoff.core.effort import DRAWN_LENGTH, EFFORTS, OWN_SHARE, WRITTEN_LENGTH
from jaxoff.core.errors import JaxoffError
from jaxoff.data.samples import OwnText, Samples, Workload
from jaxoff.data.selection import Selection, check_length, select_samples
from jaxoff.data.sources import Data
from jaxoff.fitting.own_text import affordable_texts
from jaxoff.models.params import Params
from jaxoff.runtime.run import Run

_SPARE = 1 / 8  # so many more samples are written than kept
_BLENDED_LENGTH = 256  # several such texts are joined to stand beside a longer sample of the data
# Of a distillation, in which each step unpacks all the weights.
_TOKENS_PER_STEP = 1024
_LEAST_STEPS = 128
# The two draws.
_CALIBRATION = 0
_TUNING = 1


def workload_of(run: Run, params: Params, cfg: Config) -> Workload:
    # The command reads the data once, for the plan and for the run.
    if isinstance(cfg.data, Workload):
        return cfg.data
    if not (epochs := _distilling_epochs(params, cfg)):
        return _calibration(run, params, cfg)
    data, again = tee(cfg.data) if isinstance(cfg.data, Iterator) else (cfg.data, cfg.data)
    calibration = _calibration(run, params, replace(cfg, data=data))
    tuning = _distillation(run, params, _for_tuning(cfg, again), calibration, epochs)
    rows = max(min(_TOKENS_PER_STEP // tuning.length, tuning.count // _LEAST_STEPS), 1)
    rows = rows if cfg.training.batch_size == "auto" else cfg.training.rows
    return replace(calibration, for_tuning=replace(tuning, rows=rows))


def _distilling_epochs(params: Params, cfg: Config) -> int:
    """An effort asks for none where there is no distribution of tokens to follow."""
    return cfg.chosen_epochs if params.architecture.predicts_tokens else cfg.given_epochs


def tuning_workload(run: Run, params: Params, cfg: Config) -> Workload:
    """For `tune`, which reads just the data that it is given."""
    cfg = _for_tuning(cfg, cfg.data)
    if cfg.data is None:
        workload = _written(run, params, cfg, _TUNING)
    else:
        workload = _of_given(params, _draw(run, params, cfg).samples)
    return replace(workload, passes=cfg.given_epochs or 1, rows=cfg.training.rows)


def _for_tuning(cfg: Config, data: object) -> Config:
    return replace(
        cfg, data=data, seq_len=cfg.seq_len if cfg.tuning.seq_len == "auto" else cfg.tuning.seq_len
    )


def _calibration(run: Run, params: Params, cfg: Config) -> Workload:
    only_measures = cfg.method == "rtn" and not (cfg.allocates or cfg.measures_peaks)
    if cfg.data is None:
        return (
            Workload(0, 0)
            if only_measures and cfg.column is None
            else _written(run, params, cfg, _CALIBRATION)
        )
    given, are_ids = _draw(run, params, cfg)
    share = 0 if only_measures else _own_share(params, cfg, OWN_SHARE * (not are_ids))
    rows = round(share / (1 - share) * given.tokens / given.length)
    return _blend(params, cfg, given, rows, _CALIBRATION)


def _distillation(
    run: Run, params: Params, cfg: Config, calibration: Workload, epochs: int
) -> Workload:
    """As many samples for each epoch as the blocks had, and as far as possible other ones."""
    if calibration.given is None:
        return _written(run, params, cfg, _TUNING, epochs)
    if cfg.is_efficientqat or not params.architecture.writes_text:
        return replace(_of_given(params, _draw(run, params, cfg).samples), passes=epochs)
    # The next token of the model's own text teaches it nothing.
    share = _own_share(params, cfg, OWN_SHARE) if cfg.tuning.loss != "next_token" else 0
    wanted = epochs * calibration.count
    pool, _ = _draw(run, params, replace(cfg, samples=wanted + len(calibration.given)))
    if (len(pool), pool.length) == (len(calibration.given), calibration.given.length) and not share:
        # In this order, the same are held out.
        return replace(_of_given(params, calibration.given), passes=epochs)
    from_data = max(wanted - _own_rows(params, cfg, round(share * wanted), pool.length), 1)
    given = pool[np.argsort(pool.seen_shares(calibration.given), kind="stable")[:from_data]]
    workload = _blend(params, cfg, given, (wanted - len(given)) * bool(share), _TUNING)
    return replace(workload, passes=round(wanted / workload.count))


def _draw(run: Run, params: Params, cfg: Config) -> Selection:
    data = Data(cfg.data, cfg.column, cfg.offload.host_memory)
    device = not run.compute.on_cpu
    count = EFFORTS[cfg.effort].drawn[device]
    return select_samples(
        params, data, cfg.samples, cfg.seq_len, cfg.seed, count, DRAWN_LENGTH[device]
    )


def _of_given(params: Params, given: Samples) -> Workload:
    return Workload(len(given), given.length, given, params.assets.tokenizer_is_loaded)


def _own_share(params: Params, cfg: Config, by_default: float) -> float:
    if cfg.own_share == "auto":
        return by_default * (params.architecture.writes_text and not cfg.is_efficientqat)
    if cfg.own_share and not params.architecture.writes_text:
        raise JaxoffError(
            f"own_share is {cfg.own_share}, and this {params.architecture.class_name} cannot "
            "write text of its own. Leave it out."
        )
    return cfg.own_share


def _written(run: Run, params: Params, cfg: Config, draw: int, times: int = 1) -> Workload:
    architecture = params.architecture
    device = not run.compute.on_cpu
    if cfg.column is not None:
        raise JaxoffError(f"column is {cfg.column!r}, but there is no data (--data).")
    if not architecture.writes_text:
        raise JaxoffError(
            f"This {architecture.class_name} cannot write its own calibration text. "
            'Pass data (--data FILE), or method="rtn" (--method rtn), which needs none.'
        )
    length = (
        min(WRITTEN_LENGTH[device], architecture.max_positions)
        if cfg.seq_len == "auto"
        else cfg.seq_len
    )
    check_length(architecture, length, "seq_len")
    count = times * (EFFORTS[cfg.effort].written[device] if cfg.samples == "auto" else cfg.samples)
    return Workload(count, length, own=_own_text(params, count, length, draw))


def _blend(params: Params, cfg: Config, given: Samples, rows: int, draw: int) -> Workload:
    """With up to so many `rows` of the model's own."""
    if not (rows := _own_rows(params, cfg, rows, given.length)):
        return _of_given(params, given)
    parts, length = _parts_of(given.length)
    own = _own_text(params, rows * parts, length, draw)
    return replace(_of_given(params, given), count=len(given) + rows, own=own)


def _own_rows(params: Params, cfg: Config, rows: int, sample_length: int) -> int:
    """Unless it is asked for, a large model's own text must not hold up a job that has data."""
    parts, length = _parts_of(sample_length)
    return (
        min(rows, affordable_texts(params, length) // parts)
        if rows and cfg.own_share == "auto"
        else rows
    )


def _parts_of(sample_length: int) -> tuple[int, int]:
    """How many texts make a sample, and their length."""
    parts = -(-sample_length // _BLENDED_LENGTH)
    return parts, -(-sample_length // parts)


def _own_text(params: Params, kept: int, length: int, draw: int) -> OwnText:
    return OwnText(params, kept + int(_SPARE * kept), kept, length, draw)
