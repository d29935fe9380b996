"""Gradients of a model that does not fit the device: `loss_and_grads` and `OffloadContext`."""

import warnings
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, Self

import jax
import numpy as np

from jaxoff.core.checks import check_choice
from jaxoff.core.config import Offload
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.events import Listener, ignore
from jaxoff.core.parallel import Parallel
from jaxoff.core.sizes import bytes_of, format_bytes
from jaxoff.data.inputs import COLUMNS, Batch, checked_batch
from jaxoff.models.names import Leaves, nest
from jaxoff.models.params import Params, assemble, checked_leaves
from jaxoff.models.parts.layers import matmul_dtype
from jaxoff.models.stage import Stage
from jaxoff.parallel import hosts
from jaxoff.parallel.choice import parallel_for
from jaxoff.parallel.moves import fetch_whole, to_numpy
from jaxoff.parallel.pipeline import micro_batches
from jaxoff.parallel.resting import distribute_leaves
from jaxoff.runtime.backward import backward
from jaxoff.runtime.budget import Needs
from jaxoff.runtime.footprint import Footprint
from jaxoff.runtime.objectives import CustomLoss, Objective
from jaxoff.runtime.store import Store
from jaxoff.runtime.tiers import Placement
from jaxoff.runtime.walk import Chain, Head, groups_of
from jaxoff.runtime.workspace import Workspace, checked_offload

ORIGIN_BITS = {"fp32": 32, "bf16": 16, "fp16": 16}
QUANT_BITS = {"int8": 8, "int4": 4, "nf4": 4}
WHOLE_BLOCKS = ("LlamaDecoderLayer", "GPT2TransformerBlock", "GPT2Block", "FlaxGPT2Block", "T5Block")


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

    Only one group of blocks and its gradients are on the device at a time. A block that exceeds the budget
    is cut between its sublayers. A `QArray` gets the gradient of its dense matrix.

    Args:
        batch: `input_ids`, and perhaps `attention_mask`, `labels` (-100 is ignored) and `decoder_input_ids`.
        loss: `loss(logits, batch)`, in place of the mean next-token loss. It needs the logits whole.
        wrt: globs on the leaves' dotted names. The tree is then nested dicts of only those.
    """
    leaves = checked_leaves(params)
    wanted = list(leaves) if wrt is None else match_globs(leaves, wrt, "wrt")
    checked, offload = checked_batch(params, batch, needs_labels=loss is None), checked_offload(offload)
    stages, notify = params.architecture.stages, on_event or ignore
    parallel = parallel_for(params, parallel, notify)
    try:
        workspace = Workspace(_needs(params, checked, loss, stages, wanted, parallel), offload, notify)
    except JaxoffError:
        stages = tuple(part for stage in stages for part in stage.cut())
        workspace = Workspace(_needs(params, checked, loss, stages, wanted, parallel), offload, notify)
    placement = workspace.placement
    walker = _Walker(params, groups_of(stages, placement.blocks_per_group), placement)
    value, gradients = workspace.run(lambda store: walker.gradients(checked, loss, wanted, store))
    tree = nest(gradients)
    return value, assemble(tree, params.architecture, params.assets) if wrt is None else tree


class OffloadContext:
    """Sums gradients over batches into `named_grads`, by dotted name. The counterpart of LoRA-GA's.

    Args:
        quant_flag: stream the model in groups, so that its weights take no more of the device than they
            will once they are quantized from `origin_type` to `quant_type`, prefetch included. Without it,
            the weights stay on the device if they fit.
        no_split_module_classes: names of the blocks that stay whole. Others may be cut between sublayers.
        enable_gradient_offload: sum in NumPy arrays. Without it they are arrays on the device.
        loss, wrt: as in `loss_and_grads`.
    """

    def __init__(
        self,
        params: Params,
        named_grads: MutableMapping[str, Any],
        quant_flag: bool = False,
        origin_type: str = "bf16",
        quant_type: str = "int8",
        no_split_module_classes: Collection[str] | None = None,
        enable_gradient_offload: bool = True,
        *,
        loss: CustomLoss | None = None,
        wrt: str | Sequence[str] | None = None,
        offload: Offload | None = None,
        parallel: Parallel | None = None,
        on_event: Listener | None = None,
    ) -> None:
        check_choice("origin_type", origin_type, ORIGIN_BITS)
        check_choice("quant_type", quant_type, QUANT_BITS)
        if not isinstance(named_grads, MutableMapping):
            raise JaxoffError(f"named_grads is a {type(named_grads).__name__}; expected a dict to fill.")
        leaves, self._offload = checked_leaves(params), checked_offload(offload)
        self._params, self._named_grads, self._loss, self._notify = params, named_grads, loss, on_event or ignore
        self._wanted = list(leaves) if wrt is None else match_globs(leaves, wrt, "wrt")
        self._parallel = parallel_for(params, parallel, self._notify)
        self._on_device = not enable_gradient_offload
        whole = WHOLE_BLOCKS if no_split_module_classes is None else no_split_module_classes
        if unknown := set(whole) - set(WHOLE_BLOCKS):
            message = f"no_split_module_classes has {sorted(unknown)}, and blocks are called {', '.join(WHOLE_BLOCKS)}."
            warnings.warn(message, JaxoffWarning, stacklevel=2)
        self._stages = [
            part for stage in params.architecture.stages for part in ([stage] if stage.kind in whole else stage.cut())
        ]
        self._groups: list[Sequence[Stage]] | None = None
        if quant_flag:
            self._groups, self._offload = _within_share(
                self._stages, leaves, ORIGIN_BITS[origin_type] // QUANT_BITS[quant_type], self._offload
            )
        self._walker: _Walker | None = None
        self._workspaces: dict[Needs, Workspace] = {}
        self._entered = False

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, *_: object) -> None:
        if self._walker is not None:
            self._walker.close()  # a traceback may still refer to it
        self._entered, self._walker = False, None

    def backward(self, batch: Mapping[str, Any]) -> float:
        """Add this batch's gradients, and return its loss. A batch that fails adds nothing."""
        if not self._entered:
            raise JaxoffError("backward was called outside its context. Use `with OffloadContext(...) as ctx:`.")
        checked = checked_batch(self._params, batch, needs_labels=self._loss is None)
        needs = _needs(self._params, checked, self._loss, self._stages, self._wanted, self._parallel)
        # The running sums stand beside this batch's gradients.
        sums: dict[str, Any] = {"working": needs.working + needs.host} if self._on_device else {"host": 2 * needs.host}
        # Budgets that are found rather than given shrink as the sums fill them, so a shape is placed only once.
        if needs not in self._workspaces:
            self._workspaces[needs] = Workspace(replace(needs, repeated=True, **sums), self._offload, self._notify)
        workspace = self._workspaces[needs]
        placement = workspace.placement
        if self._walker is None or self._walker.placement != placement:
            self._walker = None  # the old one leaves the device first
            groups = self._groups or groups_of(self._stages, placement.blocks_per_group)
            self._walker = _Walker(self._params, groups, placement)
        walker = self._walker
        value, gradients = workspace.run(lambda store: walker.gradients(checked, self._loss, self._wanted, store))
        for name in self._wanted:
            gradient = gradients.pop(name)
            if self._on_device:
                gradient = distribute_leaves(self._params.architecture, {name: gradient}, self._parallel)[name]
            self._named_grads[name] = self._named_grads[name] + gradient if name in self._named_grads else gradient
        return value


class _Walker:
    def __init__(self, params: Params, groups: Sequence[Sequence[Stage]], placement: Placement) -> None:
        self._architecture, self.placement = params.architecture, placement
        self._chain, self._head = Chain(params, placement, groups), Head(params, placement)

    def close(self) -> None:
        self._chain.close()
        self._head.close()

    def gradients(
        self, batch: Batch, loss: CustomLoss | None, wanted: Sequence[str], store: Store
    ) -> tuple[float, Leaves]:
        architecture, sums = self._architecture, dict[str, np.ndarray]()

        def zeros(name: str) -> np.ndarray:
            return sums.setdefault(name, np.zeros(architecture.shapes[name], np.float32))

        def add(name: str, gradient: Any, weight: Any) -> None:
            if isinstance(gradient, list):
                for tokens, rows in gradient:
                    np.add.at(zeros(name), tokens.ravel(), rows)
            elif name in sums:
                sums[name] += fetch_whole(gradient)
            else:
                sums[name] = to_numpy(gradient)

        def add_to_head(start: int, rows: jax.Array) -> None:
            columns = architecture.head_columns(zeros(architecture.head), start, start + len(rows))
            columns += fetch_whole(rows).T

        # The caller's own loss is of the whole batch, and may be no sum over its rows.
        arrays = {name: batch[name] for name in COLUMNS if name in batch}
        hosts.check_same_arrays((arrays, wanted), "batch")
        batches = micro_batches(arrays, self.placement.parallel) if loss is None else [batch]
        objective = Objective(self._head, batches, None, loss, add_to_head if architecture.head in wanted else None)
        flows = store.empty_like().fill(map(architecture.first_flow, batches))
        backward(self._chain, flows, objective, set(wanted), add)
        return objective.loss, {name: sums[name] for name in wanted}


def match_globs(names: Collection[str], globs: str | Sequence[str], argument: str) -> list[str]:
    globs = [globs] if isinstance(globs, str) else list(globs)
    for glob in globs or [""]:
        if not any(fnmatchcase(name, glob) for name in names):
            raise JaxoffError(f"{argument} has {glob!r}, which matches nothing. Names are like {list(names)[-2]}.")
    return [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]


def _needs(
    params: Params,
    batch: Batch,
    loss: CustomLoss | None,
    stages: Sequence[Stage],
    wanted: Sequence[str],
    parallel: Parallel,
) -> Needs:
    leaves = checked_leaves(params)
    rows, length = len(batch["input_ids"]), max(batch[name].shape[1] for name in batch if name.endswith("input_ids"))
    needs = Footprint(params.architecture, leaves, rows, length, matmul_dtype(), parallel, stages).backward(
        rows, loss is not None
    )
    return replace(needs, host=4 * sum(leaves[name].size for name in wanted))


def _within_share(
    stages: Sequence[Stage], leaves: Leaves, ratio: int, offload: Offload
) -> tuple[list[Sequence[Stage]], Offload]:
    """Groups of which those on the device together hold at most 1 / ratio of the blocks' weights."""
    if offload.weights == "device":
        raise JaxoffError("quant_flag streams the weights, so they cannot be placed on 'device'. Use 'auto'.")
    sizes = {
        stage: sum(bytes_of(leaves[name]) for name in stage.own.values())
        for stage in stages
        if stage.blueprint.is_block
    }
    share, largest = sum(sizes.values()) / ratio, max(sizes.values())
    if largest > share:
        warnings.warn(
            f"One block takes {format_bytes(largest)}, more than the quantized model's {format_bytes(share)}. "
            "Fewer no_split_module_classes let blocks be cut.",
            JaxoffWarning,
            stacklevel=3,
        )
    prefetch = offload.prefetch is not False and 2 * largest <= share
    groups = list(_fill_groups(stages, sizes, share / (1 + prefetch)))
    # The size of a group is told to the planner as a count of blocks.
    weights = "disk" if offload.weights == "auto" else offload.weights
    return groups, replace(offload, weights=weights, prefetch=prefetch, blocks_per_group=max(map(len, groups)))


def _fill_groups(stages: Sequence[Stage], sizes: Mapping[Stage, int], limit: float) -> Iterator[Sequence[Stage]]:
    for run in groups_of(stages, len(stages)):
        group: list[Stage] = []
        for stage in run:
            if group and sum(sizes[member] for member in (*group, stage)) > limit:
                yield group
                group = []
            group.append(stage)
        yield group
