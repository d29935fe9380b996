"""The settings of a run. Whatever can be checked without the model is checked on construction."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

from jaxoff.core.checks import check_choice, check_integer, check_number, check_seed, check_size
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener
from jaxoff.core.parallel import Parallel, checked_parallel

Auto = Literal["auto"]
METHODS = ("rtn", "solve", "block_ap")
FORMATS = ("auto", "dense", "compressed-tensors", "gptq", "gguf", "flax")
TIERS = ("auto", "device", "host", "disk")
SKIP = "skip"


@dataclass(frozen=True, kw_only=True)
class Training:
    """How Block-AP trains each block.

    Attributes:
        epochs: passes over the samples. "auto" is 1 after the solve, and 2 from plain rounding.
        batch_size: samples per step. "auto" is 1, but where blocks are solved, short samples go together, up to
            about 1024 tokens.
        weight_lr: Adam's peak rate for the weights. Both rates decay along a cosine to a twentieth.
        quant_lr: the rate for scales and zero points.
        validation: the share of the samples that is held out to choose each block's result.
        early_stop: stop a block after so many epochs in a row without a better held-out loss. 0: never.
        init: start from the "solve", or from "rtn", plain rounding on a min-max grid.
        loss: "relative" divides each token's squared error by about its target's mean square; "mse" does not.
        units: "grid" trains weights in grid steps and scales in logs, so that one rate suits every model
            and width. "raw" trains the values themselves.
    """

    epochs: int | Auto = "auto"
    batch_size: int | Auto = "auto"
    weight_lr: float | Auto = "auto"
    quant_lr: float | Auto = "auto"
    validation: float = 1 / 16
    early_stop: int = 0
    init: str = "solve"
    loss: str = "relative"
    units: str = "grid"

    def __post_init__(self) -> None:
        check_integer("epochs", self.epochs, 1, also=["auto"])
        check_integer("batch_size", self.batch_size, 1, also=["auto"])
        check_number("weight_lr", self.weight_lr, also=["auto"])
        check_number("quant_lr", self.quant_lr, also=["auto"])
        check_number("validation", self.validation, below=1)
        check_integer("early_stop", self.early_stop, 0)
        check_choice("init", self.init, ["solve", "rtn"])
        check_choice("loss", self.loss, ["relative", "mse"])
        check_choice("units", self.units, ["grid", "raw"])
        _use_builtin_numbers(self)

    @property
    def rows(self) -> int:
        """Of a batch, where no method has chosen for "auto"."""
        return 1 if self.batch_size == "auto" else self.batch_size


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """How E2E-QP trains the scales of the whole model.

    Attributes:
        loss: "kl" from the full-precision model, or "next_token", which leaves out the prompts of pairs.
            "auto" is "kl" where that model is at hand.
        lr: Adam's peak rate, on the logs of the scales.
        accumulate: batches per step.
        clip: the most that the gradient's norm may be. 0: no limit.
        seq_len: tokens per sample. "auto" is that of the blocks.
    """

    loss: str = "auto"
    lr: float = 1e-3
    accumulate: int = 1
    clip: float = 1.0
    seq_len: int | Auto = "auto"

    def __post_init__(self) -> None:
        check_choice("loss", self.loss, ["auto", "kl", "next_token"])
        check_number("lr", self.lr)
        check_integer("accumulate", self.accumulate, 1)
        check_number("clip", self.clip)
        check_integer("seq_len", self.seq_len, 2, also=["auto"])
        _use_builtin_numbers(self)


@dataclass(frozen=True, kw_only=True)
class Offload:
    """Where things wait while the device works on something else. It never changes a result.

    Attributes:
        weights, activations: "device", "host" (pinned), "disk", or "auto": the fastest that fits. Weights
            on "disk" stay where they are, usually mapped from their files, and only those in flight are pinned.
        dir: for journals and spill. By default `jaxoff` in the user's cache folder.
        device_memory, host_memory: budgets such as "6GiB". By default, what is free.
        blocks_per_group: blocks that move together.
        prefetch: fetch the next group while this one computes. "auto": if it fits.
    """

    weights: str = "auto"
    activations: str = "auto"
    dir: str | os.PathLike[str] | None = None
    device_memory: str | int | None = None
    host_memory: str | int | None = None
    blocks_per_group: int = 1
    prefetch: bool | Auto = "auto"

    def __post_init__(self) -> None:
        check_choice("weights", self.weights, TIERS)
        check_choice("activations", self.activations, TIERS)
        if not isinstance(self.dir, str | os.PathLike | None):
            raise JaxoffError(f"dir is {self.dir!r}; expected a folder's path.")
        check_size("device_memory", self.device_memory)
        check_size("host_memory", self.host_memory)
        check_integer("blocks_per_group", self.blocks_per_group, 1)
        check_choice("prefetch", self.prefetch, [True, False, "auto"])
        _use_builtin_numbers(self)


@dataclass(frozen=True, kw_only=True)
class Config:
    """What `quantize` makes, and how. `Config()` is int8 Block-AP on text that the model writes itself.

    Attributes:
        bits: 2 to 8.
        average_bits, max_size: in place of `bits`. Each layer gets the width that harms the loss least, within a
            mean width of the codes, or a size of the export's weight files such as "4GB".
        group_size: input rows per scale, "channel", or "auto": per channel at 8 bits, and otherwise the
            largest of 128, 64 and 32 that divides the layers.
        activation_bits: 8 also quantizes each layer's inputs, token by token (W8A8).
        embedding_bits: also quantize the token embedding and the head, to this width.
        rules: ordered pairs of a glob on layer names and either "skip" or a dict that overrides `bits`,
            `group_size` or `symmetric`. A layer takes the first rule that matches it.
        method: "rtn" (needs no data), "solve" (layer by layer) or "block_ap" (solve, then training).
        e2e_epochs: of E2E-QP, after the blocks.
        format: the intended export. It fixes the scales' dtype, and is checked before the first block.
        data: a file, a Hub data set, strings, token ids, rows, or an iterable of these.
        samples, seq_len: how much of `data` to use. "auto" suits the device and the model.
        model, tokenizer: for a tree that carries neither: a Hub id, a folder, or the object itself.
            A model of your own is an `Architecture.sequential`, or needs no `model` if the method is "rtn".
        parallel: the devices. By default, those that the weights are sharded over, or else all.
        on_event: called with each event of the run.
    """

    bits: int = 8
    average_bits: float | None = None
    max_size: str | int | None = None
    group_size: int | Literal["auto", "channel"] = "auto"
    symmetric: bool = True
    activation_bits: int | None = None
    embedding_bits: int | None = None
    rules: Any = ()
    method: str = "block_ap"
    e2e_epochs: int = 0
    format: str = "auto"
    data: Any = field(default=None, repr=False)
    samples: int | Auto = "auto"
    seq_len: int | Auto = "auto"
    seed: int = 0
    model: Any = field(default=None, repr=False)
    tokenizer: Any = field(default=None, repr=False)
    training: Training = field(default_factory=Training)
    tuning: Tuning = field(default_factory=Tuning)
    offload: Offload = field(default_factory=Offload)
    parallel: Parallel | None = None
    on_event: Listener | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_integer("bits", self.bits, 2, 8)
        check_number("average_bits", self.average_bits, also=[None])
        if self.average_bits is not None and not 2 <= self.average_bits <= 8:
            raise JaxoffError(f"average_bits is {self.average_bits}; expected a number from 2 to 8.")
        check_size("max_size", self.max_size)
        if (self.bits != 8) + (self.average_bits is not None) + (self.max_size is not None) > 1:
            raise JaxoffError("bits, average_bits and max_size each set the size. Give one of them.")
        check_integer("e2e_epochs", self.e2e_epochs, 0)
        check_integer("group_size", self.group_size, 2, also=["auto", "channel"])
        check_choice("symmetric", self.symmetric, [True, False])
        check_choice("activation_bits", self.activation_bits, [None, 8])
        check_integer("embedding_bits", self.embedding_bits, 2, 8, also=[None])
        check_choice("method", self.method, METHODS)
        check_choice("format", self.format, FORMATS)
        check_integer("samples", self.samples, 1, also=["auto"])
        check_integer("seq_len", self.seq_len, 2, also=["auto"])
        check_seed(self.seed)
        for name, kind in (("training", Training), ("tuning", Tuning), ("offload", Offload)):
            if not isinstance(getattr(self, name), kind):
                raise JaxoffError(f"{name} is {getattr(self, name)!r}; expected a jaxoff.{kind.__name__}.")
        checked_parallel(self.parallel)
        if not isinstance(self.rules, Iterable | None) or isinstance(self.rules, str):
            raise JaxoffError(f"rules is {self.rules!r}; expected pairs of a glob and an action.")
        if self.on_event is not None and not callable(self.on_event):
            raise JaxoffError(f"on_event is {self.on_event!r}; expected a function, such as print.")
        rules = self.rules.items() if isinstance(self.rules, Mapping) else self.rules
        object.__setattr__(self, "rules", tuple(map(_checked_rule, rules or ())))
        _use_builtin_numbers(self)

    @classmethod
    def efficientqat(cls, bits: int, group_size: Any = "auto", **settings: Any) -> "Config":
        """Block-AP as published in EfficientQAT (Chen et al., 2024). `settings` are further fields."""
        training = Training(
            epochs=2,
            batch_size=2,
            weight_lr=2e-5 if bits == 2 else 1e-5,
            quant_lr=1e-4,
            init="rtn",
            loss="mse",
            units="raw",
        )
        return replace(cls(bits=bits, group_size=group_size, symmetric=False, training=training), **settings)

    @property
    def allocates(self) -> bool:
        return self.average_bits is not None or self.max_size is not None

    def override(self, **keywords: Any) -> "Config":
        """With a function's keywords, where they are given, in place of the fields."""
        return replace(self, **{name: value for name, value in keywords.items() if value is not None})

    def settings(self) -> dict[str, Any]:
        """The fields that decide the result, as JSON values. The data is not among them."""
        names = (each.name for each in fields(self) if each.repr and each.name not in ("offload", "parallel"))
        plain = {name: getattr(self, name) for name in names}
        nested = {"training": asdict(self.training), "tuning": asdict(self.tuning)}
        return plain | nested | {"bits": None if self.allocates else self.bits, "rules": list(map(list, self.rules))}


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()


def checked_config(cfg: Any) -> Config:
    if not isinstance(cfg, Config):
        raise JaxoffError(f"cfg is a {type(cfg).__name__}; expected a jaxoff.Config.")
    return cfg


def _checked_rule(rule: Any) -> tuple[str, Any]:
    if isinstance(rule, tuple | list) and len(rule) == 2 and isinstance(rule[0], str):
        pattern, action = rule
        if action == SKIP:
            return pattern, SKIP
        if isinstance(action, Mapping) and action and set(action) <= {"bits", "group_size", "symmetric"}:
            checked = Config(**action)
            return pattern, {name: getattr(checked, name) for name in action}
    raise JaxoffError(
        f"The rule {rule!r} is not understood. Expected a glob, then 'skip' or values for bits, group_size "
        "or symmetric, such as ('*.down_proj', {'bits': 8})."
    )


def _use_builtin_numbers(settings: Any) -> None:
    """NumPy's numbers, as from a sweep over `np.arange`, would fail only at the end, in the JSON record."""
    for setting in fields(settings):
        value = getattr(settings, setting.name)
        if isinstance(value, Real) and not isinstance(value, bool):
            object.__setattr__(settings, setting.name, int(value) if isinstance(value, Integral) else float(value))
