"""From a `Config` to a `Job` with nothing left open. It needs only the model's shapes."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from statistics import fmean
from typing import Any

from jaxoff.core import effort as efforts
from jaxoff.core.compute import Compute
from jaxoff.core.config import SKIP, Config
from jaxoff.core.effort import Effort
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.events import ignore
from jaxoff.core.parallel import Parallel
from jaxoff.formats.compressed_tensors import CompressedTensors
from jaxoff.formats.loading import QUANTIZED_ALREADY
from jaxoff.formats.menus import AUTO_GROUP_SIZES
from jaxoff.formats.registry import DENSE
from jaxoff.jobs.engines import names_tower
from jaxoff.models.families import FAMILIES
from jaxoff.models.multimodal import TOWERS
from jaxoff.parallel.hosts import is_multiprocess
from jaxoff.parallel.submesh import working_device
from jaxoff.planning.layer_grids import make_grids
from jaxoff.planning.method import ANNEALING_STEPS
from jaxoff.planning.wishes import Wish, apply_rules
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import describe_grid
from jaxoff.runtime.machine import Machine
from jaxoff_torch.engine.calibration import Calibration, calibration_of
from jaxoff_torch.engine.layers import Layer, describe_dense, find_layers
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
_MOST_UNGROUPED = 0.1  # of the weights, which rather stay dense than cost all layers their groups
# The most channels of a block of G, in a narrow model and in a wide one.
_NARROW_DIRECTIONS = 1024
_WIDE_DIRECTIONS = 128


@dataclass(frozen=True)
class Job:
    """
    Attributes:
        grids: by layer. Only those of `layers` are quantized.
        dense: by parameter, why it is not.
        steps: of the annealing, or None for plain rounding.
    """

    model: TorchModel
    cfg: Config
    machine: Machine
    layers: list[Layer]
    grids: dict[str, Grid]
    dense: dict[str, str]
    format: str
    calibration: Calibration
    effort: Effort
    width: int
    steps: int | None

    @property
    def is_wide(self) -> bool:
        return self.width >= efforts.LEAST_WIDE

    @property
    def has_second_stream(self) -> bool:
        is_scarce = self.calibration.tokens < self.effort.second_stream_from * self.width
        return self.steps is not None and not is_scarce

    @property
    def most_channels(self) -> int:
        return _WIDE_DIRECTIONS if self.is_wide else _NARROW_DIRECTIONS

    @cached_property
    def compute(self) -> Compute:
        bits = fmean(grid.bits for grid in self.grids.values())
        return self.machine.compute.for_fitting(bits, self.width)

    @cached_property
    def unpacks_on_loading(self) -> bool:
        """Whether transformers can unpack the export at once, so that any code may read a weight.

        For that the stacks of experts must all have one grid, and so must the other layers.
        """
        kinds = {(layer.matrix.expert is None, self.grids[layer.name]) for layer in self.layers}
        return len(kinds) == len(dict(kinds))

    @property
    def method(self) -> str:
        return "rtn" if self.steps is None else "solve"

    @property
    def settings(self) -> dict[str, Any]:
        """Those with which `--config` repeats the run."""
        return replace(self.cfg, method=self.method, e2e_epochs=0, engine="torch").settings()

    @property
    def identity(self) -> list[object]:
        """All that decides the result, beside the weights."""
        grids = {name: describe_grid(grid) for name, grid in self.grids.items()}
        recipe = [self.steps, self.has_second_stream, self.effort.weighed, self.cfg.seed]
        data = [self.calibration.identity, self.cfg.training.validation]
        return ["torch", grids, self.cfg.positive_scales, recipe, data]

    def describe(self) -> dict[str, Any]:
        """For the plan and the report, with the keys that a built-in family's has."""
        return {
            "grids": dict(Counter(map(str, self.grids.values()))),
            "method": self.method,
            "annealing_steps": self.steps,
            "second_stream": self.has_second_stream,
            "block_epochs": 0,
            "samples": self.calibration.count,
            "written_samples": self.calibration.text.written,
            "seq_len": self.calibration.length,
            "e2e_samples": 0,
            "dense": describe_dense(self.model, self.dense),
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
    layers, dense = find_layers(model)
    if not layers:
        raise JaxoffError(f"This {model.class_name} has no block with a linear layer to quantize.")
    width = _width_of(model, layers)
    effort = _effort_of(cfg, width)
    calibration = calibration or calibration_of(machine, model, cfg, effort)

    def leave(left: Mapping[Layer, str]) -> list[Layer]:
        dense.update({layer.matrix.parameter: reason for layer, reason in left.items()})
        return [layer for layer in layers if layer.matrix.parameter not in dense]

    layers = leave(_idle_towers(model, layers, cfg, calibration))
    wishes = apply_rules([layer.name for layer in layers], _without_idle_rules(cfg, layers))
    _check_stacks_are_alike(layers, wishes)
    layers = leave({layer: "a rule skips it" for layer in layers if layer.name not in wishes})
    chosen = _format_of(model, cfg, layers, wishes)
    if chosen != DENSE.name:
        reason = "transformers cannot load it packed, so only --format dense quantizes it"
        layers = leave({layer: reason for layer in layers if not _can_pack(model, layer)})
    layers = leave(_without_groups(layers, wishes))
    rows = {layer.name: layer.inputs for layer in layers}
    grids = make_grids(
        {name: wishes[name] for name in rows}, rows, model.dtype, cfg.positive_scales
    )
    _warn_if_mostly_dense(model, layers, dense)
    steps = None if cfg.method == "rtn" else effort.annealing_steps
    return Job(model, cfg, machine, layers, grids, dense, chosen, calibration, effort, width, steps)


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


def _idle_towers(
    model: TorchModel, layers: list[Layer], cfg: Config, calibration: Calibration
) -> dict[Layer, str]:
    """Beside a language model, a tower is quantized if the data passes it or a rule names it.

    A built-in family leaves its towers alone, so for that only the rule counts.
    """
    if not model.reads_tokens:
        return {}
    is_built_in = model.config.get("model_type") in FAMILIES
    named = [pattern for pattern, action in cfg.rules if names_tower(pattern) and action != SKIP]
    idle = {}
    for kind, words in TOWERS.items():
        if kind in calibration.kinds and not is_built_in:
            continue
        reason = "no rule names its tower" if is_built_in else f"the data has no {kind}"
        for layer in layers:
            is_named = any(fnmatchcase(layer.name, pattern) for pattern in named)
            if re.search(words, layer.block) and not is_named:
                idle[layer] = reason
    return idle


def _without_idle_rules(cfg: Config, layers: list[Layer]) -> Config:
    """To skip a tower that stays dense anyway is no mistake."""

    def is_idle(pattern: str, action: object) -> bool:
        matches = any(fnmatchcase(layer.name, pattern) for layer in layers)
        return action == SKIP and names_tower(pattern) and not matches

    return replace(cfg, rules=[rule for rule in cfg.rules if not is_idle(*rule)])


def _check_stacks_are_alike(layers: list[Layer], wishes: Mapping[str, Wish]) -> None:
    firsts: dict[str, Layer] = {}
    for layer in layers:
        first = firsts.setdefault(layer.role, layer)
        if wishes.get(layer.name) != wishes.get(first.name):
            raise JaxoffError(
                f"The rules treat {layer.name} otherwise than {first.name}. A block's experts run "
                "together, so a rule must match all of them, as '*.experts.*' does."
            )


def _format_of(
    model: TorchModel, cfg: Config, layers: list[Layer], wishes: Mapping[str, Wish]
) -> str:
    if cfg.format == DENSE.name or not model.is_of_transformers:
        return DENSE.name
    if others := CompressedTensors().foreign_kinds({wish.grid for wish in wishes.values()}):
        obstacle = f"Only a built-in family is packed on the grid {min(others)!r}"
    elif not any(_can_pack(model, layer) for layer in layers):
        obstacle = f"transformers loads no layer of a {model.class_name} packed"
    else:
        return CompressedTensors.name
    if cfg.format == "auto" and model.dtype == "float32":
        return DENSE.name
    raise JaxoffError(
        f"{obstacle}. --format dense gives transformers the weights in float32, in a file that is "
        "no smaller than the source."
    )


def _can_pack(model: TorchModel, layer: Layer) -> bool:
    """The format has a matrix of [out, in] for each layer, and none for a whole stack."""
    checkpoint = model.checkpoint
    name = layer.matrix.parameter
    conversion = checkpoint.conversions[name]
    if layer.matrix.expert is None and conversion.regroups:
        return layer.inputs_last and name.endswith(".weight")
    return (
        layer.inputs_last
        and all(source.endswith(".weight") for source in conversion.sources)
        and checkpoint.moves_whole_rows(name)
    )


def _without_groups(layers: list[Layer], wishes: Mapping[str, Wish]) -> dict[Layer, str]:
    """All layers get one group size, so a few odd ones would leave them all without groups."""
    least = min(AUTO_GROUP_SIZES)

    def is_odd(layer: Layer) -> bool:
        wish = wishes[layer.name]
        wants_groups = (
            wish.is_integer and wish.group_size == "auto" and wish.bits not in (8, "auto")
        )
        return wants_groups and layer.inputs % least != 0

    odd = list(filter(is_odd, layers))
    if sum(x.size for x in odd) > _MOST_UNGROUPED * sum(x.size for x in layers):
        return {}
    return dict.fromkeys(odd, f"its inputs are no multiple of {least}")


def _warn_if_mostly_dense(model: TorchModel, layers: list[Layer], dense: dict[str, str]) -> None:
    shapes = model.checkpoint.shapes
    stacks = [name for name, why in dense.items() if len(shapes[name]) == 3 and "packed" in why]
    if stacks:
        warnings.warn(
            f"The experts of this {model.class_name}, such as {stacks[0]}, stay dense, since "
            "transformers cannot load them packed. So the export is not much smaller.",
            JaxoffWarning,
            stacklevel=1,
        )
