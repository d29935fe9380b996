"""`lora_ga`: adapters from the model's gradients, with the shifted base that they need."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxoff.core import disk
from jaxoff.core.checks import check_integer, check_number
from jaxoff.core.config import Config, Offload
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener
from jaxoff.core.parallel import Parallel
from jaxoff.fitting.training.adapters import decompose_gradients
from jaxoff.fitting.training.lora_ga import shift_base
from jaxoff.formats.destination import as_folder
from jaxoff.formats.peft import Adapter
from jaxoff.formats.tensor_files import LazyTensor, map_tensors, write_tensors
from jaxoff.jobs.adapters import GRID_FIELDS, base_format, save_with_base, target_layers
from jaxoff.jobs.arguments import as_params, machine_for
from jaxoff.jobs.quantize import quantize_family
from jaxoff.models.names import Leaves, kernel_of
from jaxoff.models.params import Params, assemble, checked_leaves, grids_of
from jaxoff.parallel import hosts
from jaxoff.parallel.moves import fetch_whole
from jaxoff.planning.footprint import Footprint
from jaxoff.planning.placing import place_phases
from jaxoff.planning.resolve import resolve
from jaxoff.planning.workloads import workload_of
from jaxoff.quant.matmul import values_of
from jaxoff.runtime import folders
from jaxoff.runtime.identity import model_digest
from jaxoff.runtime.run import Run
from jaxoff.runtime.tiers import read_in, to_device


@dataclass(frozen=True, repr=False)
class LoraGA:
    """`base` plus `alpha / sqrt(rank) * A @ B` is the original model. The adapters are wrong on any
    other base.

    Attributes:
        adapters: by layer name, A [in, rank] and B [rank, out].
    """

    base: Params
    adapters: dict[str, tuple[np.ndarray, np.ndarray]]
    rank: int
    alpha: float

    def save(
        self, path: str | os.PathLike[str], format: str = "auto", *, overwrite: bool = False
    ) -> Path:
        """Write a PEFT adapter into the folder, and the base, in `format`, into its subfolder
        `base`.
        """
        adapter = Adapter.of(
            self.base.architecture, self.adapters, self.rank, self.alpha, use_rslora=True
        )
        folder = as_folder(path)
        save_with_base(adapter, self.base, folder, format, overwrite, is_shifted=True)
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
        targets: globs on the names of the blocks' linear layers, or their last parts, such as
            "q_proj". Routed experts get no adapter.
        quantize_base: quantize the shifted base as `cfg` says, fitted with the adapters in place.
    """
    source = as_params(params, cfg)
    cfg = cfg.override(offload=offload, parallel=parallel, on_event=on_event)
    leaves = checked_leaves(source)
    architecture = source.architecture
    base_format(cfg.format, architecture, {})
    layers = target_layers(architecture.chain, targets)
    check_integer(
        "rank",
        rank,
        1,
        min(min(architecture.chain.shapes[kernel_of(layer)]) for layer in layers) // 2,
    )
    for name, value in (("alpha", alpha), ("gamma", gamma)):
        check_number(name, value)
        if not value:
            raise JaxoffError(f"{name} is 0; expected a positive number.")
    if cfg.data is None or grids_of(source):
        raise JaxoffError(
            "LoRA-GA needs the full-precision model, and a sample of the task's data (--data)."
        )
    machine = machine_for(source, cfg)
    if cfg.given_epochs:
        raise JaxoffError(
            "e2e_epochs does not apply to LoRA-GA's base: the adapters are trained end to end."
        )
    cfg = replace(cfg, e2e_epochs=0, own_share=0 if cfg.own_share == "auto" else cfg.own_share)
    workload = workload_of(machine, source, cfg)
    cfg = replace(cfg, parallel=machine.parallel)
    if quantize_base:
        # Whatever the base's quantization would refuse is refused before the gradients are taken.
        spec = resolve(machine, source, cfg, workload)
        place_phases(machine, source, spec)
        base_format(cfg.format, architecture, spec.grids)
    elif given := cfg.first_given(*GRID_FIELDS, "method", "effort", "format"):
        raise JaxoffError(
            f"{given} is given, but the base stays dense. Add --quantize-base (quantize_base=True)."
        )
    needs = Footprint.of(machine, source, cfg.training.rows, workload.length).backward(
        workload.count
    )
    run = Run.place(
        machine, replace(needs, disk=4 * sum(leaves[kernel_of(layer)].size for layer in layers))
    )
    folders.check_disk(machine.root / "new", run.usage.disk)
    # The digest also refuses NaN.
    hosts.check_same([model_digest(source), workload.identity], "model or data")
    assert workload.given is not None
    batches = list(workload.given.batches(cfg.training.rows))
    work = partial(decompose_gradients, source, batches, layers, int(rank), float(gamma))
    adapters = run.walk(work)
    scaled = {
        layer: (a, b * np.float32(alpha / math.sqrt(rank))) for layer, (a, b) in adapters.items()
    }
    base = source.with_leaves(_shifted_kernels(leaves, scaled, machine.root))
    if quantize_base:
        adapted = quantize_family(base.with_adapters(scaled), cfg, workload)
        base = assemble(dict(adapted), architecture, adapted.assets, adapted.report)
        base.after_export = adapted.after_export
    return LoraGA(base, adapters, int(rank), float(alpha))


def _shifted_kernels(leaves: Leaves, scaled: dict[str, Any], root: Path) -> Leaves:
    """Mapped from a file that is already deleted, since in float32 they may exceed the host's
    memory.
    """

    def make(layer: str) -> jax.Array:
        return shift_base(
            values_of(read_in(to_device, fetch_whole(leaves[kernel_of(layer)]))),
            *to_device(scaled[layer]),
        )

    lazy = {
        kernel_of(name): LazyTensor(leaves[kernel_of(name)].shape, np.float32, partial(make, name))
        for name in scaled
    }
    with folders.scratch(root) as folder:
        try:
            disk.replace_work_file(
                folder / "shifted.safetensors", lambda path: write_tensors(path, lazy)
            )
        except OSError as error:
            raise JaxoffError(f"Writing to {folder} failed: {error.strerror}.") from error
        return map_tensors(folder / "shifted.safetensors")
