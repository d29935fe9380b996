"""All that a `Config` decides about a model's grids and its format, before any work."""

from dataclasses import dataclass

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.fitting.choices import Choices
from jaxoff.formats.base import Format
from jaxoff.formats.cache_scales import cached_blocks
from jaxoff.formats.registry import FORMATS, choose_format, listed_formats, warn_of_format
from jaxoff.formats.runtimes import warn_of_split_fusion
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params
from jaxoff.planning.layer_grids import draft_grids
from jaxoff.planning.sizing import choices_for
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
    draft = draft_grids(params, cfg)
    grids = draft.grids
    choices = None
    if menu := draft.format.menu(architecture, cfg):
        choices = choices_for(params, draft, menu, cfg)
        grids = choices.provisional()
    if not draft.format.own_runtime:
        warn_of_split_fusion(architecture.chain, grids)
    chosen = choose_format(cfg.format, architecture, grids)
    if cfg.kv_cache_bits:
        _check_cache_scales(architecture, chosen)
    warn_of_format(cfg.format, architecture, grids)
    return LayerGrids(grids, choices, chosen)


def _check_cache_scales(architecture: Architecture, chosen: Format) -> None:
    if not cached_blocks(architecture):
        raise JaxoffError(
            f"No runtime takes scales for a {architecture.torch_class.name}'s cache. Leave out "
            "kv_cache_bits."
        )
    if not chosen.holds_cache_scales:
        holders = listed_formats(each for each in FORMATS.values() if each.holds_cache_scales)
        raise JaxoffError(
            f"kv_cache_bits needs the format {holders}, and the format is {chosen.name!r}."
        )
