"""The settings of a run. Whatever can be checked without the model is checked on construction."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

from jaxoff.core.checks import check_choice
from jaxoff.core.effort import EFFORTS
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.events import Listener
from jaxoff.core.parallel import Parallel
from jaxoff.core.recipes import EFFICIENTQAT, FORMAT_NAMES, GRID_NAMES, MIX_FORMATS, RECIPES
from jaxoff.core.settings import Auto, Settings, setting

SKIP = "skip"
Loss = str | Callable[[Any, Any], Any]
_TIERS = ("auto", "device", "host", "disk")
# What "auto" stands for where no other setting has a say.
_USUAL = {"bits": 8, "method": "block_ap", "e2e_epochs": 0}


@dataclass(frozen=True, kw_only=True)
class Training(Settings):
    """How Block-AP trains each block. Both rates decay along a cosine to a twentieth."""

    panel = "Block-AP"

    epochs: int | Auto = setting(
        "auto", "Passes over the samples. auto: 1 after the solve, 2 from plain rounding.", 1
    )
    batch_size: int | Auto = setting(
        "auto", "Samples per step. auto: 1, or with the solve up to 1024 tokens.", 1
    )
    weight_lr: float | Auto = setting("auto", "Adam's peak rate for the weights.")
    quant_lr: float | Auto = setting("auto", "Its rate for scales and zero points.")
    validation: float = setting(
        1 / 16, "The share of the samples that is held out to choose the result.", high=1
    )
    early_stop: int = setting(
        0, "Stop a block after so many epochs without a better held-out loss. 0: never."
    )
    init: str = setting("solve", "Where the training starts.", choices=("solve", "rtn"))
    loss: Loss = setting(
        "relative",
        "mse, or relative, which divides each token's error by its size. In Python also a "
        "function of one token's output and target, such as optax.huber_loss.",
    )
    units: str = setting(
        "grid", "grid trains in grid steps and logs, to suit every width.", choices=("grid", "raw")
    )
    optimizer: Any = setting(None, "One of optax's, in place of Adam and its rates.", flag=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.loss):
            check_choice("loss", self.loss, ["relative", "mse"])
        if self.optimizer is None:
            return
        if not all(callable(getattr(self.optimizer, name, None)) for name in ("init", "update")):
            raise JaxoffError(
                f"optimizer is {self.optimizer!r}; expected one of optax's, such as optax.sgd(0.1)."
            )
        if (self.weight_lr, self.quant_lr) != ("auto", "auto"):
            raise JaxoffError(
                "weight_lr and quant_lr are Adam's, and an optimizer is given. Set the rate in "
                "that."
            )

    def settings(self) -> dict[str, Any]:
        """As JSON values. The user's own code is "custom"."""
        values = {
            each.name: getattr(self, each.name) for each in fields(self) if each.name != "optimizer"
        }
        own = {"loss": callable(self.loss), "optimizer": self.optimizer is not None}
        return values | {name: "custom" for name, is_own in own.items() if is_own}

    @property
    def asks_for_training(self) -> bool:
        """Whether a setting is given that only Block-AP reads."""
        return self != Training(batch_size=self.batch_size, validation=self.validation)

    @property
    def rows(self) -> int:
        """Of a batch, where no method has chosen for "auto"."""
        return 1 if self.batch_size == "auto" else self.batch_size


_EFFICIENTQAT = Training(epochs=2, batch_size=2, quant_lr=1e-4, init="rtn", loss="mse", units="raw")
_EFFICIENTQAT_MARKS = ("init", "loss", "units")


@dataclass(frozen=True, kw_only=True)
class Tuning(Settings):
    """How E2E-QP trains the scales of the whole model.

    The next-token loss leaves out the prompts of pairs.
    """

    panel = "E2E-QP"
    flag_pattern = "--e2e-{}"

    loss: str = setting(
        "auto", "auto: kl if there is a reference.", choices=("auto", "kl", "next_token")
    )
    lr: float = setting(1e-3, "Adam's peak rate, on the logs of the scales.")
    accumulate: int = setting(1, "Batches per step.", 1)
    clip: float = setting(1.0, "The most that the gradient's norm may be. 0: no limit.")
    seq_len: int | Auto = setting("auto", "Tokens per sample. auto: as for the blocks.", 2)


@dataclass(frozen=True, kw_only=True)
class Offload(Settings):
    """Where things wait while the device works on something else.

    From the same samples, every placement gives the same weights. But where memory is short, the
    model may write other text: it decodes by other steps, which round differently, and without
    room for the tokenizer its calibration text starts from random tokens.

    "auto" is the fastest tier that fits, and "host" is pinned. Weights on "disk" stay mapped from
    their own files.
    """

    panel = "Memory"

    weights: str = setting(
        "auto", "Where the weights wait.", choices=_TIERS, flag="--offload-weights"
    )
    activations: str = setting(
        "auto", "And the activations.", choices=_TIERS, flag="--offload-activations"
    )
    dir: str | os.PathLike[str] | None = setting(
        None, "For journals and spill. By default, in the user's cache.", flag="--offload-dir"
    )
    device_memory: str | int | None = setting(
        None, "A budget, such as 6GiB. By default, what is free."
    )
    host_memory: str | int | None = setting(None, "A budget for the whole process.")
    blocks_per_group: int = setting(1, "Blocks that move together.", 1)
    experts_per_group: int | Auto = setting(
        "auto", "The most routed experts that move together. auto: all that fit.", 1
    )
    prefetch: bool | Auto = setting(
        "auto", "Fetch the next group ahead, if it fits.", flag="--prefetch/--no-prefetch"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.dir, str | os.PathLike | None):
            raise JaxoffError(f"dir is {self.dir!r}; expected a folder's path.")


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """What `quantize` makes, and how.

    `Config()` is int8, fitted on text that the model writes itself.
    """

    grid: str = setting(
        "int", "The numbers that a weight may take.", choices=GRID_NAMES, panel="Grid"
    )
    recipe: str | None = setting(None, "One of llama.cpp's, as `from_recipe` sets it.", flag=None)
    bits: int | Auto = setting("auto", "2 to 8, on the grid int. auto: 8.", 2, 8, panel="Grid")
    average_bits: float | None = setting(
        None, "Choose each layer's width, for this mean.", panel="Grid"
    )
    max_size: str | int | None = setting(
        None, "The same, for weight files of a size such as 4GB.", panel="Grid"
    )
    group_size: int | Literal["auto", "channel"] = setting(
        "auto",
        "Input rows per scale. auto: channel at 8 bits, else 128, 64 or 32.",
        2,
        panel="Grid",
    )
    symmetric: bool = setting(
        True, "Without zero points.", flag="--symmetric/--asymmetric", panel="Grid"
    )
    positive_scales: bool = setting(
        False,
        "No negative scales, as vLLM needs for int8 inputs. It loses a little more.",
        flag="--positive-scales",
        panel="Grid",
    )
    activation_bits: int | None = setting(
        None,
        "Quantize each layer's inputs too: 8 on the grids int and fp8, 4 on nvfp4 and mxfp4.",
        4,
        8,
        panel="Grid",
    )
    kv_cache_bits: int | None = setting(
        None, "8: measure FP8 scales for a server's KV cache.", 8, 8, panel="Grid"
    )
    embedding_bits: int | None = setting(
        None, "Quantize the embedding and the head too.", 2, 8, panel="Grid"
    )
    rules: Any = setting(
        (),
        "Globs on layer names, each with 'skip' or a grid, bits, group_size or symmetric. The "
        "first match counts. In Python, pairs such as ('*.down_proj', {'bits': 8}); as a flag, "
        "'*.down_proj:bits=8', repeated.",
        flag="--rule",
        panel="Grid",
    )
    effort: str = setting(
        "normal",
        "Buys quality with time: it sets the method, samples and e2e_epochs that are not given.",
        choices=(*EFFORTS,),
    )
    method: str = setting(
        "auto",
        "rtn needs no data. block_ap solves, then trains. auto: the effort's.",
        choices=("auto", "rtn", "solve", "block_ap"),
    )
    engine: str = setting(
        "auto",
        "What runs the model. auto: Flax for a built-in family, and else its own PyTorch code.",
        choices=("auto", "torch"),
    )
    e2e_epochs: int | Auto = setting(
        "auto",
        "Of distilling the whole model on fresh samples, after the blocks. auto: the effort's.",
        panel="E2E-QP",
    )
    format: str = setting(
        "auto",
        "The export, which is checked before the work. auto: the smallest that transformers loads.",
        choices=("auto", *FORMAT_NAMES),
    )
    data: Any = setting(
        None,
        "Files, or a Hub data set; in Python also strings, token ids or rows.",
        shown=False,
        panel="Data",
    )
    column: str | None = setting(
        None,
        "The data's column to read, or two for a prompt and its answer: 'question,answer'.",
        shown=False,
        panel="Data",
    )
    samples: int | Auto = setting("auto", "How many to draw from the data.", 1, panel="Data")
    seq_len: int | Auto = setting("auto", "Tokens per sample.", 2, panel="Data")
    own_share: float | Auto = setting(
        "auto",
        "The share of the tokens that the model writes itself, beside the data's. auto: 1/3, but "
        "0 for token ids.",
        high=1,
        panel="Data",
    )
    seed: int = setting(0, "Seeds every random choice.", 0, 2**32 - 1)
    model: Any = setting(
        None, "For a bare tree: a Hub id, folder, config or Architecture.", shown=False, flag=None
    )
    tokenizer: Any = setting(
        None, "If the model has none: a Hub id, folder or object.", shown=False, panel="Data"
    )
    ignore_code: bool = setting(
        False,
        "Take a model that has code of its own for transformers' class of its model_type.",
        shown=False,
        flag="--ignore-code",
    )
    training: Training = field(default_factory=Training)
    tuning: Tuning = field(default_factory=Tuning)
    offload: Offload = field(default_factory=Offload)
    parallel: Parallel | None = setting(
        None, "By default, the devices that the weights lie on, or else all."
    )
    on_event: Listener | None = setting(
        None, "Called with each event of the run.", shown=False, flag=None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.average_bits is not None and not 2 <= self.average_bits <= 8:
            raise JaxoffError(
                f"average_bits is {self.average_bits}; expected a number from 2 to 8."
            )
        self._check_size()
        self._check_grid()
        if not isinstance(self.rules, Iterable | None) or isinstance(self.rules, str):
            raise JaxoffError(f"rules is {self.rules!r}; expected pairs of a glob and an action.")
        if self.on_event is not None and not callable(self.on_event):
            raise JaxoffError(f"on_event is {self.on_event!r}; expected a function, such as print.")
        rules = self.rules.items() if isinstance(self.rules, Mapping) else self.rules
        object.__setattr__(self, "rules", tuple(map(_checked_rule, rules or ())))

    def _check_size(self) -> None:
        sizes = [name for name in ("average_bits", "max_size") if getattr(self, name) is not None]
        if len(sizes) + (self.given_bits not in (None, 8)) > 1:
            raise JaxoffError(
                "bits, average_bits and max_size each set the size. Give one of them."
            )
        if sizes and self.given_bits:
            # Eight is the default, so it may be there only to undo another width.
            warnings.warn(
                f"bits=8 and {sizes[0]} are both given. {sizes[0]} holds.",
                JaxoffWarning,
                stacklevel=4,
            )

    def _check_grid(self) -> None:
        check_choice("activation_bits", self.activation_bits, [None, 4, 8])
        if self.grid != "int" and (
            given := self.first_given("average_bits", "max_size", "positive_scales")
        ):
            raise JaxoffError(
                f"{given} is for the grid 'int', and the grid is {self.grid!r}. Give one of them."
            )
        if self.recipe is None:
            return
        check_choice("recipe", self.recipe, MIX_FORMATS)
        own = (
            "grid",
            "bits",
            "average_bits",
            "max_size",
            "group_size",
            "symmetric",
            "activation_bits",
        )
        if given := "bits" if self.given_bits else self.first_given(*own):
            raise JaxoffError(
                f"The recipe {self.recipe} chooses each layer's grid, and {given} is given too. "
                "Use a rule."
            )

    @classmethod
    def from_recipe(cls, name: str, **changes: Any) -> "Config":
        """By a name of llama.cpp's or llm-compressor's, such as "Q4_K_M" or "NVFP4", in any letter
        case.

        `changes` are further fields.
        """
        known = [*RECIPES, EFFICIENTQAT]
        name = next((each for each in known if each == str(name).upper()), name)
        check_choice("recipe", name, known)
        if name == EFFICIENTQAT:
            return cls.efficientqat(changes.pop("bits", cls.bits), **changes)
        return cls(**RECIPES[name] | changes)

    @classmethod
    def efficientqat(cls, bits: int | Auto, group_size: Any = "auto", **settings: Any) -> "Config":
        """Block-AP as published in EfficientQAT (Chen et al., 2024).

        `settings` are further fields.
        """
        training = replace(_EFFICIENTQAT, weight_lr=2e-5 if bits == 2 else 1e-5)
        return replace(
            cls(bits=bits, group_size=group_size, symmetric=False, training=training), **settings
        )

    @property
    def is_efficientqat(self) -> bool:
        """Whatever its rates and epochs."""
        return all(
            getattr(self.training, name) == getattr(_EFFICIENTQAT, name)
            for name in _EFFICIENTQAT_MARKS
        )

    @property
    def chosen_method(self) -> str:
        if self.method != "auto":
            return self.method
        return "block_ap" if self.is_efficientqat else EFFORTS[self.effort].method

    @property
    def chosen_epochs(self) -> int:
        return EFFORTS[self.effort].e2e_epochs if self.e2e_epochs == "auto" else self.e2e_epochs

    @property
    def chosen_bits(self) -> int:
        return 8 if self.bits == "auto" else self.bits

    @property
    def allocates(self) -> bool:
        return self.average_bits is not None or self.max_size is not None

    @property
    def measures_peaks(self) -> bool:
        """Of activations, for the scales that a server needs to be given."""
        return bool(self.kv_cache_bits or (self.grid == "nvfp4" and self.activation_bits))

    @property
    def given_bits(self) -> int | None:
        return None if self.bits == "auto" else self.bits

    @property
    def given_epochs(self) -> int:
        """Those of E2E-QP that are asked for by number, and not by an effort."""
        return 0 if self.e2e_epochs == "auto" else self.e2e_epochs

    def first_given(self, *names: str) -> str | None:
        """Of these fields, the first that asks for something else than its default."""
        for name in names:
            default = getattr(Config, name)
            if getattr(self, name) not in (default, _USUAL.get(name, default)):
                return name
        return None

    def override(self, **keywords: Any) -> "Config":
        """With a function's keywords, where they are given, in place of the fields."""
        return replace(
            self, **{name: value for name, value in keywords.items() if value is not None}
        )

    def settings(self) -> dict[str, Any]:
        """The fields that decide the result, as JSON values. The data is not among them."""
        names = (
            each.name
            for each in fields(self)
            if each.repr and each.name not in ("offload", "parallel")
        )
        plain = {name: getattr(self, name) for name in names}
        if self.engine == "auto":
            del plain["engine"]  # a stored ladder is known by these settings, and has no such one
        nested = {"training": self.training.settings(), "tuning": asdict(self.tuning)}
        bits = None if self.allocates or self.recipe or self.grid != "int" else self.chosen_bits
        chosen = {"method": self.chosen_method, "e2e_epochs": self.chosen_epochs}
        return plain | nested | chosen | {"bits": bits, "rules": list(map(list, self.rules))}


def recipe_of(settings: Mapping[str, Any]) -> str | None:
    """The name of the recipe that a report's settings follow.

    Only a mix is itself a setting. Any other recipe is known by the settings that it stands for.
    """
    if settings.get("recipe"):
        return str(settings["recipe"])
    training = settings.get("training", {})
    if all(training.get(name) == getattr(_EFFICIENTQAT, name) for name in _EFFICIENTQAT_MARKS):
        return EFFICIENTQAT.lower()
    # A recipe that gives more fields is a special case of one that gives fewer.
    for name in sorted(RECIPES, key=lambda name: -len(RECIPES[name])):
        own = Config.from_recipe(name).settings()
        marks = (*RECIPES[name], "grid", "bits", "activation_bits")
        if all(settings.get(mark) == own[mark] for mark in marks):
            return name
    return None


def _checked_rule(rule: Any) -> tuple[str, Any]:
    if isinstance(rule, tuple | list) and len(rule) == 2 and isinstance(rule[0], str):
        pattern, action = rule
        if action == SKIP:
            return pattern, SKIP
        if (
            isinstance(action, Mapping)
            and action
            and set(action) <= {"grid", "bits", "group_size", "symmetric"}
        ):
            checked = Config(**action)
            return pattern, {name: getattr(checked, name) for name in action}
    raise JaxoffError(
        f"The rule {rule!r} is not understood. Expected a glob, then 'skip' or values for grid, "
        "bits, group_size or symmetric, such as ('*.down_proj', {'bits': 8})."
    )
