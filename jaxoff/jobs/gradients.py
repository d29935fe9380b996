"""Gradients of a model that does not fit the device: `loss_and_grads` and `OffloadContext`."""

import warnings
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, Self

from jaxoff.core.checks import check_choice
from jaxoff.core.config import Offload
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.events import Listener
from jaxoff.core.parallel import Parallel
from jaxoff.core.sizes import bytes_of, format_bytes
from jaxoff.data.inputs import checked_batch
from jaxoff.jobs.arguments import match_globs
from jaxoff.models.families import BLOCK_CLASSES
from jaxoff.models.names import Leaves, nest
from jaxoff.models.params import Params, assemble, checked_leaves
from jaxoff.models.stage import Stage
from jaxoff.models.tasks import Batch
from jaxoff.parallel.resting import distribute_leaves
from jaxoff.planning.footprint import Footprint
from jaxoff.runtime.budget import Needs
from jaxoff.runtime.gradients import GradientWalk
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.objectives import CustomLoss
from jaxoff.runtime.run import Run, Walk
from jaxoff.runtime.walk import groups_of

ORIGIN_BITS = {"fp32": 32, "bf16": 16, "fp16": 16}
QUANT_BITS = {"int8": 8, "int4": 4, "nf4": 4}


def loss_and_grads(
    params: Params,
    batch: Mapping[str, Any],
    *,
    loss: CustomLoss | None = None,
    wrt: str | Sequence[str] | None = None,
    offload: Offload | None = None,
    parallel: Parallel | None = None,
    on_event: Listener | None = None,
) -> tuple[float, Any]:
    """The loss, and its gradients as float32 NumPy arrays in a tree like `params`.

    Only one group of blocks and its gradients are on the device at a time. A block that exceeds the
    budget is cut between its sublayers. A `QArray` gets the gradient of its dense matrix.

    Args:
        batch: `input_ids`, and perhaps `attention_mask`, `labels` (-100 is ignored) and
            `decoder_input_ids`.
        loss: `loss(logits, batch)`, in place of the mean next-token loss. It needs the logits
            whole.
        wrt: globs on the leaves' dotted names. The tree is then nested dicts of only those.
    """
    leaves = checked_leaves(params)
    wanted = list(leaves) if wrt is None else match_globs(leaves, wrt, "wrt")
    checked = checked_batch(params, batch, needs_labels=loss is None)
    stages = params.chain.stages
    machine = Machine.of(params, offload, parallel, on_event)
    try:
        run = Run.place(machine, _needs(machine, params, checked, loss, stages, wanted))
    except JaxoffError:
        stages = tuple(part for stage in stages for part in stage.cut())
        run = Run.place(machine, _needs(machine, params, checked, loss, stages, wanted))
    value, gradients = run.walk(
        lambda walk: GradientWalk(walk, params, stages)(checked, loss, wanted, walk)
    )
    tree = nest(gradients)
    return value, assemble(tree, params.architecture, params.assets) if wrt is None else tree


class OffloadContext:
    """Sums gradients over batches into `named_grads`, by dotted name. The counterpart of LoRA-GA's.

    Args:
        quant_flag: stream the model in groups, so that its weights take no more of the device than
            they will once they are quantized from `origin_type` to `quant_type`, prefetch included.
            Without it, the weights stay on the device if they fit.
        no_split_module_classes: names of the blocks that stay whole. Others may be cut between
            sublayers.
        enable_gradient_offload: sum in NumPy arrays. Without it they are arrays on the device.
        model: LoRA-GA's name for `params`.
        loss, wrt: as in `loss_and_grads`.
    """

    def __init__(
        self,
        params: Params | None = None,
        named_grads: MutableMapping[str, Any] | None = None,
        quant_flag: bool = False,
        origin_type: str = "bf16",
        quant_type: str = "int8",
        no_split_module_classes: Collection[str] | None = None,
        enable_gradient_offload: bool = True,
        *,
        model: Params | None = None,
        loss: CustomLoss | None = None,
        wrt: str | Sequence[str] | None = None,
        offload: Offload | None = None,
        parallel: Parallel | None = None,
        on_event: Listener | None = None,
    ) -> None:
        if (params := model if params is None else params) is None or (
            model is not None and model is not params
        ):
            raise JaxoffError("Give the model once: as the first argument, or as model=.")
        check_choice("origin_type", origin_type, ORIGIN_BITS)
        check_choice("quant_type", quant_type, QUANT_BITS)
        if not isinstance(named_grads, MutableMapping):
            raise JaxoffError(
                f"named_grads is a {type(named_grads).__name__}; expected a dict to fill."
            )
        leaves = checked_leaves(params)
        self._machine = Machine.of(params, offload, parallel, on_event)
        self._params = params
        self._named_grads = named_grads
        self._loss = loss
        self._wanted = list(leaves) if wrt is None else match_globs(leaves, wrt, "wrt")
        self._on_device = not enable_gradient_offload
        whole = _blocks_to_keep_whole(no_split_module_classes)
        stages = params.chain.stages
        self._stages = [
            part for stage in stages for part in ([stage] if stage.kind in whole else stage.cut())
        ]
        self._groups: list[Sequence[Stage]] | None = None
        if quant_flag:
            ratio = ORIGIN_BITS[origin_type] // QUANT_BITS[quant_type]
            self._groups, offload = _within_share(
                self._stages, leaves, ratio, self._machine.offload
            )
            self._machine = replace(self._machine, offload=offload)
        self._walker: GradientWalk | None = None
        self._placed: dict[Needs, Run] = {}
        self._entered = False

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, *_: object) -> None:
        if self._walker is not None:
            self._walker.close()  # a traceback may still refer to it
        self._entered = False
        self._walker = None

    def backward(self, batch: Mapping[str, Any]) -> float:
        """Add this batch's gradients, and return its loss. A batch that fails adds nothing."""
        if not self._entered:
            raise JaxoffError(
                "backward was called outside its context. Use `with OffloadContext(...) as ctx:`."
            )
        checked = checked_batch(self._params, batch, needs_labels=self._loss is None)
        needs = _needs(self._machine, self._params, checked, self._loss, self._stages, self._wanted)
        # The running sums stand beside this batch's gradients.
        sums: dict[str, Any] = (
            {"working": needs.working + needs.host} if self._on_device else {"host": 2 * needs.host}
        )
        # Budgets that are found rather than given shrink as the sums fill them, so a shape is
        # placed only once.
        if needs not in self._placed:
            self._placed[needs] = Run.place(self._machine, replace(needs, repeated=True, **sums))

        def work(walk: Walk) -> tuple[float, Leaves]:
            # The walk has a smaller placement if memory ran out.
            self._placed[needs] = Run(walk.machine, walk.needs, walk.placement, walk.usage)
            if self._walker is None or self._walker.placement != walk.placement:
                self._walker = None  # the old one leaves the device first
                self._walker = GradientWalk(walk, self._params, self._stages, self._groups)
            return self._walker(checked, self._loss, self._wanted, walk)

        value, gradients = self._placed[needs].walk(work)
        for name in self._wanted:
            gradient = gradients.pop(name)
            if self._on_device:
                gradient = distribute_leaves(
                    self._params.chain, {name: gradient}, self._machine.parallel
                )[name]
            self._named_grads[name] = (
                self._named_grads[name] + gradient if name in self._named_grads else gradient
            )
        return value


def _blocks_to_keep_whole(names: Collection[str] | None) -> set[str]:
    """By our classes' names."""
    names = BLOCK_CLASSES if names is None else [names] if isinstance(names, str) else names
    if unknown := set(names) - set(BLOCK_CLASSES):
        message = (
            f"no_split_module_classes has {sorted(unknown)}; blocks are called "
            f"{', '.join(BLOCK_CLASSES)}."
        )
        warnings.warn(message, JaxoffWarning, stacklevel=3)
    return {BLOCK_CLASSES[name] for name in names if name not in unknown}


def _needs(
    machine: Machine,
    params: Params,
    batch: Batch,
    loss: Any,
    stages: Sequence[Stage],
    wanted: Sequence[str],
) -> Needs:
    rows = len(batch["input_ids"])
    length = max(batch[name].shape[1] for name in batch if name.endswith("input_ids"))
    footprint = Footprint.of(machine, params, rows, length, stages)
    host = 4 * sum(footprint.leaves[name].size for name in wanted)
    return replace(footprint.backward(rows, whole_logits=loss is not None), host=host)


def _within_share(
    stages: Sequence[Stage], leaves: Leaves, ratio: int, offload: Offload
) -> tuple[list[Sequence[Stage]], Offload]:
    """Groups of which those on the device together hold at most 1 / ratio of the
    blocks' weights.
    """
    if offload.weights == "device":
        raise JaxoffError(
            "quant_flag streams the weights, so they cannot be placed on 'device'. Use 'auto'."
        )
    blocks = (stage for stage in stages if stage.blueprint.is_block)
    sizes = {
        stage: sum(
            bytes_of(leaves[name]) for name in stage.leaves if name not in stage.borrowed.values()
        )
        for stage in blocks
    }
    share = sum(sizes.values()) / ratio
    largest = max(sizes.values())
    if largest > share:
        warnings.warn(
            f"One block takes {format_bytes(largest)}, more than the quantized model's "
            f"{format_bytes(share)}. Fewer no_split_module_classes let blocks be cut.",
            JaxoffWarning,
            stacklevel=3,
        )
    prefetch = offload.prefetch is not False and 2 * largest <= share
    groups = list(_fill_groups(stages, sizes, share / (1 + prefetch)))
    # The size of a group is told to the planner as a count of blocks.
    weights = "disk" if offload.weights == "auto" else offload.weights
    return groups, replace(
        offload, weights=weights, prefetch=prefetch, blocks_per_group=max(map(len, groups))
    )


def _fill_groups(
    stages: Sequence[Stage], sizes: Mapping[Stage, int], limit: float
) -> Iterator[Sequence[Stage]]:
    for run in groups_of(stages, len(stages)):
        group: list[Stage] = []
        for stage in run:
            if group and sum(sizes[member] for member in (*group, stage)) > limit:
                yield group
                group = []
            group.append(stage)
        yield group
