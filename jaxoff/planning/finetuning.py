"""A fine-tune's samples and steps, and their placement within the machine's budgets."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.finetuning import Finetuning
from jaxoff.data.samples import Samples
from jaxoff.data.selection import Draw, draw_examples, samples_of
from jaxoff.data.sources import Data
from jaxoff.data.steps import Steps
from jaxoff.data.training import TrainingEncoder, with_starts_kept
from jaxoff.fitting.training.adapters import GRADIENT_SAMPLES
from jaxoff.models.names import kernel_of
from jaxoff.models.params import Params
from jaxoff.planning.block_needs import FLOAT
from jaxoff.planning.footprint import Footprint
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.run import Run

# It raises unless the job has room for such steps, beside so many bytes of samples.
RoomCheck = Callable[[Steps, int], object]
# Unless `seq_len` says otherwise, running text goes in windows of so many tokens, and no lack of
# memory cuts a row shorter.
_USUAL_LENGTH = 1024
_HELD_OUT_SHARE = 1 / 16
_MOST_HELD_OUT = 256
_TRIAL_SAMPLES = 256  # The longest so many stand for all while their length is chosen.
# So many tokens pass a block at once.
_CPU_BATCH_TOKENS = 1024
_ACCELERATOR_BATCH_TOKENS = 4096


def draw_steps(
    machine: Machine,
    base: Params,
    cfg: Config,
    settings: Finetuning,
    check_room: RoomCheck | None = None,
) -> Steps:
    """By default rows stay whole, as far as the model's positions and `check_room` allow."""
    data = Data(cfg.data, cfg.column, cfg.offload.host_memory)
    longest = None
    if cfg.seq_len == "auto" and base.chain.task.continues_prompt:
        longest = base.architecture.positions.trained
    encoder = TrainingEncoder(base, settings.answers_only, longest)
    draw = draw_examples(
        base, data, cfg.samples, cfg.seq_len, cfg.seed, None, _USUAL_LENGTH, encoder
    )

    def has_room(draw: Draw) -> bool:
        usable = [example for example in draw.examples if example.is_of_use]
        if check_room is None or not usable:
            return True
        trial = Samples.of(sorted(usable, key=attrgetter("size"))[-_TRIAL_SAMPLES:], base)
        try:
            data.limits.check_tokens(len(draw.examples) * trial.length)
            nbytes = trial.nbytes // len(trial) * len(draw.examples)
            check_room(_steps_of(machine, trial, settings, cfg.seed), nbytes)
        except JaxoffError:
            return False
        return True

    if longest and not draw.are_ids:
        length = max((example.size for example in draw.examples), default=0)
        while length > _USUAL_LENGTH and not has_room(draw):
            # With few lengths to choose from, a rerun finds its journal though less memory is free.
            length = 2 ** ((length - 1).bit_length() - 1)
            examples = [part for each in draw.examples for part in encoder.shortened(each, length)]
            draw = replace(draw, examples=examples, length=length)
    if settings.answers_only:
        _warn_of_plain_samples(draw)
    draw = replace(draw, examples=with_starts_kept(draw.examples))
    return _steps_of(machine, samples_of(draw, base, data, cfg.seed), settings, cfg.seed)


def place_training(
    machine: Machine, base: Params, layers: Sequence[str], steps: Steps, settings: Finetuning
) -> Run:
    footprint = Footprint.of(machine, base, steps.rows, steps.training.length)
    if settings.from_gradients:  # its one walk takes the kernels' gradients
        needs = footprint.backward(max(steps.size, min(GRADIENT_SAMPLES, len(steps.training))))
    else:
        needs = footprint.backward(steps.size, adapter_rank=settings.rank)
    # The host has the factors and Adam's two moments, what a walk reads and returns, and a step's
    # or a save's copies of those. After LoRA-GA, a walk's are twice as large.
    copies = 16 if settings.from_gradients else 10
    channels = sum(sum(base.chain.shapes[kernel_of(layer)]) for layer in layers)
    state = copies * settings.rank * channels * FLOAT
    return Run.place(machine, replace(needs, host=state, disk=state, repeated=True))


def _warn_of_plain_samples(draw: Draw) -> None:
    if plain := sum(each.labels is None and not len(each.prompt) for each in draw.examples):
        warnings.warn(
            f"{plain} of {len(draw.examples)} samples are plain text or token ids, in which "
            "answers_only finds no turns. All of their tokens are predicted. Give chats as "
            "'messages' to leave out the prompts.",
            JaxoffWarning,
            stacklevel=1,
        )


def _steps_of(machine: Machine, samples: Samples, settings: Finetuning, seed: int) -> Steps:
    share = settings.validation
    if isinstance(share, str):
        share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(samples))
    training, held_out = samples.split(share, seed)
    held_out = held_out[: len(samples) - len(training)]
    size = min(settings.batch_size, len(training))
    count = settings.steps or settings.epochs * math.ceil(len(training) / size)
    tokens = _CPU_BATCH_TOKENS if machine.compute.on_cpu else _ACCELERATOR_BATCH_TOKENS
    tokens *= machine.parallel.data
    rows = _rows_at_once(machine, size, tokens // samples.length)
    # One long row must not make all the short ones go one at a time. Their batches get no more
    # tokens than those that the job is placed for.
    tokens = min(tokens, rows * samples.length)
    more_rows = {}
    length = _USUAL_LENGTH
    while length < samples.length:
        more_rows[length] = _rows_at_once(machine, size, tokens // length)
        length *= 2
    return Steps(training, held_out, size, rows, count, seed, more_rows=more_rows)


def _rows_at_once(machine: Machine, size: int, most: int) -> int:
    """They divide a step's samples.

    Each stage of a pipeline needs a batch of its own to work on.
    """
    most = max(min(most, size // machine.parallel.pipeline), 1)
    return max(rows for rows in range(1, most + 1) if size % rows == 0)
