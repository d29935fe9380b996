"""`--max-kl` and the like: a command that has done its work fails, so that a pipeline stops."""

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
    _enforce("--max-kl", most, too_far(kls, most))


def check_min_share(flag: str, least: float | None) -> None:
    if least is not None and not 0 <= least <= 1:
        raise JaxoffError(f"{flag} is {least:g}; expected a share from 0 to 1, such as 0.9.")


def enforce_min_share(flag: str, shares: Mapping[str, float | None], least: float | None) -> None:
    """A model without a share fails, since nothing has shown that it is good."""
    if least is None:
        return
    failures = [
        f"{name} has nothing to be compared on" if share is None else f"{name} has {share:.4g}"
        for name, share in shares.items()
        if share is None or share < least
    ]
    _enforce(flag, least, failures)


def _enforce(flag: str, bound: float | None, failures: list[str]) -> None:
    if failures:
        raise GateError(f"{flag} is {bound:g}, and {', and '.join(failures)}.")
