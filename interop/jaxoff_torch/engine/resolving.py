"""From a `Config` to a `Job` with nothing left open. It needs only the model's shapes."""

from dataclasses import replace

from jaxoff.core import effort as efforts
from jaxoff.core.compute import Compute
from jaxoff.core.config import Config
from jaxoff.core.effort import Effort
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import ignore
from jaxoff.core.parallel import Parallel
from jaxoff.formats.compressed_tensors import CompressedTensors
from jaxoff.formats.loading import QUANTIZED_ALREADY
from jaxoff.formats.registry import DENSE
from jaxoff.parallel.hosts import is_multiprocess
from jaxoff.parallel.submesh import working_device
from jaxoff.planning.method import ANNEALING_STEPS
from jaxoff.runtime.machine import Machine
from jaxoff_torch.engine.calibration import Calibration, calibration_of
from jaxoff_torch.engine.choosing import choose
from jaxoff_torch.engine.job import Job
from jaxoff_torch.engine.layers import Layer, find_layers
from jaxoff_torch.engine.model import TorchModel

_FOR_FAMILIES = {
    "recipe": "Use --bits, or --recipe W4A16",
    "average_bits": "Use --bits, and rules for layers that should differ",
    "max_size": "Use --bits. `jaxoff plan` gives the size",
    "activation_bits": "Quantize the weights alone, as with --bits 8 or --grid fp8",
    "kv_cache_bits": "Leave it out",
    "embedding_bits": "Leave it out",
    "e2e_epochs": "Use --effort best for more quality",
}


def resolve(
    model: TorchModel,
    cfg: Config,
    calibration: Calibration | None = None,
    on_accelerator: bool = False,
) -> Job:
    """Raises whatever can be known to fail. A caller that has read the data passes that."""
    _check_settings(model, cfg)
    model.assets.check()
    machine = machine_of(cfg, on_accelerator)
    layers, _ = find_layers(model)
    if not layers:
        raise JaxoffError(f"This {model.class_name} has no block with a linear layer to quantize.")
    width = _width_of(model, layers)
    effort = _effort_of(cfg, width)
    calibration = calibration or calibration_of(machine, model, cfg, effort)

    steps = None if cfg.method == "rtn" else effort.annealing_steps
    choice = choose(model, cfg, calibration)
    return Job(model, cfg, machine, *choice, calibration, effort, width, steps)


def machine_of(cfg: Config, on_accelerator: bool = False) -> Machine:
    """One device, whose weights are fetched when they are needed."""
    if is_multiprocess() or (cfg.parallel is not None and cfg.parallel.devices > 1):
        raise JaxoffError(
            "Several devices need a built-in family. Leave out the settings for devices and hosts."
        )
    offload = replace(cfg.offload, prefetch=False)
    compute = Compute.for_device(working_device())
    elsewhere = on_accelerator and compute.on_cpu
    if elsewhere:
        compute = Compute.for_platform("gpu")
    return Machine(offload, Parallel(), compute, cfg.on_event or ignore, elsewhere)


def _check_settings(model: TorchModel, cfg: Config) -> None:
    if model.packed:
        raise JaxoffError(QUANTIZED_ALREADY)
    here = f"and this {model.class_name} is run by its own PyTorch code"
    if given := cfg.first_given(*_FOR_FAMILIES):
        raise JaxoffError(
            f"{given}={getattr(cfg, given)} needs a built-in family, {here}. "
            f"{_FOR_FAMILIES[given]}."
        )
    if cfg.method == "block_ap" or cfg.training.asks_for_training:
        raise JaxoffError(
            f"Block-AP needs a built-in family, {here}. Use --method solve, which is the default."
        )
    if cfg.format not in ("auto", CompressedTensors.name, DENSE.name):
        raise JaxoffError(
            f"The format {cfg.format!r} needs a built-in family, {here}. Use the format "
            f"{CompressedTensors.name!r}, which is the default, or {DENSE.name!r}."
        )


def _width_of(model: TorchModel, layers: list[Layer]) -> int:
    if model.is_of_transformers and isinstance(width := model.text_side.width, int) and width:
        return width
    return max(min(layer.inputs, layer.outputs) for layer in layers)


def _effort_of(cfg: Config, width: int) -> Effort:
    if width < efforts.LEAST_WIDE:
        effort = efforts.EFFORTS[cfg.effort]
        method = effort.method if cfg.method == "auto" else "solve"
        return effort._replace(annealing_steps=ANNEALING_STEPS[method])
    is_fine = cfg.grid == "int" and cfg.chosen_bits >= efforts.LEAST_FINE_BITS and not cfg.rules
    return (
        efforts.FINE_EFFORT
        if is_fine and cfg.effort != "best"
        else efforts.WIDE_EFFORTS[cfg.effort]
    )
