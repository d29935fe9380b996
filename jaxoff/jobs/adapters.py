"""What the jobs that make LoRA adapters share: which layers get one, and a folder with the base
that it needs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.formats.destination import check_destination, stage_files
from jaxoff.formats.exporting import Fetch, checked_export, run_export, write_export
from jaxoff.formats.peft import Adapter
from jaxoff.formats.registry import DENSE, choose_format, warn_of_format
from jaxoff.formats.replacing import check_base
from jaxoff.formats.source import BASE_FOLDER
from jaxoff.jobs.arguments import match_globs
from jaxoff.models.architecture import Architecture
from jaxoff.models.chain import StageChain
from jaxoff.models.params import Params, grids_of
from jaxoff.quant.grids.base import Grid

GRID_FIELDS = tuple(each.name for each in fields(Config) if each.metadata.get("panel") == "Grid")


def target_layers(chain: StageChain, targets: str | Sequence[str]) -> list[str]:
    layers = match_globs(chain.layers, targets, "targets")
    stacked = [layer for layer in layers if layer in chain.expert_layers]
    if stacked and list(targets) != ["*"]:
        raise JaxoffError(
            f"targets matches {stacked[0]}, an expert's layer, whose adapter PEFT would not load."
        )
    return [layer for layer in layers if layer not in chain.expert_layers]


def save_with_base(
    adapter: Adapter, base: Params, folder: Path, format: str, overwrite: bool
) -> None:
    """The base goes into a subfolder, which the adapter names.

    The two arrive together or not at all.
    """
    format = base_format(format, base.architecture, grids_of(base))
    base_folder = folder / BASE_FOLDER

    def write(fetch: Fetch) -> None:
        check_destination(folder, base.assets.folders, overwrite, 0)
        check_base(folder)
        chosen = checked_export(base, base_folder, format, overwrite=True)
        warn_of_format(format, base.architecture, grids_of(base))
        with stage_files(folder) as staging:
            (staging / BASE_FOLDER).mkdir()
            write_export(staging / BASE_FOLDER, base, chosen, fetch, BASE_FOLDER, for_peft=True)
            adapter.write_files(staging, base.assets, str(base_folder.resolve()))

    run_export(base, write)


def base_format(name: str, architecture: Architecture, grids: Mapping[str, Grid]) -> str:
    """The name of a format in which PEFT finds the layers' weights. "auto" falls back on dense."""
    obstacle = choose_format(name, architecture, grids or None).peft_obstacle(architecture, grids)
    if obstacle is None:
        return name
    if name != "auto":
        raise JaxoffError(obstacle)
    return DENSE.name
