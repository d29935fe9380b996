"""The tokenizer's share of the host's memory, which the model's own text can do without."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import TypeVar

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.data.samples import Workload
from jaxoff.runtime.machine import Machine

Placed = TypeVar("Placed")
_TOKENIZER_BYTES = 200 * 10**6
_TORCH_BYTES = 400 * 10**6  # transformers imports it with any tokenizer, where it is installed


def with_tokenizer(machine: Machine) -> Machine:
    torch_bytes = _TORCH_BYTES if find_spec("torch") else 0
    return machine.reserving(_TOKENIZER_BYTES + torch_bytes)


def place_with_openings(
    machine: Machine, workload: Workload, place: Callable[[Machine], Placed]
) -> Placed:
    """Beside the tokenizer if it fits, where only the openings of the model's own text need it."""
    own = workload.own or (workload.for_tuning and workload.for_tuning.own)
    if not own or not own.writer.assets.has_tokenizer:
        return place(machine)
    with suppress(JaxoffError):
        return place(with_tokenizer(machine))
    if own.writer.assets.tokenizer_is_loaded:
        return place(machine)
    placed = place(replace(machine, may_load_tokenizer=False))
    warnings.warn(
        "The host's memory has no room for the tokenizer, so the model's own text starts from "
        "random tokens, and has little code and few other languages.",
        JaxoffWarning,
        stacklevel=1,  # one place, so that a plan and its run warn once
    )
    return placed
