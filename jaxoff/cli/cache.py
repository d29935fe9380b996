"""`jaxoff cache`."""

from typing import Annotated

from jaxoff.cli.flags import option, takes_config
from jaxoff.cli.output import Output
from jaxoff.core.cache_folders import work_root
from jaxoff.core.config import Config
from jaxoff.core.printable import on_one_line
from jaxoff.core.sizes import format_bytes


@takes_config("offload.dir")
def cache(
    cfg: Config,
    output: Output,
    clean: Annotated[bool, option("Remove those that no running job holds.", "--clean")] = False,
) -> None:
    """List the work folders of jobs that are running, or stopped, or were never exported."""
    from jaxoff.runtime import folders

    root = work_root(cfg.offload.dir)
    records = []
    lines = []
    for folder in folders.work_folders(root):
        state = "removed" if clean and folders.remove(folder.path) else folder.state
        records.append(
            {
                "path": str(folder.path),
                "model": folder.model,
                "bytes": folder.nbytes,
                "state": state,
            }
        )
        size = format_bytes(folder.nbytes)
        lines.append(on_one_line(f"{folder.path}  {folder.model}  {size}  {state}"))
    if not records:
        output.print_note(f"No work folders in {root}.")
    output.print_result(records, "\n".join(lines))
