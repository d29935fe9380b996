"""Saying which device a job runs on, before its hours go by on the wrong one."""

import warnings

import jax

from jaxoff.core.cards import nvidia_cards
from jaxoff.core.errors import JaxoffWarning
from jaxoff.core.events import Listener, Note
from jaxoff.core.sizes import format_bytes
from jaxoff.parallel.submesh import working_device

_FIRST_DRIVER_FOR_CUDA_13 = 580


def announce_device(notify: Listener) -> None:
    device = working_device()
    pool = (device.memory_stats() or {}).get("bytes_limit")
    notify(
        Note(
            f"Device: {device.device_kind}"
            + (f", of whose memory JAX may use {format_bytes(pool)}" if pool else "")
        )
    )
    # A caller who names the platforms has chosen the CPU.
    if (
        jax.default_backend() == "cpu"
        and not jax.config.values["jax_platforms"]
        and (cards := nvidia_cards())
    ):
        major = cards[0].driver.partition(".")[0]
        extra = (
            "cuda13" if major.isdigit() and int(major) >= _FIRST_DRIVER_FOR_CUDA_13 else "cuda12"
        )
        warnings.warn(
            f"This machine has a card ({cards[0].name}, driver {cards[0].driver}) that JAX cannot "
            "use, so the job runs on the CPU. Install JAX for it with "
            f'pip install -U "jax[{extra}]", and check '
            "CUDA_VISIBLE_DEVICES. To choose the CPU, set JAX_PLATFORMS=cpu.",
            JaxoffWarning,
            stacklevel=1,
        )
