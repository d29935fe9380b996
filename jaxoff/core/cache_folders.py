"""Where jaxoff keeps what is no part of a result."""

import os
from pathlib import Path


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()


def work_root(folder: str | os.PathLike[str] | None = None) -> Path:
    """Where journals, spill and merged weights go. `folder` is `Offload.dir`."""
    return cache_home() / "jaxoff" if folder is None else Path(folder).expanduser().absolute()
