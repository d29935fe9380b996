"""The process around the commands: its cache of compiled code, its warnings, and how it ends on an
error.
"""

import errno
import io
import logging
import os
import re
import sys
import warnings
from typing import Any

from jaxoff.cli import cluster
from jaxoff.cli.commands import app
from jaxoff.core import disk
from jaxoff.core.cache_folders import cache_home
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.printable import printable

_CACHE_ENTRY = re.compile(r".+-(cache|atime)")  # JAX names its entries so.


class _PrintableRecord(logging.LogRecord):
    """Libraries log what they find in a model's files."""

    def getMessage(self) -> str:
        return printable(super().getMessage())


def main() -> None:
    # Otherwise transformers says that it misses PyTorch, which jaxoff does not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    _keep_compiled_code()
    _shorten_warnings()
    logging.setLogRecordFactory(_PrintableRecord)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's text may be beyond the locale
    try:
        app()
    except JaxoffError as error:
        cluster.exit_with(error)
    except BaseException as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            cluster.exit_with(
                JaxoffError(f"A disk is full: {error}. Make room, and run the same command again.")
            )
        if not isinstance(error, SystemExit) or error.code:
            cluster.exit_if_joined(error)
        raise


def _keep_compiled_code() -> None:
    """The next job on a model of the same shape then starts sooner. JAX is not imported yet."""
    cache = cache_home() / "jaxoff-compiled"
    nearest = next(folder for folder in (cache, *cache.parents) if os.access(folder, os.F_OK))
    # JAX makes the folder, and would warn if it could not.
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return
    if not str(cache).isprintable():  # XLA takes no path that is not UTF-8.
        return
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    if os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache)) != str(cache):
        return
    show = warnings.showwarning

    def clear_if_damaged(message: Warning | str, *details: Any, **more: Any) -> None:
        """A full disk or a kill leaves half an entry.

        JAX never replaces it, and does not say which it is.
        """
        if "persistent compilation cache entry" not in str(message):
            return show(message, *details, **more)
        disk.discard_work_files(cache, _CACHE_ENTRY)

    warnings.showwarning = clear_if_damaged


def _shorten_warnings() -> None:
    in_full = warnings.formatwarning
    shown = set[str]()

    def briefly(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> str:
        if category is not JaxoffWarning:
            return printable(in_full(message, category, *place, **more))
        # A command checks some things twice, before and after a download.
        is_new = str(message) not in shown
        shown.add(str(message))
        return f"Warning: {message}\n" if is_new and cluster.prints() else ""

    warnings.formatwarning = briefly
