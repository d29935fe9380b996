"""The settings of `generate`, and those that a model's generation config stands for."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.settings import Settings, setting

# Entries of a generation config that change transformers' text and not ours, with the values that
# do nothing.
_NOT_FOLLOWED = {
    "num_beams": 1,
    "typical_p": 1,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
} | dict.fromkeys(
    (
        *(
            "min_p",
            "top_h",
            "epsilon_cutoff",
            "eta_cutoff",
            "penalty_alpha",
            "min_length",
            "min_new_tokens",
        ),
        *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids", "sequence_bias"),
        *("suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
        "exponential_decay_length_penalty",
    ),
    0,
)


@dataclass(frozen=True, kw_only=True)
class Generation(Settings):
    """How the model's next token is chosen, and when it stops.

    None is a setting that is not given.
    """

    panel = "Generation"

    max_new_tokens: int | None = setting(None, "The most tokens to write. By default, 32.", 1)
    temperature: float | None = setting(None, "0 is greedy, and the default.")
    top_k: int | None = setting(None, "Sample among the so many likeliest tokens. 0: among all.")
    top_p: float | None = setting(
        None, "Sample among the fewest tokens that together have this probability."
    )
    repetition_penalty: float | None = setting(
        None, "Above 1, tokens that the text already has get less likely."
    )
    stop: Any = setting(
        None, "End the text before this string. As a flag, repeated.", repeated=True
    )
    generation_config: bool = setting(
        False,
        "Take what is not given from the model's generation_config.json.",
        flag="--generation-config",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_p is not None and self.top_p > 1:
            raise JaxoffError(f"top_p is {self.top_p!r}; expected a number from 0 to 1.")
        if self.repetition_penalty == 0:
            raise JaxoffError(
                "repetition_penalty is 0; expected a positive number, where 1 is no penalty."
            )
        if self.stop is not None:
            stop = [self.stop] if isinstance(self.stop, str) else self.stop
            if not isinstance(stop, list | tuple) or not all(
                isinstance(text, str) and text for text in stop
            ):
                raise JaxoffError(
                    f"stop is {self.stop!r}; expected a string or a list of them, and none empty."
                )
            object.__setattr__(self, "stop", tuple(stop))

    def fill_from(self, config: Mapping[str, Any]) -> "Generation":
        """With the entries of a generation config, read as transformers reads them, where no
        setting is given.
        """
        config = {"temperature": 1.0, "top_k": 50} | {
            key: value for key, value in config.items() if value is not None
        }
        config |= {"stop": config.get("stop_strings")} | (
            {} if config.get("do_sample") else {"temperature": 0.0}
        )
        if ignored := [
            key
            for key, neutral in _NOT_FOLLOWED.items()
            if config.get(key, neutral) not in (neutral, [])
        ]:
            message = (
                f"The model's generation config sets {', '.join(ignored)}, which jaxoff does not "
                "follow."
            )
            warnings.warn(message, JaxoffWarning, stacklevel=3)
        taken: dict[str, Any] = {
            name: config.get(name) for name, value in vars(self).items() if value is None
        }
        try:
            return replace(self, **taken)
        except JaxoffError as error:
            raise JaxoffError(
                f"In the model's generation config, {error} Give that setting yourself."
            ) from error
