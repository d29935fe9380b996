"""All that a `Config` decides about a model's grids and its format, before any work."""

import warnings
from dataclasses import dataclass

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.fitting.choices import Choices
from jaxoff.formats.base import Format
from jaxoff.formats.cache_scales import cached_blocks
from jaxoff.formats.registry import choose_format, warn_of_format
from jaxoff.formats.runtimes import split_fusion
from jaxoff.models.params import Params
from jaxoff.planning.layer_grids import grids_for, sets_gguf_types
from jaxoff.planning.types import type_choices
from jaxoff.planning.widths import choices_for
from jaxoff.quant.grids.base import Grid


@dataclass(frozen=True)
class LayerGrids:
    """What becomes of each layer.

    Attributes:
        grids: by layer: the blocks' in order of use, then the tables'. A layer that stays dense is
            absent. Where there are `choices`, these are provisional, and of about the final size.
        choices: the grids among which a size or a recipe lets the layers choose.
        format: the one that the result is exported in.
    """

    grids: dict[str, Grid]
    choices: Choices | None
    format: Format


def choose_layers(params: Params, cfg: Config) -> LayerGrids:
    """Raises whatever can be known to fail about the grids and the format."""
    architecture = params.architecture
    grids = grids_for(params, cfg)
    choices = None
    if sets_gguf_types(cfg):
        choices = type_choices(params, grids, cfg)
    elif cfg.allocates:
        choices = choices_for(params, grids, cfg)
    if choices is not None:
        grids = choices.provisional()
    if not sets_gguf_types(cfg) and (split := split_fusion(architecture, grids)):
        warnings.warn(
            f"The rules give {', '.join(split[:3])} different grids. vLLM fuses them, and needs "
            "one.",
            JaxoffWarning,
            stacklevel=1,
        )
    chosen = choose_format(cfg.format, architecture, grids)
    if cfg.kv_cache_bits and not cached_blocks(architecture):
        raise JaxoffError(
            f"No runtime takes scales for a {architecture.class_name}'s cache. Leave out "
            "kv_cache_bits."
        )
    if cfg.kv_cache_bits and not chosen.holds_cache_scales:
        raise JaxoffError(
            "kv_cache_bits needs the format 'compressed-tensors', and the format is "
            f"{chosen.name!r}."
        )
    warn_of_format(cfg.format, architecture, grids)
    return LayerGrids(grids, choices, chosen)
