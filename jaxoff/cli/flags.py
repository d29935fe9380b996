"""The command's flags for `Config`, made from its fields."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import Field, fields, is_dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxoff.cli import cluster
from jaxoff.core.cards import limit_pools
from jaxoff.core.checks import check_integer
from jaxoff.core.config import SKIP, Config
from jaxoff.core.errors import JaxoffError
from jaxoff.core.parallel import Parallel
from jaxoff.core.recipes import RECIPES
from jaxoff.core.settings import kinds_of

Command = Callable[..., Any]
_RECIPE_HELP = f"Settings by name: {', '.join(RECIPES)}; or efficientqat, for Block-AP as in its paper."


def option(text: str, *names: str, panel: str | None = None, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


def takes_config(*chosen: str) -> Callable[[Command], Command]:
    """Show flags in the place of a command's parameter `cfg`: for all settings, or such as `seed` and `offload.dir`."""
    flags = {
        path.replace(".", "__"): flag
        for path, flag in _flags_of(Config)
        if not chosen or path in chosen or path.partition(".")[0] in chosen
    }
    if not chosen:
        flags["recipe"] = Annotated[str | None, option(_RECIPE_HELP, panel="Grid")], str
    joining = inspect.signature(_join_cluster).parameters if "parallel__data" in flags else {}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> Any:
            values = {name: value for name in flags if (value := given.pop(name)) not in (None, [])}
            with suppress(ValueError):  # the settings refuse a bad size, below
                limit_pools(values.get("offload__device_memory"), values.get("offload__host_memory"))
            _join_cluster(**{name: given.pop(name) for name in joining})
            return command(**given, cfg=_config_from({name: flags[name][1](value) for name, value in values.items()}))

        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [each for each in inspect.signature(command).parameters.values() if each.name != "cfg"]
        parameters += [inspect.Parameter(name, keyword, default=None, annotation=flags[name][0]) for name in flags]
        parameters = [each.replace(kind=keyword) for each in (*parameters, *joining.values())]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def _flags_of(settings: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for each in fields(settings):
        if is_dataclass(nested := kinds_of(each)[0][0]):
            yield from _flags_of(nested, f"{each.name}.")
        elif flag := each.metadata.get("flag", settings.flag_pattern.format(each.name.replace("_", "-"))):
            path = prefix + each.name
            yield path, _flag_for(each, flag, each.metadata.get("panel", settings.panel), _LISTS.get(path))


def _flag_for(each: Field[Any], flag: str, panel: str | None, parse: Command | None) -> tuple[Any, Command]:
    """Its annotation for Typer, and its parser. One that is not given is None, so that a recipe's value stands."""
    types, words = kinds_of(each)
    words, shown = list(filter(None, words)), each.default not in (None, ()) and str(each.default)
    kind: Any = types[0] if types[0] in (bool, int, float) else str
    metavar = None
    if parse:
        kind = list[str]
    elif kind in (int, float) and words:
        kind, metavar, parse = str, "|".join(["N", *words]), _parse
    described = option(each.metadata["text"], flag, panel=panel, show_default=shown, metavar=metavar)
    return Annotated[kind | None, described], parse or (lambda value: value)


def _config_from(values: dict[str, Any]) -> Config:
    recipe, bits = values.pop("recipe", None), {"bits": values["bits"]} if "bits" in values else {}
    base = Config() if recipe is None else Config.from_recipe(recipe, **bits)
    changes: dict[str, Any] = {}
    for name, value in values.items():
        section, _, field = name.partition("__")
        if field:
            value = replace(changes.get(section) or getattr(base, section) or Parallel(), **{field: value})
        changes[section] = value
    return replace(base, **changes)


def _join_cluster(
    coordinator: Annotated[str | None, option("Process 0's address.", panel="Devices", metavar="HOST:PORT")] = None,
    processes: Annotated[int | None, option("How many run this command.", panel="Devices")] = None,
    process_id: Annotated[int | None, option("This one's number, from 0.", panel="Devices")] = None,
    detect_cluster: Annotated[
        bool, option("Take those three from Slurm, MPI, Kubernetes or TPU.", "--detect-cluster", panel="Devices")
    ] = False,
) -> None:
    if (given := sum(value is not None for value in (coordinator, processes, process_id))) or detect_cluster:
        if given != (0 if detect_cluster else 3):
            raise JaxoffError("Give --coordinator, --processes and --process-id together, or --detect-cluster alone.")
        if coordinator is not None and processes is not None:
            if not coordinator.rpartition(":")[0] or not coordinator.rpartition(":")[2].isdecimal():
                raise JaxoffError(f"--coordinator is {coordinator!r}; expected HOST:PORT, such as 10.0.0.1:8476.")
            check_integer("--processes", processes, 1)
            check_integer("--process-id", process_id, 0, processes - 1)
        cluster.join(coordinator, processes, process_id)


def _parse(text: str) -> Any:
    """A number or a word. The settings check it."""
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _parse_data(names: list[str]) -> Any:
    if len(names) > 1 and (missing := [name for name in names if not Path(name).expanduser().exists()]):
        raise JaxoffError(f"There is no data file {missing[0]!r}. A Hub data set must be the only --data.")
    return names[0] if len(names) == 1 else [Path(name) for name in names]


def _parse_rule(text: str) -> tuple[str, Any]:
    pattern, _, action = text.rpartition(":")
    settings = [item.partition("=") for item in action.split(",")]
    if not pattern or (action != SKIP and not all(value for _, _, value in settings)):
        raise JaxoffError(f"--rule is {text!r}; expected 'GLOB:skip', or the like of 'GLOB:bits=8,group_size=32'.")
    if action == SKIP:
        return pattern, SKIP
    return pattern, {name.strip().replace("-", "_"): _parse(value.strip()) for name, _, value in settings}


_LISTS: dict[str, Command] = {"data": _parse_data, "rules": lambda texts: list(map(_parse_rule, texts))}
