"""A size in place of a width: which layers may differ, what each choice costs, and measuring its harm."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import jax
import numpy as np

from jaxoff.algorithms.allocation import allocate, estimate_harms, temper_harms
from jaxoff.algorithms.solve import remaining_shares, trace_sublayers
from jaxoff.core.config import Config, batch_size_of
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.events import Listener, Progress
from jaxoff.core.sizes import format_bytes, parse_bytes
from jaxoff.data.samples import Samples
from jaxoff.formats.exporting import export_bytes, stored_bytes, stored_modules
from jaxoff.formats.registry import choose_format
from jaxoff.jobs.layer_grids import pinned_layers
from jaxoff.models.params import Params, abstract_leaves, checked_leaves
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import abstract_qarray
from jaxoff.quant.solver import scarcity_of
from jaxoff.runtime.backward import backward
from jaxoff.runtime.objectives import Objective
from jaxoff.runtime.store import Store
from jaxoff.runtime.tiers import Placement
from jaxoff.runtime.walk import Chain, Head

_TOKENS_AT_ONCE = 2**14
_HEADER_BYTES = 200  # for each tensor, in the shard and in the index


@dataclass(frozen=True)
class Choices:
    """Sets of layers that share a width, and each set's cost at each width."""

    grids: Mapping[str, Grid]  # all that is settled, and the widths of the layers that a rule fixed
    sets: list[list[str]]
    widths: tuple[int, ...]
    cost: np.ndarray  # [sets, widths]
    budget: int

    def at(self, columns: Any) -> dict[str, Grid]:
        chosen = {
            layer: self.widths[column] for layers, column in zip(self.sets, columns, strict=True) for layer in layers
        }
        return {layer: replace(grid, bits=chosen.get(layer, grid.bits)) for layer, grid in self.grids.items()}

    def provisional(self) -> dict[str, Grid]:
        """An allocation of about the final size, for planning: as even as the budget allows."""
        columns, room = np.zeros(len(self.sets), int), self.budget - self.cost[:, 0].sum()
        for steps in np.diff(self.cost).T:
            widened = np.cumsum(steps) <= room
            columns, room = columns + widened, room - steps[widened].sum()
            if not widened.all():
                break
        return self.at(columns)


def choices_for(params: Params, grids: Mapping[str, Grid], cfg: Config) -> Choices:
    """Raises if no allocation is small enough."""
    architecture = params.architecture
    chosen_format, pinned = choose_format(cfg.format, architecture), pinned_layers(architecture, cfg)
    fused = [[layer for layer in architecture.layers if layer in grids]]
    if chosen_format.mixes_widths:
        sublayers = ((stage, sublayer) for stage in architecture.blocks for sublayer in stage.blueprint.sublayers)
        fused = [
            [f"{stage.prefix}.{name}" for name in names if f"{stage.prefix}.{name}" in grids]
            for stage, sublayer in sublayers
            for names in (sublayer.inputs, sublayer.memory_inputs, [sublayer.output])
        ]
    settled, sets = dict(grids), []
    for layers in fused:
        if fixed := [grids[layer].bits for layer in layers if layer in pinned]:
            settled |= {layer: replace(grids[layer], bits=fixed[0]) for layer in layers if layer not in pinned}
        elif layers:
            sets.append(layers)
    if not sets:
        raise JaxoffError("The rules fix the width of every layer, which leaves nothing to allocate.")

    def cost_of(layer: str, bits: int) -> int:
        kernel = abstract_qarray(architecture.shapes[f"{layer}.kernel"], replace(settled[layer], bits=bits))
        if cfg.average_bits is not None:
            return kernel.size * bits
        if not chosen_format.packs(architecture):
            return kernel.nbytes
        return stored_bytes([chosen_format.write_layer(architecture, layer, kernel)])

    free = {layer for layers in sets for layer in layers}
    in_blocks = {layer: settled[layer] for layer in architecture.layers if layer in settled}
    if cfg.average_bits is not None:
        per_bit = sum(cost_of(layer, 1) for layer in in_blocks)
        total, rest = math.floor(cfg.average_bits * per_bit + 1e-6), 0
    else:
        total, rest = parse_bytes(cfg.max_size), _unquantized_bytes(params, settled, cfg)
    rest += sum(cost_of(layer, grid.bits) for layer, grid in in_blocks.items() if layer not in free)
    widths = (
        chosen_format.widths if all(settled[layer].symmetric for layer in free) else chosen_format.asymmetric_widths
    )
    cost = np.array([[sum(cost_of(layer, bits) for layer in layers) for bits in widths] for layers in sets])
    if (least := rest + int(cost.min(axis=1).sum())) > total:
        if cfg.average_bits is not None:
            raise JaxoffError(
                f"average_bits is {cfg.average_bits}, and the rules need {least / per_bit:.2f} at least."
                if pinned
                else f"average_bits is {cfg.average_bits}, and this format's least width is {widths[0]}."
            )
        raise JaxoffError(
            f"max_size is {format_bytes(total)}, and the model needs {least:,} bytes even at {widths[0]} bits."
        )
    return Choices(settled, sets, widths, cost, total - rest)


def _unquantized_bytes(params: Params, grids: Mapping[str, Grid], cfg: Config) -> int:
    """All of the weight files but the quantized layers' tensors."""
    architecture, leaves = params.architecture, abstract_leaves(params, grids)
    chosen_format = choose_format(cfg.format, architecture)
    if not chosen_format.packs(architecture):
        size = format_bytes(export_bytes(params, grids, cfg.format))
        warnings.warn(
            f"max_size bounds the packed weights in jaxoff, but {chosen_format.name} does not pack a "
            f"{architecture.model_type} model: the export will take {size}.",
            JaxoffWarning,
            stacklevel=4,
        )
    others = {
        name: leaf
        for name, leaf in leaves.items()
        if name in architecture.tables or name.removesuffix(".kernel") not in grids
    }
    headers = _HEADER_BYTES * (len(others) + 4 * len(grids)) + chosen_format.extra_bytes(params)
    return stored_bytes(stored_modules(architecture, others, chosen_format)) + headers


def batches_at_once(cfg: Config, length: int) -> int:
    """A walk keeps its batches' inputs to every block, so a large calibration set takes several."""
    return max(_TOKENS_AT_ONCE // (batch_size_of(cfg) * length), 1)


def choose_widths(
    params: Params,
    choices: Choices,
    samples: Samples,
    cfg: Config,
    placement: Placement,
    notify: Listener,
    store: Store,
) -> np.ndarray:
    """A column of `choices` for each of its sets, from the backward walk over the training samples."""
    leaves, architecture = checked_leaves(params), params.architecture
    batches = list(samples.split(cfg.training.validation, cfg.seed)[0].batches(batch_size_of(cfg)))
    wanted = {f"{layer}.kernel": layer for layers in choices.sets for layer in layers}
    by_layer = {layer: np.zeros(len(choices.widths)) for layer in wanted.values()}
    chain, head = Chain(params, placement), Head(params, placement)
    starts, done = range(0, len(batches), size := batches_at_once(cfg, samples.length)), count(1)

    def measure(tokens: int, name: str, fisher: jax.Array, weight: jax.Array) -> None:
        grids = tuple(replace(choices.grids[wanted[name]], bits=bits) for bits in choices.widths)
        # The loss was a mean over these batches' tokens, and its gradients are squared.
        by_layer[wanted[name]] += tokens**2 * fetch_whole(estimate_harms(fisher, weight, grids)).astype(np.float64)
        notify(Progress("Weighing layers", next(done), len(starts) * len(wanted)))

    notify(Progress("Weighing layers", 0, len(starts) * len(wanted)))
    for part in (batches[start : start + size] for start in starts):
        flows, objective = store.empty_like().fill(map(architecture.first_flow, part)), Objective(head, part)
        backward(chain, flows, objective, wanted, partial(measure, objective.tokens), squared=True)
    if cfg.solves:
        flows = store.empty_like().fill(map(architecture.first_flow, batches[:size]))
        shares = _remaining_shares(chain, flows, scarcity_of(samples.tokens, architecture.width), notify)
        by_layer = {layer: shares[layer] * harm for layer, harm in by_layer.items()}
    harm = np.array([sum(by_layer[layer] for layer in layers) for layers in choices.sets])
    if not np.isfinite(harm).all():
        raise JaxoffError("The model's gradients are not finite, so no widths can be chosen. Pass bits instead.")
    if cfg.solves:
        harm = temper_harms(
            harm, np.array([sum(leaves[f"{layer}.kernel"].size for layer in layers) for layers in choices.sets])
        )
    return allocate(harm, choices.cost, choices.budget)


def _remaining_shares(chain: Chain, flows: Store, scarcity: float, notify: Listener) -> dict[str, float]:
    """The solve helps some layers many times more than others, which changes where bits are best spent."""
    shares: dict[str, float] = {}
    for done, visit in enumerate(chain):
        notify(Progress("Weighing the solve", done, len(chain.stages)))
        if not visit.stage.blueprint.is_block:
            flows = flows.map(visit)
            continue
        trace = trace_sublayers(visit.stage.blueprint, visit.weights, flows)
        own = remaining_shares(visit.stage.blueprint, visit.weights, trace, scarcity)
        shares |= {f"{visit.stage.prefix}.{name}": share for name, share in own.items()}
        flows = trace[-1]
    return shares
