"""The choices of `choose_layers`, as `jobs/prepare.py` asks for them."""

from jaxoff.core.config import Config
from jaxoff.fitting.choices import Choices
from jaxoff.formats.base import Grids
from jaxoff.models.params import Params
from jaxoff.planning import sizing
from jaxoff.planning.layer_grids import draft_grids


def choices_for(params: Params, grids: Grids, cfg: Config) -> Choices | None:
    draft = draft_grids(params, cfg)
    if menu := draft.format.menu(params.architecture, cfg):
        return sizing.choices_for(params, draft, menu, cfg)
    return None
