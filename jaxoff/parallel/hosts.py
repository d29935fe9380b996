"""Several processes that run the same job: joining them, and the little that they tell each other.

Whatever here passes a word between them must be called by all, in the same order.
"""

import asyncio
import hashlib
import ipaddress
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.parallel.moves import all_gather, fetch_whole, is_remote

_SECONDS_FOR_OTHERS = 5
_SAMPLED_VALUES = 2**20


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """With no coordinator, JAX looks for Slurm, Open MPI, Kubernetes or Cloud TPU."""
    options: dict[str, Any] = {}
    if coordinator is not None:
        options["cluster_detection_method"] = "deactivate"
        # A name may mean loopback on its own host, so JAX then binds every interface.
        with suppress(ValueError):
            ipaddress.ip_address(coordinator.rpartition(":")[0].strip("[]"))
            options["coordinator_bind_address"] = coordinator
    # JAX would take SIGTERM as notice of preemption, and carry on.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(coordinator, processes, process_id, **options)
    except (ValueError, RuntimeError) as error:
        raise JaxoffError(
            f"The processes could not be joined: {str(error).splitlines()[0]} "
            "Give each --coordinator HOST:PORT, --processes and its own --process-id."
        ) from error


def is_multiprocess() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def is_first() -> bool:
    return not is_multiprocess() or jax.process_index() == 0


def gather_values(value: Any) -> list[Any]:
    """Every process's JSON value."""
    if not is_multiprocess():
        return [value]
    data = np.frombuffer(json.dumps(value).encode(), np.uint8)
    lengths = all_gather(np.array([len(data)], np.int32))
    room = max(2 ** int(lengths.max()).bit_length(), 1024)  # few sizes, few compilations
    rows = all_gather(np.pad(data, (0, room - len(data)))[None])
    return [json.loads(row[:length].tobytes()) for row, length in zip(rows, lengths, strict=True)]


def check_same(value: Any, what: str) -> None:
    """Processes that disagree would add up sums that do not belong together."""
    values = gather_values(value)
    if odd := [index for index, each in enumerate(values) if each != values[0]]:
        raise JaxoffError(
            f"Process {odd[0]} has another {what} than process 0. Give every process the same, "
            "and whole."
        )


def check_same_arrays(tree: Any, what: str) -> None:
    """Each process brings these whole, and its devices take their slices."""
    if is_multiprocess():
        check_same(fingerprint(tree), what)


def fingerprint(tree: Any) -> str:
    """Of what this process holds whole.

    Of a large array, such as a mapped weight, it reads only some rows.
    """
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if not is_remote(leaf) or leaf.is_fully_replicated:
            array = np.atleast_1d(fetch_whole(leaf))
            array = array.T if np.isfortran(array) else array
            digest.update(array[:: 1 + array.size // _SAMPLED_VALUES].tobytes())
    return digest.hexdigest()


def run_on_first(work: Callable[[], object]) -> None:
    """The first process does it. All wait for that, and all raise its error."""
    run_on_first_with_arrays({}, lambda _: work())


def run_on_first_with_arrays(
    trees: Mapping[str, Any], work: Callable[[Callable[[str], Any]], object]
) -> None:
    """`work` gets a function that gathers one of `trees` by name, for which the other processes
    stand by.
    """
    if not is_first():
        while "fetch" in (request := gather_values(None)[0]):
            fetch_whole(trees[request["fetch"]])
        if request["error"] is not None:
            raise JaxoffError(request["error"])
        return

    def fetch(name: str) -> Any:
        if any(map(is_remote, jax.tree.leaves(trees[name]))):
            gather_values({"fetch": name})
        return fetch_whole(trees[name])

    try:
        work(fetch)
    except Exception as error:
        gather_values(
            {
                "error": str(error)
                if isinstance(error, JaxoffError)
                else f"Process 0 failed: {error!r}"
            }
        )
        raise
    gather_values({"error": None})


def all_failed_with(message: str) -> bool:
    """Asked through the coordinator, since the others may be waiting in a collective."""
    from orbax.checkpoint import v1

    key = hashlib.sha256(message.encode()).hexdigest()
    try:
        asyncio.run(
            v1.multihost.sync_global_processes(
                key, operation_id="jaxoff-error", timeout=_SECONDS_FOR_OTHERS
            )
        )
    except (RuntimeError, TimeoutError):
        return False
    return True
