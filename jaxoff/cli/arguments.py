"""The arguments that several commands take, and the loading and checking of what they name."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxoff
from jaxoff.cli.flags import option
from jaxoff.core.cache_folders import work_root
from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener, Note

if TYPE_CHECKING:
    from jaxoff.models.assets import Assets

MODEL_HELP = "A Hugging Face Hub id, a model's folder, or a GGUF file."
Model = Annotated[str, typer.Argument(help=MODEL_HELP, metavar="MODEL")]
Out = Annotated[Path, typer.Argument(help="The folder to write.", metavar="OUT")]
ModelOut = Annotated[
    Path, typer.Argument(help="The folder to write, or a file such as out.gguf.", metavar="OUT")
]
Revision = Annotated[str | None, option("A branch, tag or commit of a Hub model.")]
Adapter = Annotated[
    str | None,
    option("A PEFT LoRA adapter to merge into MODEL. MODEL may also be an adapter itself."),
]
Overwrite = Annotated[
    bool, option("Replace a model that is already in OUT, or in REPO.", "--overwrite")
]
PushToHub = Annotated[
    str | None, option("Upload what is written to the Hub. A new REPO is private.", metavar="REPO")
]
Plot = Annotated[
    Path | None, option("Draw the run's figures into a PNG, SVG or PDF.", metavar="FILE")
]
SplitSize = Annotated[
    str | None, option("Split a GGUF file that is larger. By default, 50GB.", metavar="SIZE")
]
SAMPLING = ("data", "column", "samples", "seq_len", "seed")


def load_model(
    model: str, cfg: Config, revision: str | None = None, adapter: str | None = None
) -> "jaxoff.Params":
    from jaxoff.formats.loading import load_with_scratch

    scratch = work_root(cfg.offload.dir)
    return load_with_scratch(model, revision, None, adapter, scratch, cfg.ignore_code)


def note_adapters(assets: "Assets", notify: Listener) -> None:
    for folder in assets.folders[1:]:
        notify(Note(f"Adapter: {folder}, merged into {assets.folders[0]}"))


def pick_fields(cfg: Config, *names: str) -> dict[str, Any]:
    return {name: getattr(cfg, name) for name in names}


def settings_for_out(out: Path, cfg: Config, repo: str | None) -> Config:
    """With the format that `out` stands for, if it names a file. `repo` is that of a push."""
    from jaxoff.formats.lone_file import format_for_path, format_of_file

    if repo is not None and format_of_file(out.expanduser()):
        raise JaxoffError(
            f"--push-to-hub uploads a model with its card and licence, and {out} names one file. "
            "Give a folder."
        )
    return replace(cfg, format=format_for_path(out.expanduser(), cfg.format))


def check_out(out: Path, cfg: Config, model: "jaxoff.Params", overwrite: bool, size: int) -> None:
    """That it has room, and that writing it harms neither `model` nor any other input."""
    from jaxoff.formats.exporting import check_target
    from jaxoff.parallel.hosts import run_on_first

    check_spares_inputs(out, cfg)
    run_on_first(lambda: check_target(out.expanduser(), cfg.format, model, overwrite, size))


def check_spares_inputs(out: Path, cfg: Config) -> None:
    from jaxoff.formats.destination import check_spares
    from jaxoff.parallel.hosts import run_on_first

    names = filter(None, [*(cfg.data if isinstance(cfg.data, list) else [cfg.data]), cfg.tokenizer])
    run_on_first(
        lambda: check_spares(
            out.expanduser(), filter(os.path.exists, (Path(x).expanduser() for x in names))
        )
    )


def check_base_out(out: Path, cfg: Config, model: "jaxoff.Params") -> None:
    """Raise unless an adapter in `out` may have its base written beside it."""
    from jaxoff.formats.replacing import check_base
    from jaxoff.formats.source import BASE_FOLDER
    from jaxoff.parallel.hosts import run_on_first

    check_out(out / BASE_FOLDER, cfg, model, overwrite=True, size=0)
    run_on_first(lambda: check_base(out.expanduser()))
