"""`--max-kl`: a command that has done its work fails, so that a pipeline stops."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

from jaxoff.cli.flags import option
from jaxoff.core.checks import check_number
from jaxoff.core.errors import JaxoffError

if TYPE_CHECKING:
    from jaxoff.models.params import Params

MaxKL = Annotated[
    float | None, option("Exit with 1, and push nothing, if a mean KL is above this.", metavar="X")
]


class GateError(JaxoffError):
    exit_code = 1


def check_max_kl(most: float | None) -> None:
    check_number("--max-kl", most, also=[None])


def check_has_kl(most: float | None, model: "Params", samples: int) -> None:
    """Raises if a job on so many samples will have no held-out KL to compare with `most`."""
    if most is None:
        return
    model.architecture.check_predicts_tokens("--max-kl")
    if not samples:
        raise JaxoffError(
            "--max-kl needs samples to measure on, and --method rtn has none. Pass --data."
        )


def too_far(kls: Mapping[str, float | None], most: float | None) -> list[str]:
    """A clause for each model that fails. One without a KL, or with NaN, does."""
    if most is None:
        return []
    return [
        f"{name} has no KL" if kl is None else f"{name} has a KL of {kl:.4g}"
        for name, kl in kls.items()
        if kl is None or not kl <= most
    ]


def enforce_max_kl(kls: Mapping[str, float | None], most: float | None) -> None:
    if failures := too_far(kls, most):
        raise GateError(f"--max-kl is {most:g}, and {', and '.join(failures)}.")
