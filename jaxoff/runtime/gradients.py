"""The gradients of one batch, summed on the host as the backward walk hands them over."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxoff.models.names import Leaves
from jaxoff.models.params import Params
from jaxoff.models.stage import Stage
from jaxoff.models.tasks import COLUMNS, Batch
from jaxoff.parallel import hosts
from jaxoff.parallel.moves import fetch_whole, to_numpy
from jaxoff.parallel.pipeline import micro_batches
from jaxoff.runtime.backward import backward
from jaxoff.runtime.objectives import CustomLoss, Objective
from jaxoff.runtime.run import Run, Walk


class GradientWalk:
    """It keeps the weights placed from one batch to the next."""

    def __init__(
        self, run: Run, params: Params, stages: Sequence[Stage], groups: Any = None
    ) -> None:
        self._architecture = params.architecture
        self.placement = run.placement
        self._chain = run.chain(params, stages, groups)
        self._head = run.head(params)

    def close(self) -> None:
        self._chain.close()
        self._head.close()

    def __call__(
        self, batch: Batch, loss: CustomLoss | None, wanted: Sequence[str], walk: Walk
    ) -> tuple[float, Leaves]:
        architecture = self._architecture
        sums = dict[str, np.ndarray]()

        def zeros(name: str) -> np.ndarray:
            return sums.setdefault(name, np.zeros(architecture.chain.shapes[name], np.float32))

        def add(name: str, gradient: Any, weight: Any) -> None:
            if isinstance(gradient, list):
                for tokens, rows in gradient:
                    np.add.at(zeros(name), tokens.ravel(), rows)
            elif name in sums:
                sums[name] += fetch_whole(gradient)
            else:
                sums[name] = to_numpy(gradient)

        def add_to_head(start: int, rows: jax.Array) -> None:
            columns = architecture.head.columns(
                zeros(architecture.head.name), start, start + len(rows)
            )
            columns += fetch_whole(rows).T

        # The caller's own loss is of the whole batch, and may be no sum over its rows.
        arrays = {name: batch[name] for name in COLUMNS if name in batch}
        hosts.check_same_arrays((arrays, wanted), "batch")
        batches = micro_batches(arrays, self.placement.parallel) if loss is None else [batch]
        objective = Objective(
            self._head,
            batches,
            None,
            loss,
            add_to_head if architecture.head.name in wanted else None,
        )
        backward(
            self._chain, walk.first_flows(architecture.chain, batches), objective, set(wanted), add
        )
        return objective.loss, {name: sums[name] for name in wanted}
