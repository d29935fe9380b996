"""NVIDIA's cards as their driver sees them, and XLA's pools of memory for them. It needs no JAX."""

import os
import subprocess
from functools import cache
from typing import NamedTuple

from jaxoff.core.sizes import parse_bytes

PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
# JAX refuses the two together.
_DEVICE_SHARES = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_MOST_OF_CARD = 0.95  # CUDA and its libraries live outside the pool
_USUAL_SHARE = 0.9  # of a card, for two libraries together
_PINNED_SHARE = 0.75  # of the host's budget


class Card(NamedTuple):
    name: str
    memory: int
    driver: str


@cache
def nvidia_cards() -> list[Card]:
    query = [
        "nvidia-smi",
        "--query-gpu=name,memory.total,driver_version",
        "--format=csv,noheader,nounits",
    ]
    try:
        lines = subprocess.run(
            query, capture_output=True, text=True, timeout=20, check=True
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (row for line in lines if len(row := line.rsplit(", ", 2)) == 3)
    # A card that shares the host's memory has no figure of its own.
    return [
        Card(name, int(mebibytes) * 2**20 if mebibytes.isdigit() else 0, driver)
        for name, mebibytes, driver in rows
    ]


def limit_pools(device_memory: str | int | None, host_memory: str | int | None) -> None:
    """Keep XLA's allocators within the budgets.

    They read this once, as JAX starts, so it is for the command alone.
    """
    if (device_memory is None and host_memory is None) or not nvidia_cards():
        return
    memory = max(card.memory for card in nvidia_cards())
    if device_memory is not None and memory and os.environ.keys().isdisjoint(_DEVICE_SHARES):
        os.environ[_DEVICE_SHARES[0]] = str(min(parse_bytes(device_memory) / memory, _MOST_OF_CARD))
    if host_memory is not None:
        os.environ.setdefault(
            PINNED_LIMIT, str(max(int(_PINNED_SHARE * parse_bytes(host_memory) / 2**30), 1))
        )


def halve_device_pool() -> float:
    """Leave half of the card's budget to PyTorch, after `limit_pools` and before JAX starts.

    Returns that half, as a share of the card.
    """
    name = next(filter(os.environ.__contains__, _DEVICE_SHARES), _DEVICE_SHARES[0])
    half = float(os.environ.get(name, _USUAL_SHARE)) / 2
    if nvidia_cards():
        os.environ[name] = str(half)
    return half
