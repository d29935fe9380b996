"""Orbax, set up the way that every use of it here needs."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxoff.core.errors import JaxoffError

# Orbax numbers its operations process-wide: a load in one thread derails a save in another.
_LOCK = threading.Lock()


def check_orbax_path(folder: Path) -> None:
    try:
        str(folder.absolute()).encode()
    except UnicodeEncodeError:
        raise JaxoffError(
            f"The path {folder.absolute()} is not UTF-8, which Orbax needs. Rename the folder."
        ) from None


@contextmanager
def orbax_context(chunk_bytes: int | None = None) -> Iterator[Any]:
    """Where there are several processes, Orbax makes all of them take part in every save, under one
    path.
    """
    from orbax.checkpoint import v1  # it takes a second, and most runs never need it

    # It warns on every load without a target, and each of its threads logs the traceback of an
    # error that it raises.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    context = v1.Context()
    # Floats hardly compress, and it is six times slower.
    context.array.saving.use_compression = False
    context.array.saving.storage_options.chunk_byte_size = chunk_bytes
    context.asynchronous.create_directories_asynchronously = False
    # They may be maps of a model that exceeds the memory.
    context.memory.deepcopy_host_arrays = False
    with _LOCK, context:
        yield v1
