"""The memory that a job's phases take, estimated from shapes, and their placement."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from jaxoff.core.errors import JaxoffError
from jaxoff.fitting.problems.family import is_worth_sketching
from jaxoff.planning.workloads import for_device
from jaxoff.runtime.budget import Needs
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.run import Run
from jaxoff_torch.engine.job import Job
from jaxoff_torch.engine.layers import Layer
from jaxoff_torch.engine.model import TorchModel
from jaxoff_torch.engine.weighing import block_size

_TORCH_BYTES = 250 * 10**6  # PyTorch and transformers, beside what JAX takes
_BATCH_TOKENS = 1024, 8192  # on a CPU, and on an accelerator
_MOST_LOGITS = 2**22, 2**27  # of a batch, unless one sample has more
_WRITTEN_TOKENS = 2**14  # of all the texts that are written at once
_SOLVE_COPIES = 11  # of a layer, in float32
_PAUSED_WIDTHS = 7  # what a paused pass holds beside the widest input, in widths of the stream
_FLOAT = 4


@dataclass(frozen=True)
class Sizes:
    """Of a model, in numbers.

    Attributes:
        layer: the largest layer's.
        matrix: the largest matrix's, which is mostly the head.
        inner: the most inputs or outputs of a layer.
        logits: for each token, or 0.
    """

    weights: int
    layer: int
    matrix: int
    width: int
    inner: int
    depth: int
    logits: int

    @classmethod
    def of(cls, model: TorchModel, layers: list[Layer]) -> "Sizes":
        shapes = [model.checkpoint.shapes[name] for name in model.checkpoint.conversions]
        matrix = max(math.prod(shape[-2:]) for shape in shapes)
        return cls(
            weights=sum(map(math.prod, shapes)),
            layer=max((layer.size for layer in layers), default=matrix),
            matrix=matrix,
            width=max((min(layer.inputs, layer.outputs) for layer in layers), default=1),
            inner=max((max(layer.inputs, layer.outputs) for layer in layers), default=1),
            depth=len({layer.block for layer in layers}),
            logits=model.text_side.vocab_size if model.generates else 0,
        )

    def batch_tokens(self, machine: Machine, has_logits: bool) -> int:
        tokens = for_device(machine, _BATCH_TOKENS)
        if has_logits and self.logits:
            return min(tokens, for_device(machine, _MOST_LOGITS) // self.logits)
        return tokens

    def passing(self, tokens: int) -> int:
        """The bytes of so many tokens within one block."""
        return _FLOAT * tokens * (4 * self.inner + _PAUSED_WIDTHS * self.width)

    def scoring(self, tokens: int) -> int:
        """The bytes of a whole pass, with the head as it is read and laid out."""
        return self.passing(tokens) + _FLOAT * (5 * tokens * self.logits + 2 * self.matrix)


@dataclass(frozen=True)
class Phases:
    """`whole` is for the passes that take one batch through all of the model."""

    blocks: Run
    whole: Run
    sizes: Sizes
    written_rows: int

    @property
    def peaks(self) -> dict[str, int]:
        usages = self.blocks.usage, self.whole.usage
        return {key: max(getattr(x, key) for x in usages) for key in ("device", "host", "disk")}

    @property
    def activation_room(self) -> float:
        """On the device. The estimate may be short, and then the rest waits elsewhere."""
        run = self.blocks
        if run.placement.activations != "device":
            return 0
        room = math.inf if run.machine.offload.activations == "device" else run.needs.activations
        if run.compute.on_cpu or not torch.cuda.is_available():
            return room
        free, _ = torch.cuda.mem_get_info()
        return min(room, free / 2)


def weight_room(run: Run) -> float:
    """Between two pauses a pass needs a group's layers, and each in two precisions."""
    return math.inf if run.placement.weights == "device" else 4 * run.needs.block


def place_phases(job: Job, journal_bytes: int) -> Phases:
    sizes = Sizes.of(job.model, job.layers)
    calibration = job.calibration
    machine = job.machine.reserving(calibration.nbytes)
    tokens = min(max(sizes.batch_tokens(machine, False), calibration.length), calibration.tokens)
    scored = min(max(sizes.batch_tokens(machine, True), calibration.length), calibration.tokens)
    directions = 0
    working = _FLOAT * 4 * sizes.layer
    if job.steps is not None:
        channels = job.most_channels
        directions = _FLOAT * sum(x.outputs * block_size(x, channels) for x in job.layers)
        working = max(_solving(job, layer) for layer in job.layers) + sizes.passing(tokens)
    streams = 1 + job.has_second_stream
    paused = _FLOAT * (sizes.inner + _PAUSED_WIDTHS * sizes.width)
    blocks = replace(
        _least_needs(machine, sizes, max(working, sizes.scoring(scored) if scored else 0)),
        activations=streams * calibration.tokens * paused,
        host=_TORCH_BYTES + directions,
        disk=journal_bytes + directions,
    )
    own = calibration.text.own
    rows = max(_WRITTEN_TOKENS // own.length, 1) if own else 0
    if machine.offload.host_memory is not None:
        rows = -(-rows // 4)
    cache = (
        2 * _FLOAT * sizes.depth * sizes.width * (min(rows, own.count) * own.length if own else 0)
    )
    going_back = directions + _FLOAT * sizes.depth * sizes.width * scored + sizes.passing(scored)
    whole = place_whole(machine, sizes, sizes.scoring(scored) + max(cache, going_back), forms=2)
    run = Run.place(replace(machine, offload=replace(machine.offload, weights="disk")), blocks)
    return Phases(run, whole if calibration.count else run, sizes, rows)


def place_whole(machine: Machine, sizes: Sizes, working: int, forms: int = 1) -> Run:
    """The weights stay on the device, in so many `forms`, if it has room for them."""
    needs = replace(_least_needs(machine, sizes, working), weights=_FLOAT * forms * sizes.weights)

    def with_weights_on(tier: str) -> Run:
        return Run.place(replace(machine, offload=replace(machine.offload, weights=tier)), needs)

    if machine.offload.weights in ("auto", "device"):
        with suppress(JaxoffError):
            return with_weights_on("device")
    return with_weights_on("disk")


def _least_needs(machine: Machine, sizes: Sizes, working: int) -> Needs:
    block = _FLOAT * sizes.layer
    return Needs(machine.parallel, working + 3 * block, block, 1, 0, host=_TORCH_BYTES)


def _solving(job: Job, layer: Layer) -> int:
    tokens = job.calibration.tokens
    is_sketched = job.is_wide and is_worth_sketching(layer.inputs, layer.outputs, tokens)
    moments = layer.inputs**2 // 2 if is_sketched else 4 * layer.inputs**2
    return _FLOAT * (moments + _SOLVE_COPIES * layer.size)
