"""The samples that a model is fitted on: the user's, or text that the model writes itself."""

import warnings

import jax
import numpy as np

from jaxoff.config import Config
from jaxoff.data.samples import Samples
from jaxoff.data.selection import check_length, select_samples
from jaxoff.data.tokenizing import Example
from jaxoff.errors import JaxoffError, JaxoffWarning
from jaxoff.events import Listener, Progress
from jaxoff.generation import Writer, first_token
from jaxoff.models.architecture import Architecture
from jaxoff.offload.tiers import working_device
from jaxoff.params import Params

_ROWS_AT_ONCE = 64
_CACHE_VALUES = 2**31  # bounds the rows that are written at once, by the size of their KV cache


def default_size(self_written: bool) -> tuple[int, int]:
    """Samples and their length. Writing takes a walk for each token, so its samples are shorter."""
    if working_device().platform == "cpu":
        return 64, 256
    return (256, 512) if self_written else (128, 2048)


def given_samples(params: Params, cfg: Config) -> Samples:
    return select_samples(params, cfg.data, cfg.samples, cfg.seq_len, cfg.seed, *default_size(self_written=False))


def size_to_write(architecture: Architecture, cfg: Config) -> tuple[int, int]:
    if architecture.encoder:
        raise JaxoffError(
            f"A {architecture.model_type} model cannot write its own calibration text. "
            'Pass data (--data FILE), or method="rtn" (--method rtn), which needs none.'
        )
    count, length = default_size(self_written=True)
    length = min(length, architecture.max_positions) if cfg.seq_len == "auto" else cfg.seq_len
    check_length(architecture, length, "seq_len")
    return count if cfg.samples == "auto" else cfg.samples, length


def write_samples(params: Params, cfg: Config, notify: Listener) -> Samples:
    """Documents sampled from the model's own distribution, which is the nearest thing to its training data."""
    architecture = params.architecture
    count, length = size_to_write(architecture, cfg)
    cached_per_row = 2 * length * architecture.width * len(architecture.blocks)
    rounds = -(-count // max(min(_ROWS_AT_ONCE, _CACHE_VALUES // cached_per_row), 1))
    starts = np.full((-(-count // rounds), 1), first_token(params), np.int32)
    writer, key = Writer(params), jax.random.key(cfg.seed)
    task, total = "Writing calibration text", rounds * (length - 1)
    notify(Progress(task, 0, total))
    rows: list[list[int]] = []
    for index in range(rounds):
        columns = [starts[:, 0]]
        for tokens in writer.write(starts.tolist(), length - 1, 1.0, jax.random.fold_in(key, index)):
            columns.append(tokens)
            notify(Progress(task, index * (length - 1) + len(columns) - 1, total))
        rows += np.stack(columns, axis=1).tolist()
    return Samples.of([Example([], row) for row in rows[:count]], params)


def warn_if_scarce(architecture: Architecture, train: Samples) -> None:
    widest = max(architecture.shapes[f"{layer}.kernel"][0] for layer in architecture.layers)
    if train.tokens < 2 * widest:
        warnings.warn(
            f"There is too little calibration data: {train.tokens} tokens, for layers with up to {widest} inputs. "
            f"The result will be poorer than it could be. Give at least {10 * widest} tokens.",
            JaxoffWarning,
            stacklevel=3,
        )
