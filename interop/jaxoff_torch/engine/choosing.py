"""Which of a model's layers are quantized, on which grids and for which format."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from jaxoff.core.config import SKIP, Config
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.formats.compressed_tensors import CompressedTensors
from jaxoff.formats.menus import AUTO_GROUP_SIZES
from jaxoff.formats.registry import DENSE
from jaxoff.jobs.engines import names_tower
from jaxoff.models.families import is_built_in
from jaxoff.models.multimodal import TOWERS
from jaxoff.planning.layer_grids import make_grids
from jaxoff.planning.wishes import Wish, apply_rules
from jaxoff.quant.grids.base import Grid
from jaxoff_torch.engine.calibration import Calibration
from jaxoff_torch.engine.layers import Layer, find_layers
from jaxoff_torch.engine.model import TorchModel

_MOST_UNGROUPED = 0.1  # of the weights, which rather stay dense than cost all layers their groups
_UNPACKABLE = "transformers cannot load it packed, so only --format dense quantizes it"


class Choice(NamedTuple):
    """`grids` go by layer. `dense` says by parameter why it is not quantized."""

    layers: list[Layer]
    grids: dict[str, Grid]
    dense: dict[str, str]
    format: str


def choose(model: TorchModel, cfg: Config, calibration: Calibration) -> Choice:
    layers, dense = find_layers(model)

    def leave(left: Mapping[Layer, str]) -> list[Layer]:
        dense.update({layer.matrix.parameter: reason for layer, reason in left.items()})
        return [layer for layer in layers if layer.matrix.parameter not in dense]

    layers = leave(_idle_towers(model, layers, cfg, calibration))
    wishes = apply_rules([layer.name for layer in layers], _without_idle_rules(cfg, layers))
    _check_stacks_are_alike(layers, wishes)
    layers = leave({layer: "a rule skips it" for layer in layers if layer.name not in wishes})
    chosen = _format_of(model, cfg, layers, wishes)
    if chosen != DENSE.name:
        layers = leave({layer: _UNPACKABLE for layer in layers if not _can_pack(model, layer)})
    layers = leave(_without_groups(layers, wishes))
    rows = {layer.name: layer.inputs for layer in layers}
    grids = make_grids(
        {name: wishes[name] for name in rows}, rows, model.dtype, cfg.positive_scales
    )
    _warn_of_dense_experts(model, dense)
    return Choice(layers, grids, dense, chosen)


def _idle_towers(
    model: TorchModel, layers: list[Layer], cfg: Config, calibration: Calibration
) -> dict[Layer, str]:
    """Beside a language model, a tower is quantized if the data passes it or a rule names it.

    A built-in family leaves its towers alone, so for that only the rule counts.
    """
    if not model.reads_tokens:
        return {}
    needs_rule = is_built_in(model.config)
    named = [pattern for pattern, action in cfg.rules if names_tower(pattern) and action != SKIP]
    idle = {}
    for kind, words in TOWERS.items():
        if kind in calibration.kinds and not needs_rule:
            continue
        reason = "no rule names its tower" if needs_rule else f"the data has no {kind}"
        for layer in layers:
            is_named = any(fnmatchcase(layer.name, pattern) for pattern in named)
            if re.search(words, layer.block) and not is_named:
                idle[layer] = reason
    return idle


def _without_idle_rules(cfg: Config, layers: list[Layer]) -> Config:
    """To skip a tower that stays dense anyway is no mistake."""

    def is_idle(pattern: str, action: object) -> bool:
        matches = any(fnmatchcase(layer.name, pattern) for layer in layers)
        return action == SKIP and names_tower(pattern) and not matches

    return replace(cfg, rules=[rule for rule in cfg.rules if not is_idle(*rule)])


def _check_stacks_are_alike(layers: list[Layer], wishes: Mapping[str, Wish]) -> None:
    firsts: dict[str, Layer] = {}
    for layer in layers:
        first = firsts.setdefault(layer.role, layer)
        if wishes.get(layer.name) != wishes.get(first.name):
            raise JaxoffError(
                f"The rules treat {layer.name} otherwise than {first.name}. A block's experts run "
                "together, so a rule must match all of them, as '*.experts.*' does."
            )


def _format_of(
    model: TorchModel, cfg: Config, layers: list[Layer], wishes: Mapping[str, Wish]
) -> str:
    if cfg.format == DENSE.name or not model.is_of_transformers:
        return DENSE.name
    if others := CompressedTensors().foreign_kinds({wish.grid for wish in wishes.values()}):
        obstacle = f"Only a built-in family is packed on the grid {min(others)!r}"
    elif not any(_can_pack(model, layer) for layer in layers):
        obstacle = f"transformers loads no layer of a {model.class_name} packed"
    else:
        return CompressedTensors.name
    if cfg.format == "auto" and model.dtype == "float32":
        return DENSE.name
    raise JaxoffError(
        f"{obstacle}. --format dense gives transformers the weights in float32, in a file that is "
        "no smaller than the source."
    )


def _can_pack(model: TorchModel, layer: Layer) -> bool:
    """The format has a matrix of [out, in] for each layer, and none for a whole stack."""
    checkpoint = model.checkpoint
    name = layer.matrix.parameter
    conversion = checkpoint.conversions[name]
    if layer.matrix.expert is None and conversion.regroups:
        return layer.inputs_last and name.endswith(".weight")
    return (
        layer.inputs_last
        and all(source.endswith(".weight") for source in conversion.sources)
        and checkpoint.moves_whole_rows(name)
    )


def _without_groups(layers: list[Layer], wishes: Mapping[str, Wish]) -> dict[Layer, str]:
    """All layers get one group size, so a few odd ones would leave them all without groups."""
    least = min(AUTO_GROUP_SIZES)

    def is_odd(layer: Layer) -> bool:
        wish = wishes[layer.name]
        wants_groups = (
            wish.is_integer and wish.group_size == "auto" and wish.bits not in (8, "auto")
        )
        return wants_groups and layer.inputs % least != 0

    odd = list(filter(is_odd, layers))
    if sum(x.size for x in odd) > _MOST_UNGROUPED * sum(x.size for x in layers):
        return {}
    return dict.fromkeys(odd, f"its inputs are no multiple of {least}")


def _warn_of_dense_experts(model: TorchModel, dense: dict[str, str]) -> None:
    shapes = model.checkpoint.shapes
    stacks = [name for name, why in dense.items() if len(shapes[name]) == 3 and why == _UNPACKABLE]
    if stacks:
        warnings.warn(
            f"The experts of this {model.class_name}, such as {stacks[0]}, stay dense, since "
            "transformers cannot load them packed. So the export is not much smaller.",
            JaxoffWarning,
            stacklevel=1,
        )
