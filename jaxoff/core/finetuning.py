"""The settings of LoRA training."""

from dataclasses import dataclass
from typing import Any

from jaxoff.core.errors import JaxoffError
from jaxoff.core.settings import Auto, Settings, setting

# LoRA-GA's factors and scaling are larger, so each step does more.
_RATES = {"random": 2e-4, "lora_ga": 5e-5}


@dataclass(frozen=True, kw_only=True)
class Finetuning(Settings):
    """How `finetune` trains LoRA adapters, with AdamW. The rate rises along a line, and falls along
    one to 0.
    """

    panel = "LoRA"

    rank: int = setting(8, "Of each adapter.", 1)
    alpha: float = setting(
        16.0, "The adapter is scaled by alpha / rank, or from LoRA-GA by alpha / sqrt(rank)."
    )
    targets: Any = setting(
        ("*",),
        "Globs on layer names, or such as q_proj. As a flag, repeated. Never routed experts.",
        flag="--target",
    )
    init: str = setting("random", "random is PEFT's start, with B at 0.", choices=(*_RATES,))
    gamma: float = setting(16.0, "A larger one makes LoRA-GA's start smaller.")
    lr: float | Auto = setting("auto", "The peak rate. auto: 2e-4, or 5e-5 from LoRA-GA.")
    epochs: int = setting(1, "Passes over the samples.", 1)
    steps: int | None = setting(None, "Train for so many steps, in place of whole epochs.", 1)
    batch_size: int = setting(8, "Samples per step. Long ones pass a block a few at a time.", 1)
    warmup: float = setting(0.05, "The share of the steps over which the rate rises.", high=1)
    weight_decay: float = setting(0.0, "AdamW's.")
    clip: float = setting(1.0, "The most that the gradient's norm may be. 0: no limit.")
    validation: float | Auto = setting(
        "auto",
        "The share of the samples that is held out. auto: 1/16, and at most 256 samples.",
        high=1,
    )
    answers_only: bool = setting(
        False, "Of a chat, predict only the assistant's turns.", flag="--answers-only"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if zero := next((name for name in ("alpha", "gamma") if not getattr(self, name)), None):
            raise JaxoffError(f"{zero} is 0; expected a positive number.")
        if self.steps is not None and self.epochs != 1:
            raise JaxoffError(
                "epochs and steps each set the length of the training. Give one of them."
            )
        targets = [self.targets] if isinstance(self.targets, str) else self.targets
        if not (
            isinstance(targets, list | tuple | set)
            and targets
            and all(isinstance(x, str) for x in targets)
        ):
            raise JaxoffError(
                f"targets is {self.targets!r}; expected globs on layer names, or such as 'q_proj'."
            )
        object.__setattr__(self, "targets", tuple(sorted(targets)))

    @property
    def peak_rate(self) -> float:
        return _RATES[self.init] if isinstance(self.lr, str) else self.lr

    @property
    def from_gradients(self) -> bool:
        return self.init == "lora_ga"

    @property
    def result_rank(self) -> int:
        """An adapter from LoRA-GA also takes in the shift of the base."""
        if self.from_gradients:
            return 2 * self.rank
        return self.rank

    @property
    def scaling(self) -> float:
        return self.alpha / (self.rank**0.5 if self.from_gradients else self.rank)
