"""`finetune`: LoRA adapters, trained through the backward walk on a quantized or a dense base."""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from jaxoff.core.checks import check_integer, check_kind
from jaxoff.core.config import Config, Offload, Training
from jaxoff.core.display import Summarized
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.events import Listener, Note
from jaxoff.core.finetuning import Finetuning
from jaxoff.core.parallel import Parallel
from jaxoff.data.endings import with_trained_stops
from jaxoff.data.steps import Steps
from jaxoff.fitting.training.adapters import start_adapters, train_adapters
from jaxoff.fitting.training.lora import Adapters
from jaxoff.formats.destination import as_folder
from jaxoff.formats.merging import merge_adapter
from jaxoff.formats.peft import Adapter
from jaxoff.jobs.adapters import GRID_FIELDS, save_adapter, target_layers
from jaxoff.jobs.arguments import as_params, machine_for
from jaxoff.jobs.merge import check_merge, fit_back
from jaxoff.models.names import kernel_of
from jaxoff.models.params import Params, grids_of
from jaxoff.planning.finetuning import draw_steps, place_training
from jaxoff.planning.tokenizer_room import with_tokenizer
from jaxoff.runtime import folders
from jaxoff.runtime.identity import model_digest
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.resuming import open_journal, record_compute
from jaxoff.runtime.run import Run


@dataclass(frozen=True, repr=False)
class Finetuned(Summarized):
    """The fine-tuned model is `base`, plus `alpha / rank * A @ B` in each adapted layer.

    Attributes:
        base: the weights as they were given. Its generation config also stops at the tokens that
            end the trained answers.
        adapters: by layer name, A [in, rank] and B [rank, out]. From LoRA-GA, `rank` is twice the
            one that was trained.
        losses: each step's, before its update, in nats per predicted token.
        held_out_losses: by the number of steps before them. The one at 0 is the base's.
    """

    base: Params
    adapters: Adapters
    rank: int
    alpha: float
    losses: list[float]
    held_out_losses: dict[int, float]
    _machine: Machine
    _steps: Steps
    _base_digest: str
    _forget: Callable[[], object]  # removes the journal

    def save(
        self, path: str | os.PathLike[str], format: str = "auto", *, overwrite: bool = False
    ) -> Path:
        """Write a PEFT adapter. It names the folder or the Hub model that holds just these base
        weights.

        Where none is known, as for a model that was quantized in memory, the base goes into the
        subfolder `base`, in `format`.
        """
        folder = as_folder(path)
        adapter = Adapter.of(self.base.architecture, self.adapters, self.rank, self.alpha)
        save_adapter(adapter, self.base, self._base_digest, folder, format, overwrite)
        self._forget()
        return folder

    def merge(self) -> Params:
        """One model without adapters. On a dense base it is exact.

        On a quantized base it is fitted back to the same grids, on the training samples. That takes
        about as long as a quantization and 128 steps of training, and goes on after a crash as they
        do.
        """
        adapter = Adapter.of(self.base.architecture, self.adapters, self.rank, self.alpha)
        merged = merge_adapter(self.base, adapter, self._machine.root)
        if grids_of(self.base):
            scaled = {
                layer: (a, b * np.float32(self.alpha / self.rank))
                for layer, (a, b) in self.adapters.items()
            }
            merged = fit_back(
                self._machine, self.base, self.base.with_adapters(scaled), merged, self._steps
            )
        merged.after_export = (*merged.after_export, self._forget)
        return merged

    def summary(self) -> dict[str, str]:
        first, last = (self.held_out_losses.get(step) for step in (0, len(self.losses)))
        return {
            "adapters": f"rank {self.rank} on {len(self.adapters)} layers",
            "steps": f"{len(self.losses)}, on {len(self._steps.training)} samples",
            "held-out loss": "not measured"
            if last is None
            else f"{first:.4f} -> {last:.4f} nats per token",
        }


def finetune(
    params: Params,
    cfg: Config,
    settings: Finetuning | None = None,
    *,
    will_merge: bool = False,
    offload: Offload | None = None,
    parallel: Parallel | None = None,
    on_event: Listener | None = None,
) -> Finetuned:
    """Train LoRA adapters on `cfg.data`. `params` is quantized or dense, and is never changed.

    The same call after a crash goes on from the last saved step.

    Args:
        cfg: its `data`, `column`, `samples` (by default all), `seq_len` (whole rows) and `seed`.
        will_merge: refuse before the training if the result's `merge` would not fit the budgets.
    """
    check_kind("settings", settings, Finetuning, optional=True)
    base = as_params(params, cfg)
    settings = settings or Finetuning()
    cfg = cfg.override(offload=offload, parallel=parallel, on_event=on_event)
    layers = _checked_layers(base, cfg, settings)
    machine = machine_for(base, cfg)

    def place(steps: Steps, sample_bytes: int, needs_tokenizer: bool = False) -> Run:
        holding = machine.reserving(sample_bytes)
        if needs_tokenizer or base.assets.tokenizer_is_loaded:
            holding = with_tokenizer(holding)
        run = place_training(holding, base, layers, steps, settings)
        if will_merge:
            check_merge(holding, base, layers, settings.result_rank, steps)
        return run

    steps = draw_steps(machine, base, cfg, settings, place)
    sample_bytes = steps.training.nbytes + steps.held_out.nbytes
    run = place(steps, sample_bytes)
    # Token ids can be trained on without a tokenizer that jaxoff reads, and without room for one.
    with suppress(JaxoffError):
        if base.assets.has_tokenizer and not base.assets.tokenizer_is_loaded:
            run = place(steps, sample_bytes, needs_tokenizer=True)
        base = with_trained_stops(base, [steps.training, steps.held_out])
    digest = model_digest(base)
    samples = [each.fingerprint for each in (steps.training, steps.held_out)]
    identity = ["finetune", digest, layers, asdict(settings), cfg.seed, samples]
    training = f"{len(steps.training)} samples of up to {steps.training.length} tokens"
    run.notify(Note(f"Data: {training}; {len(steps.held_out)} more are held out"))
    with open_journal(run, identity, base.assets.name) as journal:
        record_compute(run, journal, is_resumed=journal.latest_state() is not None)
        start = start_adapters(base, layers, steps, settings, run, journal)
        work = partial(train_adapters, base, start, steps, settings, journal)
        adapters, history = run.walk(work, journal)
    checks = history.checks
    if checks and checks[steps.count] > checks[0]:
        warnings.warn(
            f"The held-out loss rose from {checks[0]:.4f} to {checks[steps.count]:.4f}. "
            "A smaller rate (--lr), fewer steps or more data may do better.",
            JaxoffWarning,
            stacklevel=2,
        )
    rank = settings.result_rank
    forget = partial(folders.remove, journal.folder)
    alpha = rank * settings.scaling if settings.from_gradients else settings.alpha
    return Finetuned(
        base, adapters, rank, alpha, history.losses, checks, run.machine, steps, digest, forget
    )


def _checked_layers(base: Params, cfg: Config, settings: Finetuning) -> list[str]:
    architecture = base.architecture
    architecture.check_predicts_tokens("fine-tuning")
    if cfg.data is None:
        raise JaxoffError("Fine-tuning needs data (--data): chats, pairs or text.")
    if not grids_of(base) and (given := cfg.first_given(*GRID_FIELDS, "recipe")):
        raise JaxoffError(
            f"{given} is given, but finetune leaves the base dense. Quantize it first, or "
            "afterwards."
        )
    for name in ("epochs", "batch_size", "validation"):
        if getattr(cfg.training, name) != getattr(Training, name):
            raise JaxoffError(
                f"Training({name}=...) is for quantizing, and has no effect here. Use Finetuning's."
            )
    layers = target_layers(architecture.chain, settings.targets)
    if settings.from_gradients:
        check_integer(
            "rank",
            settings.rank,
            1,
            min(min(architecture.chain.shapes[kernel_of(x)]) for x in layers) // 2,
        )
    return layers
