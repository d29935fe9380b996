"""Which `Effort` a job on a built-in family gets, by the model's width and the grid's."""

from jaxoff.core import effort
from jaxoff.core.config import Config
from jaxoff.core.effort import Effort
from jaxoff.core.sizes import bytes_of, parse_bytes
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import matrix_of
from jaxoff.models.params import Params, checked_leaves
from jaxoff.models.sizes import weight_count
from jaxoff.models.text_model import TextSide
from jaxoff.planning.layer_grids import Draft, draft_grids
from jaxoff.quant.grids.codebook import CodebookGrid

_SCALE_BITS = 0.4  # about what the scales add to each weight


def is_wide(model: Architecture | TextSide) -> bool:
    return model.width >= effort.LEAST_WIDE


def effort_of(params: Params, cfg: Config, in_ladder: bool = False) -> Effort:
    """Its method and its epochs of E2E-QP are those of `cfg`, where that gives them.

    The sizes of a ladder all read the same samples.
    """
    chosen = _usual_effort(params, cfg, in_ladder)
    if cfg.method != "auto" or cfg.is_efficientqat:
        chosen = chosen._replace(method=cfg.chosen_method)
    if cfg.e2e_epochs != "auto":
        return chosen._replace(e2e_epochs=cfg.e2e_epochs)
    if not params.architecture.head.predicts_tokens:
        return chosen._replace(e2e_epochs=0)  # there is no distribution of tokens to follow
    return chosen


def _usual_effort(params: Params, cfg: Config, in_ladder: bool) -> Effort:
    architecture = params.architecture
    # Layers that round their inputs are fitted to both streams.
    if not is_wide(architecture) or cfg.activation_bits:
        return effort.EFFORTS[cfg.effort]
    draft = draft_grids(params, cfg)
    bits = _mean_bits(params, draft, cfg)
    wide = effort.WIDE_EFFORTS[cfg.effort]
    training_pays = bits <= effort.MOST_TRAINED_BITS and not _takes_codebooks(draft, cfg)
    if cfg.training.asks_for_training or training_pays:
        return wide._replace(method=effort.EFFORTS[cfg.effort].method)
    if bits >= effort.LEAST_FINE_BITS and cfg.effort != "best":
        if in_ladder:
            return effort.FINE_EFFORT._replace(
                drawn=wide.drawn, written=wide.written, weighed=wide.weighed
            )
        return effort.FINE_EFFORT
    return wide


def _takes_codebooks(draft: Draft, cfg: Config) -> bool:
    """Each step of a training would search them for every weight.

    A mix under a size has only stand-ins yet, and its smallest types are codebooks.
    """
    is_open_mix = draft.is_mix and cfg.max_size is not None
    return is_open_mix or any(isinstance(grid, CodebookGrid) for grid in draft.grids.values())


def _mean_bits(params: Params, draft: Draft, cfg: Config) -> float:
    """About those of the layers' codes."""
    chain = params.chain
    if cfg.average_bits is not None:
        return cfg.average_bits
    grids = draft.grids
    sizes = {layer: weight_count(chain, layer) for layer in grids}
    if cfg.max_size is None:
        return sum(sizes[x] * grid.bits for x, grid in grids.items()) / sum(sizes.values())
    leaves = checked_leaves(params)
    dense_bytes = params.nbytes - sum(bytes_of(leaves[matrix_of(layer)]) for layer in grids)
    return 8 * (parse_bytes(cfg.max_size) - dense_bytes) / sum(sizes.values()) - _SCALE_BITS
