"""Which runtimes compute with an export's weights still packed, and what keeps the others out."""

import warnings
from collections.abc import Callable
from typing import Any

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.recipes import GRID_NAMES
from jaxoff.formats import vllm
from jaxoff.formats.base import Format, Grids
from jaxoff.formats.registry import FORMATS
from jaxoff.models.architecture import Architecture
from jaxoff.models.chain import StageChain
from jaxoff.models.params import Params, grids_of


def runtimes_of(params: Params, grids: Grids, chosen: Format) -> tuple[str, ...]:
    obstacles = chosen.runtime_obstacles(params, grids)
    runtimes = tuple(name for name in chosen.runtimes(grids) if name not in obstacles)
    if vllm.obstacle(params.architecture, grids, chosen) is None:
        runtimes += ("vLLM",)
    return runtimes


def runtime_notes(
    params: Params, grids: Grids, chosen: Format, positive_scales: bool
) -> dict[str, str]:
    """By runtime: why it is out and what would bring it in, or what to know of one that is in."""
    architecture = params.architecture
    obstacles = chosen.runtime_obstacles(params, grids)
    notes = chosen.runtime_remarks(params)
    notes |= {runtime: f"no: {reason}" for runtime, reason in obstacles.items()}
    if note := vllm.note(architecture, grids, chosen, positive_scales):
        notes["vLLM"] = note
    for other in FORMATS.values():
        if other.own_runtime and other is not chosen:
            notes[other.own_runtime] = f"no: {_way_to(other, architecture, grids)}"
    return notes


def warn_of_split_fusion(chain: StageChain, grids: Grids) -> None:
    """Warns if a user's rules part layers that a runtime must have on one grid."""
    if split := vllm.split_fusion(chain, grids):
        names = ", ".join(split[:3])
        message = f"The rules give {names} different grids. vLLM fuses them, and needs one."
        # It always comes from this line, so that a plan and its run warn once.
        warnings.warn(message, JaxoffWarning, stacklevel=1)


def card_caveats(params: Params, chosen: Format, fetch: Callable[[str], Any]) -> list[str]:
    """Where a runtime would load the export and then compute something else.

    `fetch` gives a leaf by name.
    """
    architecture = params.architecture
    grids = grids_of(params)
    caveats = chosen.caveats(architecture)
    if fault := chosen.loading_fault(architecture, grids):
        caveats.append(fault)
    obstacles = chosen.runtime_obstacles(params, grids)
    for runtime, reason in obstacles.items():
        caveats.append(f"Do not run this model in {runtime}: {reason}.")
    for runtime, remarks in chosen.runtime_remarks(params).items():
        if runtime not in obstacles:
            caveats.append(f"In {runtime}: {remarks}")
    if chosen.in_vllm and architecture.torch_class.loaders.vllm:
        caveats += vllm.caveats(architecture, grids, fetch)
    return caveats


def _way_to(other: Format, architecture: Architecture, grids: Grids) -> str:
    way = f"it needs --format {other.name}"
    # The grids that come with one format would be others under another.
    asked_for = {layer: grid for layer, grid in grids.items() if grid.kind in GRID_NAMES}
    try:
        other.check(architecture, asked_for)
    except JaxoffError as error:
        return f"{way}. {error}".removesuffix(".")
    return way
