"""Which samples a job reads: the data's, the model's own, and fresh ones to distil on."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import tee

import numpy as np

from jaxoff.core.config import Config
from jaxoff.core.effort import DRAWN_LENGTH, EFFORTS, OWN_SHARE, WRITTEN_LENGTH, Effort
from jaxoff.core.errors import JaxoffError
from jaxoff.data.samples import OwnText, Samples, Workload
from jaxoff.data.selection import Selection, check_length, select_samples
from jaxoff.data.sources import Data
from jaxoff.data.tokenizing import Encoder
from jaxoff.data.training import TrainingEncoder
from jaxoff.models.params import Params
from jaxoff.models.text_model import TextModel
from jaxoff.planning.effort import effort_of, is_wide
from jaxoff.runtime.machine import Machine

_SPARE = 1 / 8  # so many more samples are written than kept
_BLENDED_LENGTH = 256  # several such texts are joined to stand beside a longer sample of the data
# Each token of a text takes a walk over all the weights, which many short texts share.
_WIDE_MODELS_LENGTH = 64
# Each step of a distillation unpacks all the weights, so it takes up to so many tokens. But a pass
# keeps at least `DISTILLING_STEPS`.
_TOKENS_PER_STEP = 1024
DISTILLING_STEPS = 128
# The model's own text for the blocks and for the tuning comes from separate draws.
_CALIBRATION = 0
_TUNING = 1


def workload_of(machine: Machine, params: Params, cfg: Config) -> Workload:
    return _workload_at(machine, params, cfg, effort_of(params, cfg))


def ladder_workload(machine: Machine, params: Params, cfg: Config) -> Workload:
    """For all the sizes of a ladder, of which `cfg` is one."""
    effort = effort_of(params, cfg, in_ladder=True)
    return replace(_workload_at(machine, params, cfg, effort), is_shared=True)


def _workload_at(machine: Machine, params: Params, cfg: Config, effort: Effort) -> Workload:
    if not effort.e2e_epochs:
        return calibration_workload(machine, params, cfg, effort)
    data = again = cfg.data
    if isinstance(cfg.data, Iterator):
        data, again = tee(cfg.data)
    calibration = calibration_workload(machine, params, replace(cfg, data=data), effort)
    tuning = _distillation(machine, params, _for_tuning(cfg, again), calibration, effort)
    rows = cfg.training.rows
    if cfg.training.batch_size == "auto":
        rows = distilling_rows(tuning.count, tuning.length)
    return replace(calibration, for_tuning=replace(tuning, rows=rows))


def distilling_rows(samples: int, length: int) -> int:
    """The samples of a batch."""
    return max(min(_TOKENS_PER_STEP // length, samples // DISTILLING_STEPS), 1)


def tuning_workload(
    machine: Machine, params: Params, cfg: Config, learns_data: bool = False
) -> Workload:
    """For `tune`, which reads just the data that it is given.

    With `learns_data`, the data's own tokens are the targets, so its rows are a fine-tune's.
    """
    cfg = _for_tuning(cfg, cfg.data)
    effort = EFFORTS[cfg.effort]
    if cfg.data is None:
        workload = _written(machine, params, cfg, effort, _TUNING)
    else:
        encoder = None
        if learns_data:
            encoder = TrainingEncoder(params, answers_only=False)
        workload = _of_given(params, _draw(machine, params, cfg, effort, encoder).samples)
    return replace(workload, passes=cfg.given_epochs or 1, rows=cfg.training.rows)


def _for_tuning(cfg: Config, data: object) -> Config:
    seq_len = cfg.seq_len if cfg.tuning.seq_len == "auto" else cfg.tuning.seq_len
    return replace(cfg, data=data, seq_len=seq_len)


def calibration_workload(
    machine: Machine, model: TextModel, cfg: Config, effort: Effort
) -> Workload:
    fits_nothing = cfg.method == "rtn" and not (cfg.allocates or cfg.measures_peaks)
    if cfg.data is None:
        if fits_nothing and cfg.column is None:
            return Workload(0, 0)
        return _written(machine, model, cfg, effort, _CALIBRATION)
    given, are_ids = _draw(machine, model, cfg, effort)
    if fits_nothing:
        return _of_given(model, given)
    share = _own_share(model, cfg, by_default=0 if are_ids else OWN_SHARE)
    rows = round(share / (1 - share) * given.tokens / given.length)
    return _blend(model, given, rows, _CALIBRATION)


def _distillation(
    machine: Machine, params: Params, cfg: Config, calibration: Workload, effort: Effort
) -> Workload:
    """As many samples for each epoch as the blocks had, and as far as possible other ones."""
    epochs = effort.e2e_epochs
    if calibration.given is None:
        return _written(machine, params, cfg, effort, _TUNING, epochs)
    if cfg.is_efficientqat or not params.architecture.writes_text:
        return replace(
            _of_given(params, _draw(machine, params, cfg, effort).samples), passes=epochs
        )
    # The next token of the model's own text teaches it nothing.
    share = _own_share(params, cfg, OWN_SHARE) if cfg.tuning.loss != "next_token" else 0
    wanted = epochs * calibration.count
    pool, _ = _draw(machine, params, replace(cfg, samples=wanted + len(calibration.given)), effort)
    if (len(pool), pool.length) == (len(calibration.given), calibration.given.length) and not share:
        # In this order, the same are held out.
        return replace(_of_given(params, calibration.given), passes=epochs)
    from_data = max(wanted - round(share * wanted), 1)
    given = pool[np.argsort(pool.seen_shares(calibration.given), kind="stable")[:from_data]]
    own_rows = wanted - len(given) if share else 0
    workload = _blend(params, given, own_rows, _TUNING)
    return replace(workload, passes=round(wanted / workload.count))


def _draw(
    machine: Machine, model: TextModel, cfg: Config, effort: Effort, encoder: Encoder | None = None
) -> Selection:
    data = Data(cfg.data, cfg.column, cfg.offload.host_memory)
    count = for_device(machine, effort.drawn)
    length = for_device(machine, DRAWN_LENGTH)
    return select_samples(model, data, cfg.samples, cfg.seq_len, cfg.seed, count, length, encoder)


def for_device(machine: Machine, pair: tuple[int, int]) -> int:
    on_cpu, on_accelerator = pair
    return on_cpu if machine.compute.on_cpu else on_accelerator


def _of_given(model: TextModel, given: Samples) -> Workload:
    return Workload(len(given), given.length, given, model.assets.tokenizer_is_loaded)


def _own_share(model: TextModel, cfg: Config, by_default: float) -> float:
    if cfg.own_share == "auto":
        may_write = model.text_side.writes_text and not cfg.is_efficientqat
        return by_default if may_write else 0
    if cfg.own_share and not model.text_side.writes_text:
        raise JaxoffError(
            f"own_share is {cfg.own_share}, and this {model.text_side.class_name} cannot "
            "write text of its own. Leave it out."
        )
    return cfg.own_share


def _written(
    machine: Machine, model: TextModel, cfg: Config, effort: Effort, draw: int, times: int = 1
) -> Workload:
    if cfg.column is not None:
        raise JaxoffError(f"column is {cfg.column!r}, but there is no data (--data).")
    if not model.text_side.writes_text:
        raise JaxoffError(
            f"This {model.text_side.class_name} cannot write its own calibration text. "
            'Pass data (--data FILE), or method="rtn" (--method rtn), which needs none.'
        )
    usual_length = min(for_device(machine, WRITTEN_LENGTH), model.text_side.positions.trained)
    length = usual_length if cfg.seq_len == "auto" else cfg.seq_len
    check_length(model.text_side.positions, length, "seq_len")
    usual_count = for_device(machine, effort.written)
    count = times * (usual_count if cfg.samples == "auto" else cfg.samples)
    return Workload(count, length, own=_own_text(model, count, length, length, draw))


def _blend(model: TextModel, given: Samples, rows: int, draw: int) -> Workload:
    """With so many `rows` of the model's own."""
    if not rows:
        return _of_given(model, given)
    own = _own_text(model, rows, given.length, _BLENDED_LENGTH, draw)
    return replace(_of_given(model, given), count=len(given) + rows, own=own)


def _own_text(model: TextModel, samples: int, length: int, longest: int, draw: int) -> OwnText:
    """For so many samples of that length, each joined from texts of up to `longest` tokens."""
    if is_wide(model.text_side):
        longest = _WIDE_MODELS_LENGTH
    parts = math.ceil(length / longest)
    kept = samples * parts
    return OwnText(model, kept + int(_SPARE * kept), kept, math.ceil(length / parts), draw)
