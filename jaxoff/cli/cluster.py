"""The command as one of several processes: one of them prints, and none waits for a dead one."""

import os
import sys
import traceback
from typing import NoReturn

from jaxoff.core.errors import JaxoffError
from jaxoff.core.printable import printable

_joined = False


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    global _joined
    from jaxoff.parallel import hosts

    hosts.join(coordinator, processes, process_id)
    _joined = hosts.is_multiprocess()
    # Gloo announces each connection on stdout, which is for results.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    sys.stdout = os.fdopen(os.dup(1) if prints() else nowhere, "w", errors="backslashreplace")
    os.dup2(nowhere, 1)


def prints() -> bool:
    if not _joined:
        return True
    from jaxoff.parallel import hosts

    return hosts.is_first()


def exit_with(error: JaxoffError) -> NoReturn:
    """A mistake that every process finds is reported once."""
    if _joined:
        from jaxoff.parallel import hosts

        if not hosts.all_failed_with(str(error)):
            _leave(f"Error: {error}", error.exit_code)
    if prints():
        print(f"Error: {error}", file=sys.stderr)
    sys.exit(error.exit_code)


def exit_if_joined(error: BaseException) -> None:
    """A collective with a process that has died fails with one of these words, by its transport."""
    if not _joined:
        return
    if any(
        word in str(error).lower()
        for word in ("connection", "heartbeat", "socket closed", "remote process")
    ):
        cause = str(error).strip().splitlines()[0]
        _leave(
            f"Error: another process of the job has stopped, or is cut off ({cause}). Run the "
            "same commands again.",
            1,
        )
    _leave("".join(traceback.format_exception(error)), 1)


def _leave(message: str, code: int) -> NoReturn:
    print(printable(message), file=sys.stderr, flush=True)
    os._exit(code)  # an ordinary exit would wait for the others, which may be waiting for this one
