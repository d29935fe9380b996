"""A command's flags for its settings, made from their fields, and the flags that all commands
share.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import Field, fields, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxoff.cli import cluster
from jaxoff.cli.config_file import override_settings, read_settings
from jaxoff.cli.output import open_output
from jaxoff.cli.values import build_settings, parse_word, take_sizes
from jaxoff.core.cards import limit_pools
from jaxoff.core.checks import check_integer
from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.core.recipes import RECIPES
from jaxoff.core.settings import kinds_of

Command = Callable[..., Any]


def option(text: str, *names: str, panel: str | None = None, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


_RECIPE_HELP = (
    f"Settings by name: {', '.join(RECIPES)}; or efficientqat, for Block-AP as in its paper."
)
_CONFIG_HELP = "Settings in TOML or JSON, or a model's jaxoff.json. Flags override it."
_RECIPE_FLAG = {"recipe": Annotated[str | None, option(_RECIPE_HELP, panel="Grid")]}
_MAX_SIZE_HELP = "Choose each layer's width, for weight files of a size such as 4GB."


def _repeated(kind: Any, text: str, formats: str, **more: Any) -> Any:
    text = f"{text} Repeat it for several sizes in {formats}."
    return Annotated[list[kind] | None, option(text, panel="Grid", **more)]


_HELP = {each.name: each.metadata.get("text") for each in fields(Config)}
_LADDER_FLAGS = {
    "recipe": _repeated(str, _RECIPE_HELP, "GGUF"),
    "max_size": _repeated(str, _MAX_SIZE_HELP, "GGUF or MLX"),
    "bits": _repeated(str, str(_HELP["bits"]), "MLX", metavar="N|auto", parser=parse_word),
    "average_bits": _repeated(float, str(_HELP["average_bits"]), "MLX"),
}
_CONFIG_FLAG = {"config": Annotated[Path | None, option(_CONFIG_HELP, metavar="FILE")]}
_OUTPUT_FLAGS = {
    "as_json": Annotated[bool, option("Print the result as one JSON value.", "--json")],
    "quiet": Annotated[bool, option("Show no progress and no notes.", "--quiet")],
}


def takes_output(command: Command) -> Command:
    """Show `--json` and `--quiet` in the place of a command's parameter `output`."""

    @wraps(command)
    def run(as_json: bool, quiet: bool, **given: Any) -> None:
        with open_output(as_json, quiet) as output:
            command(**given, output=output)

    return _swap_parameters(run, ["output"], _make_parameters(_OUTPUT_FLAGS, False))


def takes_config(*chosen: str) -> Callable[[Command], Command]:
    """Show flags and `--config` in the place of a command's parameter `cfg`, and do as
    `takes_output` does.

    `chosen` are paths in `Config`, such as `seed` and `offload.dir`; without any, all have flags. A
    further parameter whose type is a class of `Settings` gets a flag for each field too, and a
    table of the parameter's name in the file. A field that is a tuple by default, or has
    `repeated=True`, gets a flag that may be repeated. A command with a parameter `sizes` takes
    the flags of `Sizes` several times.
    """

    def decorate(command: Command) -> Command:
        own = inspect.signature(command).parameters
        types = {
            name: each.annotation for name, each in own.items() if name not in ("cfg", "output")
        }
        further: dict[str, Any] = {name: kind for name, kind in types.items() if is_dataclass(kind)}
        known = dict(_flags_of(Config)) | _RECIPE_FLAG
        for name, settings in further.items():
            known |= dict(_flags_of(settings, f"{name}."))
        if "sizes" in own:
            known |= _LADDER_FLAGS
        wanted = {*chosen, *further}
        if "model" in own:
            wanted.add("ignore_code")
        taken = [path for path in known if not chosen or {path, path.partition(".")[0]} & wanted]
        # A command may word a setting's flag itself, as a parameter of that name.
        flags = {
            path.replace(".", "__"): known[path]
            for path in taken
            if known[path] and path not in own
        }
        joining = inspect.signature(_join_cluster).parameters if "parallel.data" in taken else {}

        @wraps(command)
        def run(config: Path | None, as_json: bool, quiet: bool, **given: Any) -> None:
            typed = {
                name.replace("__", "."): value
                for name in flags
                if (value := given.pop(name)) not in (None, [])
            }
            stored = {} if config is None else read_settings(config.expanduser(), known)
            values = override_settings(
                {path: value for path, value in stored.items() if path in taken}, typed
            )
            if unfit := [path for path in values if not known[path]]:
                raise JaxoffError(
                    f"{config} sets {unfit[0]}, which can be given only in Python. Remove it."
                )
            with suppress(ValueError):  # the settings refuse a bad size, below
                limit_pools(values.get("offload.device_memory"), values.get("offload.host_memory"))
            _join_cluster(**{name: given.pop(name) for name in joining})
            with open_output(as_json, quiet) as output:
                sizes = {"sizes": take_sizes(values)} if "sizes" in own else {}
                settings = build_settings(values, further) | sizes
                if unused := [path for path in stored if path not in taken]:
                    output.print_note(
                        f"This command does not use these settings of {config}: "
                        f"{', '.join(unused)}."
                    )
                command(**given, **settings, output=output)

        added = [
            *_make_parameters(_CONFIG_FLAG | flags, None),
            *_make_parameters(_OUTPUT_FLAGS, False),
        ]
        return _swap_parameters(
            run, ["cfg", "output", "sizes", *further], [*added, *joining.values()]
        )

    return decorate


def _make_parameters(annotations: Mapping[str, Any], default: Any) -> list[inspect.Parameter]:
    keyword = inspect.Parameter.KEYWORD_ONLY
    return [
        inspect.Parameter(name, keyword, default=default, annotation=each)
        for name, each in annotations.items()
    ]


def _swap_parameters(
    wrapper: Command, removed: Collection[str], added: Iterable[inspect.Parameter]
) -> Command:
    """Typer reads a command's flags from its signature.

    Until now a wrapper has that of the function inside it.
    """
    kept = (
        each for each in inspect.signature(wrapper).parameters.values() if each.name not in removed
    )
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (*kept, *added)]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def _flags_of(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting's path, and its annotation for Typer, or None if it has no flag."""
    for each in fields(settings):
        if is_dataclass(nested := kinds_of(each)[0][0]):
            yield from _flags_of(nested, f"{prefix}{each.name}.")
        else:
            flag = each.metadata.get(
                "flag", settings.flag_pattern.format(each.name.replace("_", "-"))
            )
            path = prefix + each.name
            panel = each.metadata.get("panel", settings.panel)
            repeated = (
                path == "data"
                or isinstance(each.default, tuple)
                or each.metadata.get("repeated", False)
            )
            yield path, flag and _flag_for(each, flag, panel, repeated)


def _flag_for(each: Field[Any], flag: str, panel: str | None, repeated: bool) -> Any:
    """One that is not given is None, so that the value of a recipe or a file stands."""
    types, words = kinds_of(each)
    words = list(filter(None, words))
    shown = each.default not in (None, ()) and str(each.default)
    kind: Any = list[str] if repeated else types[0] if types[0] in (bool, int, float) else str
    more = {}
    if kind in (int, float) and words:
        kind = str
        more = {"metavar": "|".join(["N", *words]), "parser": parse_word}
    return Annotated[
        kind | None, option(each.metadata["text"], flag, panel=panel, show_default=shown, **more)
    ]


def _join_cluster(
    coordinator: Annotated[
        str | None, option("Process 0's address.", panel="Devices", metavar="HOST:PORT")
    ] = None,
    processes: Annotated[int | None, option("How many run this command.", panel="Devices")] = None,
    process_id: Annotated[int | None, option("This one's number, from 0.", panel="Devices")] = None,
    detect_cluster: Annotated[
        bool,
        option(
            "Take those three from Slurm, MPI, Kubernetes or TPU.",
            "--detect-cluster",
            panel="Devices",
        ),
    ] = False,
) -> None:
    if (
        given := sum(value is not None for value in (coordinator, processes, process_id))
    ) or detect_cluster:
        if given != (0 if detect_cluster else 3):
            raise JaxoffError(
                "Give --coordinator, --processes and --process-id together, or --detect-cluster "
                "alone."
            )
        if coordinator is not None and processes is not None:
            if not coordinator.rpartition(":")[0] or not coordinator.rpartition(":")[2].isdecimal():
                raise JaxoffError(
                    f"--coordinator is {coordinator!r}; expected HOST:PORT, such as 10.0.0.1:8476."
                )
            check_integer("--processes", processes, 1)
            check_integer("--process-id", process_id, 0, processes - 1)
        cluster.join(coordinator, processes, process_id)
