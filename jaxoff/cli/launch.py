"""The command's start, which sets glibc's allocator up before anything is allocated."""

import os
import platform
import sys
from pathlib import Path

_VARIABLE = "GLIBC_TUNABLES"
# XLA maps and unmaps each large buffer. In pages of 4 kB, the faults take a quarter of a job's
# time.
_HUGE_PAGES = "glibc.malloc.hugetlb"


def launch() -> None:
    """glibc reads its settings only when a process starts, so the process starts once more."""
    given = os.environ.get(_VARIABLE, "")
    if platform.libc_ver()[0] == "glibc" and _HUGE_PAGES not in given and _is_whole_process():
        settings = ":".join(filter(None, [given, f"{_HUGE_PAGES}=1"]))
        os.execve(sys.executable, sys.orig_argv, os.environ | {_VARIABLE: settings})

    from jaxoff.cli.main import main

    main()


def _is_whole_process() -> bool:
    """Not if another program has called the command, as a notebook's `%run` does."""
    program, *arguments = sys.orig_argv[-len(sys.argv) :]
    return Path(program).name == "jaxoff" and arguments == sys.argv[1:]
