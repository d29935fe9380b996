"""Before a job starts: that passes which take turns compute what a plain pass does."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax
import torch

from jaxoff.core.compute import Compute
from jaxoff.core.errors import JaxoffError
from jaxoff_torch.engine.batches import Batch, running
from jaxoff_torch.engine.layers import Layer
from jaxoff_torch.engine.lockstep import Lockstep
from jaxoff_torch.engine.model import TorchModel
from jaxoff_torch.engine.parking import Parking
from jaxoff_torch.engine.survey import Survey, survey_model
from jaxoff_torch.engine.weights import Supply

_TEXT_LENGTH = 32
# A token that is on the edge between two experts may go to either, so a few may differ by more.
_MOST_ERROR = 1e-3
_SHARE_WITHIN = 0.75


def prove(
    model: TorchModel, layers: Sequence[Layer], samples: Sequence[Batch], room: float, folder: Path
) -> Survey:
    """Survey the model, and raise unless the job's way of running it gives the same outputs.

    The plain pass has PyTorch's own products, and no threads. The other has JAX's, in float32, with
    another pass beside it, and all that it holds goes to the disk of `folder` at each pause.
    """
    firsts = {each.kind: each for each in reversed(samples)}
    plain = sorted(map(_shortened, firsts.values()), key=lambda each: -len(each.kind))
    with model.weights.supplied(Supply(None, room)), running(model):
        survey, expected = survey_model(model, layers, plain)
    if not all(each.isfinite().any() and not each.isnan().any() for each in expected):
        raise JaxoffError(
            f"The outputs of this {model.class_name} are not finite, so it is broken."
        )

    lockstep = Lockstep(model, layers, survey, None, Parking(0, folder))
    supply = Supply(Compute(model.weights.device.type.replace("cuda", "gpu")), room)
    with (
        model.weights.supplied(supply),
        jax.default_matmul_precision("highest"),
        lockstep.started(),
    ):
        pairs = [lockstep.add(each, has_second_stream=False) for each in plain]
        lockstep.add(_shortened(samples[-1]), has_second_stream=False)
        for _ in lockstep.groups():
            pass
        for pair, output in zip(pairs, expected, strict=True):
            _check_same(model, lockstep.finish(pair.exact).cpu(), output)
    return survey


def _shortened(sample: Batch) -> Batch:
    if not sample.is_text:
        return sample
    return replace(sample, kwargs={name: x[:, :_TEXT_LENGTH] for name, x in sample.kwargs.items()})


def _check_same(model: TorchModel, streamed: torch.Tensor, plain: torch.Tensor) -> None:
    # Some models give the tokens that they never write a logit of minus infinity, or nearly.
    counts = plain.abs() < 1e30
    difference = torch.where(counts, streamed - plain, 0).norm(dim=-1)
    errors = difference / (torch.where(counts, plain, 0).norm(dim=-1) + 1e-30)
    error = float(errors.flatten().quantile(_SHARE_WITHIN))
    if not error < _MOST_ERROR:
        raise JaxoffError(
            f"This {model.class_name} gives other outputs when its batches take turns, by "
            f"{error:.1%}. It draws random numbers, or keeps a state in its modules. So jaxoff "
            'cannot calibrate it. method="rtn" (--method rtn) does not run it.'
        )
