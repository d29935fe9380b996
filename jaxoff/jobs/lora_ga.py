"""`lora_ga`: adapters from the model's gradients, with the shifted base that they need."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxoff.algorithms.lora_ga import adapter_from, shift_base
from jaxoff.core.checks import check_integer, check_number
from jaxoff.core.config import Config, Offload
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener, Progress
from jaxoff.core.parallel import Parallel
from jaxoff.formats.destination import as_folder, check_destination, is_unfinished, mark_unfinished
from jaxoff.formats.exporting import checked_export, write_export
from jaxoff.formats.packed_experts import transformers_obstacle
from jaxoff.formats.peft import write_adapter
from jaxoff.formats.registry import COMPRESSED_TENSORS, choose_format
from jaxoff.formats.source import ADAPTER_CONFIG
from jaxoff.formats.tensor_files import LazyTensor, map_tensors, write_tensors
from jaxoff.jobs.arguments import as_params, match_globs, run_for
from jaxoff.jobs.prepare import prepare
from jaxoff.jobs.quantize import quantize
from jaxoff.jobs.workloads import workload_of
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import Leaves
from jaxoff.models.params import Params, checked_leaves, grids_of
from jaxoff.parallel import hosts
from jaxoff.parallel.moves import fetch_whole, to_numpy
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.matmul import values_of
from jaxoff.runtime import folders
from jaxoff.runtime.backward import backward
from jaxoff.runtime.identity import model_digest
from jaxoff.runtime.objectives import Objective
from jaxoff.runtime.run import Run
from jaxoff.runtime.tiers import read_in, to_device

BASE_FOLDER = "base"
_GRID_FIELDS = (
    *(each.name for each in fields(Config) if each.metadata.get("panel") == "Grid"),
    "method",
    "effort",
    "format",
)


@dataclass(frozen=True, repr=False)
class LoraGA:
    """`base` plus `alpha / sqrt(rank) * A @ B` is the original model. The adapters are wrong on any other base.

    Attributes:
        adapters: by layer name, A [in, rank] and B [rank, out].
    """

    base: Params
    adapters: dict[str, tuple[np.ndarray, np.ndarray]]
    rank: int
    alpha: float

    def save(self, path: str | os.PathLike[str], format: str = "auto", *, overwrite: bool = False) -> Path:
        """Write a PEFT adapter into the folder, and the base, in `format`, into its subfolder `base`."""
        format, folder = _base_format(format, self.base.architecture, grids_of(self.base)), as_folder(path)
        base = folder / BASE_FOLDER

        def check_and_clear() -> None:
            check_destination(folder, self.base.assets.folders, overwrite, 0)
            checked_export(self.base, base, format, overwrite or is_unfinished(folder))
            mark_unfinished(folder)
            (folder / ADAPTER_CONFIG).unlink(missing_ok=True)  # an older adapter must never meet this base

        hosts.run_on_first(check_and_clear)
        write_export(self.base, base, format, overwrite=True, for_peft=True)
        hosts.run_on_first(partial(write_adapter, folder, base, self.base, self.adapters, self.rank, self.alpha))
        return folder

    def __repr__(self) -> str:
        return f"LoraGA(rank {self.rank} on {len(self.adapters)} layers; base: {self.base!r})"


def lora_ga(
    params: Params,
    cfg: Config,
    *,
    rank: int = 8,
    alpha: float = 16,
    gamma: float = 16,
    targets: str | Sequence[str] = "*",
    quantize_base: bool = False,
    offload: Offload | None = None,
    parallel: Parallel | None = None,
    on_event: Listener | None = None,
) -> LoraGA:
    """LoRA adapters initialized from the SVD of the gradients on `cfg.data`, a sample of the task.

    Args:
        alpha: the adapter is scaled by alpha / sqrt(rank), as in rsLoRA.
        gamma: a larger one makes the adapter, and so the shift of the base, smaller.
        targets: globs on the names of the blocks' linear layers, or their last parts, such as "q_proj".
            Routed experts get no adapter.
        quantize_base: quantize the shifted base as `cfg` says, fitted with the adapters in place.
    """
    source = as_params(params, cfg)
    cfg = cfg.override(offload=offload, parallel=parallel, on_event=on_event)
    leaves, architecture = checked_leaves(source), source.architecture
    _base_format(cfg.format, architecture, {})
    layers = match_globs(architecture.layers, targets, "targets")
    stacked = [layer for layer in layers if layer in architecture.expert_layers]
    if stacked and targets != "*":
        raise JaxoffError(f"targets matches {stacked[0]}, an expert's layer, whose adapter PEFT would not load.")
    layers = [layer for layer in layers if layer not in architecture.expert_layers]
    check_integer("rank", rank, 1, min(min(architecture.shapes[f"{layer}.kernel"]) for layer in layers) // 2)
    for name, value in (("alpha", alpha), ("gamma", gamma)):
        check_number(name, value)
        if not value:
            raise JaxoffError(f"{name} is 0; expected a positive number.")
    if cfg.data is None or grids_of(source):
        raise JaxoffError("LoRA-GA needs the full-precision model, and a sample of the task's data (--data).")
    run = run_for(source, cfg)
    if cfg.e2e_epochs:
        raise JaxoffError("e2e_epochs does not apply to LoRA-GA's base: the adapters are trained end to end.")
    cfg = replace(cfg, e2e_epochs=0, own_share=0 if cfg.own_share == "auto" else cfg.own_share)
    workload = workload_of(run, source, cfg)
    cfg = replace(cfg, data=workload, parallel=run.parallel)
    if quantize_base:
        _base_format(cfg.format, architecture, prepare(run, source, cfg).grids)
    elif given := cfg.first_given(*_GRID_FIELDS):
        raise JaxoffError(f"{given} is given, but the base stays dense. Add --quantize-base (quantize_base=True).")
    needs = run.footprint(source, cfg.training.rows, workload.length).backward(workload.count)
    run = run.place(replace(needs, disk=4 * sum(leaves[f"{layer}.kernel"].size for layer in layers)))
    folders.check_disk(run.root / "new", run.usage.disk)
    hosts.check_same([model_digest(source), workload.identity], "model or data")  # the digest also refuses NaN
    assert workload.given is not None
    batches, adapters = list(workload.given.batches(cfg.training.rows)), {}

    def decompose(name: str, gradient: jax.Array, weight: Any) -> None:
        adapters[name.removesuffix(".kernel")] = to_numpy(adapter_from(gradient, int(rank), float(gamma)))
        run.notify(Progress("Decomposing gradients", len(adapters), len(layers)))

    def walk(run: Run) -> None:
        run.notify(Progress("Decomposing gradients", 0, len(layers)))
        objective, kernels = Objective(run.head(source), batches), {f"{layer}.kernel" for layer in layers}
        backward(run.chain(source), run.first_flows(architecture, batches), objective, kernels, decompose)

    run.walk(walk)
    adapters = {layer: adapters[layer] for layer in layers}
    scaled = {layer: (a, b * np.float32(alpha / math.sqrt(rank))) for layer, (a, b) in adapters.items()}
    base = source.with_leaves(_shifted_kernels(leaves, scaled, run.root))
    if quantize_base:
        base.architecture = architecture.with_adapters(scaled)
        base = quantize(base, cfg)
        base.architecture = architecture
    return LoraGA(base, adapters, int(rank), float(alpha))


def _base_format(name: str, architecture: Architecture, grids: Mapping[str, Grid]) -> str:
    """One in which PEFT finds the layers' weights. transformers unpacks them as it loads only from one plain grid."""
    if name in ("gguf", "flax"):
        raise JaxoffError(f"PEFT cannot load a base in the format {name!r}. Use the format 'auto'.")
    chosen, kinds = choose_format(name, architecture, grids or None), set(grids.values())
    if chosen.name == "gguf":
        return "dense"
    if chosen is not COMPRESSED_TENSORS or not chosen.packs(architecture):
        return name
    if (
        len(kinds) <= 1
        and not any(grid.activation_bits for grid in kinds)
        and not transformers_obstacle(architecture, grids)
    ):
        return name
    if name != "auto":
        raise JaxoffError(
            f"PEFT cannot train on a base in the format {name!r} that has several grids, quantized activations "
            "or experts that transformers cannot unpack. Use the format 'auto', which stores it dense."
        )
    return "dense"


def _shifted_kernels(leaves: Leaves, scaled: dict[str, Any], root: Path) -> Leaves:
    """Mapped from a file that is already deleted, since in float32 they may exceed the host's memory."""

    def make(layer: str) -> jax.Array:
        return shift_base(
            values_of(read_in(to_device, fetch_whole(leaves[f"{layer}.kernel"]))), *to_device(scaled[layer])
        )

    lazy = {
        f"{name}.kernel": LazyTensor(leaves[f"{name}.kernel"].shape, np.float32, partial(make, name)) for name in scaled
    }
    with folders.scratch(root) as folder:
        try:
            write_tensors(folder / "shifted.safetensors", lazy)
        except OSError as error:
            raise JaxoffError(f"Writing to {folder} failed: {error.strerror}.") from error
        return map_tensors(folder / "shifted.safetensors")
