"""The ending of the commands that write an adapter."""

from pathlib import Path

import jaxoff
from jaxoff.cli.export import push_and_print
from jaxoff.cli.hub import Repo
from jaxoff.cli.output import Output


def push_and_print_adapter(
    output: Output,
    record: dict[str, object],
    rows: dict[str, str],
    repo: Repo | None,
    out: Path,
    base: "jaxoff.Params",
) -> None:
    """Add to `record` and `rows` what there is to say of the adapter that was saved in `out`."""
    from jaxoff.formats.adapter_base import BASE_NAME
    from jaxoff.formats.json_files import entries_of
    from jaxoff.formats.source import ADAPTER_CONFIG, BASE_FOLDER
    from jaxoff.jobs.adapters import peft_line
    from jaxoff.parallel import hosts

    folder = out.expanduser()
    name = entries_of(folder / ADAPTER_CONFIG).get(BASE_NAME)
    subfolders = []
    if name == str((folder / BASE_FOLDER).resolve()):
        subfolders.append(BASE_FOLDER)
    # Of several processes, only the first has the files, and only it prints.
    if hosts.is_first():
        rows = rows | {
            "wrote": f"{out}, for the base {name}",
            "load it": f"jaxoff.load({str(folder)!r})",
            "in PEFT": peft_line(folder, base),
        }
    record = {"path": str(out), "base": name} | record
    push_and_print(output, record, rows, repo, out, *subfolders)
