"""Whether mlx-lm computes the model that transformers does."""

from dataclasses import fields, replace
from functools import lru_cache
from typing import Any, NamedTuple

from jaxoff.core.errors import JaxoffError
from jaxoff.core.plugins import descendants
from jaxoff.models.architecture import Architecture, specs_of
from jaxoff.models.families import architecture_for
from jaxoff.models.mlx.description import MLXDescription

_DESCRIPTIONS = {
    model_type: kind()
    for kind in descendants(MLXDescription)
    for model_type in vars(kind).get("model_types", ())
}
# A spec's fields in words, where their names do not serve.
_FIELDS = {
    "rope": "RoPE",
    "qkv_bias": "attention's biases",
    "output_bias": "attention's biases",
    "mlp_bias": "MLP's biases",
    "mlp_width": "MLP's width",
    "causal": "attention's mask",
    "window": "attention's window",
}


class Agreement(NamedTuple):
    """
    Attributes:
        obstacle: a clause that says why mlx-lm cannot run the model, or would run another.
        caveats: the ways in which mlx-lm departs from the published models of the family too.
    """

    obstacle: str | None
    caveats: tuple[str, ...] = ()


def is_described(architecture: Architecture) -> bool:
    return architecture.model_type in _DESCRIPTIONS and architecture.head.predicts_tokens


def description_of(architecture: Architecture) -> MLXDescription:
    if architecture.model_type not in _DESCRIPTIONS:
        raise JaxoffError(f"jaxoff knows no model of mlx-lm for a {architecture.model_type} model.")
    return _DESCRIPTIONS[architecture.model_type]


@lru_cache(maxsize=4)
def agreement_of(architecture: Architecture) -> Agreement:
    if not is_described(architecture):
        return Agreement(f"mlx-lm has no {architecture.torch_class.name}")
    description = description_of(architecture)
    if obstacle := description.obstacle(architecture):
        return Agreement(obstacle)
    computed = architecture_for(description.as_computed(architecture))
    differing = []
    if computed.head.tied != architecture.head.tied:
        differing.append("tie_word_embeddings")
    if computed.head.logit_cap != architecture.head.logit_cap:
        differing.append("cap on the logits")
    caveats: dict[str, str] = {}
    # The other stages have the specs of the blocks, or parts of them.
    for ours, theirs in zip(specs_of(architecture), specs_of(computed), strict=True):
        for field in fields(ours):
            values = [getattr(each, field.name) for each in (ours, theirs)]
            if values[0] == values[1]:
                continue
            if caveat := _known_departure(field.name, *values):
                caveats.setdefault(field.name, caveat)
            else:
                differing.append(_FIELDS.get(field.name, field.name))
    if differing:
        return Agreement(f"mlx-lm would pass over what its config says of the {differing[0]}")
    return Agreement(None, tuple(caveats.values()))


def _known_departure(field: str, ours: Any, theirs: Any) -> str | None:
    if field == "window" and theirs is None:
        return (
            f"mlx-lm ignores this model's window, so it gives other results beyond {ours:,} tokens."
        )
    if field == "activation" and ours == "gelu" and theirs.startswith("gelu_"):
        return "mlx-lm approximates this model's GELU, so its results differ slightly."
    if field != "rope" or replace(ours, frequencies=theirs.frequencies) != theirs:
        return None
    if ours.long_frequencies == theirs.frequencies:
        return (
            "mlx-lm always takes the frequencies of RoPE that are meant for more than "
            f"{ours.short_length:,} tokens, so it gives other results up to there."
        )
    if ours.settings.get("truncate") is False and theirs.settings["kind"] == "yarn":
        return "mlx-lm rounds the ends of YaRN's ramp, so its results differ slightly."
    return None
