"""From a format's menu and a size to `Choices`: what each option costs, and what all may cost."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.core.sizes import bytes_of, format_bytes, parse_bytes
from jaxoff.fitting.allocation import Limit
from jaxoff.fitting.choices import Choices, Proxy
from jaxoff.formats.base import Format, Grids
from jaxoff.formats.cache_scales import TENSORS, cached_blocks
from jaxoff.formats.exporting import export_bytes
from jaxoff.formats.menus import Menu, Options
from jaxoff.formats.registry import way_to_pack
from jaxoff.models.chain import StageChain
from jaxoff.models.names import kernel_of
from jaxoff.models.params import Params
from jaxoff.models.sizes import weight_count
from jaxoff.planning.layer_grids import Draft
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import abstract_qarray

Sets = Sequence[Sequence[str]]
Price = Callable[[Grids], int]  # It gives the bits or the bytes of one set's layers on these grids.


def choices_for(params: Params, draft: Draft, menu: Menu, cfg: Config) -> Choices:
    """Raises if no choice is small enough.

    Without `average_bits` or `max_size`, the budget is what the draft's own grids take.
    """
    architecture = params.architecture
    grids, sets = _free_sets(draft.grids, menu.sets(draft.grids), draft.pinned)
    options = menu.options(grids, sets)
    code_bits = None
    if cfg.average_bits is None:
        cost = _cost_table(menu.bytes_of, sets, options)
        budget = _total(menu.bytes_of, sets, grids)
        if cfg.max_size is not None:
            fixed = _file_bytes(params, grids, draft.format, menu, cfg) - budget
            max_size = parse_bytes(cfg.max_size)
            _check_size(params, draft, max_size, fixed + int(cost.min(axis=1).sum()), options)
            budget = max_size - fixed
    else:
        cost = _cost_table(partial(_code_bits, architecture.chain), sets, options)
        budget = _code_bits_left(architecture.chain, grids, sets, cfg.average_bits)
        _check_average(architecture.chain, draft, cfg.average_bits, Limit(cost, budget), options)
        if len(set(options.labels)) < len(options.labels):
            # Options differ in their scales too, which may take no more in all than the draft's.
            code_bits = Limit(cost, budget)
            scale_bits = partial(_scale_bits, architecture.chain)
            cost = cost + _cost_table(scale_bits, sets, options)
            budget += _total(scale_bits, sets, grids)
    return Choices(
        grids=grids,
        sets=sets,
        sizes=[_weights_in(architecture.chain, layers) for layers in sets],
        labels=options.labels,
        options=options.grids,
        cost=cost,
        budget=budget,
        code_bits=code_bits,
        proxy=_proxy_of(architecture.chain, menu, options),
        rounds_head_inputs=menu.rounds_head_inputs,
    )


def _free_sets(
    grids: Grids, sets: Sets, pinned: Collection[str]
) -> tuple[dict[str, Grid], list[list[str]]]:
    """A pinned layer settles its whole set. Returns the grids then, and the sets that are left."""
    settled = dict(grids)
    free = []
    for layers in sets:
        fixed = next((grids[layer] for layer in layers if layer in pinned), None)
        if fixed is None:
            free.append(list(layers))
            continue
        for layer in layers:
            if layer in pinned:
                continue
            if fixed.has_any_width:
                settled[layer] = replace(grids[layer], bits=fixed.bits)
            else:
                settled[layer] = fixed
    if not free:
        raise JaxoffError("The rules fix the grid of every layer, which leaves nothing to choose.")
    return settled, free


def _cost_table(price: Price, sets: Sets, options: Options) -> np.ndarray:
    """Integers, [sets, columns]."""
    cost = np.zeros((len(sets), len(options.labels)), int)
    for row, layers in enumerate(sets):
        for column in range(len(options.labels)):
            cost[row, column] = price({layer: options.grids[layer][column] for layer in layers})
    return cost


def _total(price: Price, sets: Sets, grids: Grids) -> int:
    return sum(price({layer: grids[layer] for layer in layers}) for layers in sets)


def _file_bytes(params: Params, grids: Grids, chosen: Format, menu: Menu, cfg: Config) -> int:
    """A bound on the weight files, with the scales of the cache that the job has yet to measure."""
    scales = 0
    if cfg.kv_cache_bits:
        scales = len(TENSORS) * len(cached_blocks(params.architecture))
    headers = menu.header_bytes(grids, len(params.assets.tensors) + scales)
    return export_bytes(params, grids, chosen.name) + headers + 4 * scales


def _check_size(params: Params, draft: Draft, max_size: int, least: int, options: Options) -> None:
    if least <= max_size:
        return
    architecture = params.architecture
    start = f"max_size is {format_bytes(max_size)}, and the model needs {least:,} bytes"
    if draft.format.packs(architecture):
        raise JaxoffError(f"{start} even {options.smallest}.")
    raise JaxoffError(
        f"{start} at any width in the format {draft.format.name!r}. "
        f"{way_to_pack(architecture, draft.grids)} To bound only the weights in memory, use "
        "average_bits."
    )


def _code_bits_left(chain: StageChain, grids: Grids, sets: Sets, average: float) -> int:
    """What the sets' codes may take. The average is over the blocks' layers, without the tables."""
    in_blocks = {layer: grid for layer, grid in grids.items() if layer in chain.layers}
    free = _total(partial(_code_bits, chain), sets, grids)
    fixed = _code_bits(chain, in_blocks) - free
    return math.floor(average * _weights_in(chain, in_blocks) + 1e-6) - fixed


def _check_average(
    chain: StageChain, draft: Draft, average: float, limit: Limit, options: Options
) -> None:
    cost, budget = limit
    excess = int(cost.min(axis=1).sum()) - budget
    if excess <= 0:
        return
    if not draft.pinned:
        raise JaxoffError(
            f"average_bits is {average}, and this format's least width is {options.labels[0]}."
        )
    least = average + excess / _weights_in(chain, draft.grids.keys() & chain.layers)
    raise JaxoffError(f"average_bits is {average}, and the rules need {least:.2f} at least.")


def _proxy_of(chain: StageChain, menu: Menu, options: Options) -> Proxy | None:
    if menu.proxy is None:
        return None
    ratios = {
        layer: [menu.relative_error(grid) for grid in grids]
        for layer, grids in options.grids.items()
        if layer in chain.layers
    }
    return Proxy(menu.proxy, ratios)


def _weights_in(chain: StageChain, layers: Collection[str]) -> int:
    return sum(weight_count(chain, layer) for layer in layers)


def _code_bits(chain: StageChain, grids: Mapping[str, Grid]) -> int:
    return sum(weight_count(chain, layer) * grid.bits for layer, grid in grids.items())


def _scale_bits(chain: StageChain, grids: Mapping[str, Grid]) -> int:
    """The bits of all that these layers store beside their codes."""
    shapes = chain.shapes
    return sum(_kernel_scale_bits(shapes[kernel_of(layer)], grid) for layer, grid in grids.items())


@cache
def _kernel_scale_bits(shape: tuple[int, ...], grid: Grid) -> int:
    kernel = abstract_qarray(shape, grid)
    return 8 * (kernel.nbytes - bytes_of(kernel.codes))
