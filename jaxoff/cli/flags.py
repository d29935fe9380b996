"""The command's flags for `Config` and `Offload`, declared once for all the commands that take them."""

import inspect
import os
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxoff.cli import cluster
from jaxoff.core.checks import check_choice, check_integer
from jaxoff.core.config import FORMATS, METHODS, SKIP, Config, Offload, Tuning
from jaxoff.core.errors import JaxoffError
from jaxoff.core.parallel import Parallel

Command = Callable[..., Any]


def option(text: str, *names: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, metavar=metavar)


def takes(name: str, build: Command) -> Callable[[Command], Command]:
    """Show the parameters of `build` in the place of a command's parameter `name`, which gets its result."""

    def decorate(command: Command) -> Command:
        flags = inspect.signature(build).parameters

        @wraps(command)
        def run(**given: Any) -> Any:
            built = build(**{flag: given.pop(flag) for flag in flags})
            return command(**given, **{name: built})

        own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != name]
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *flags.values())]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


Format = Annotated[str, option(f"{', '.join(FORMATS)}. auto is the smallest that transformers loads.")]
Data = Annotated[
    list[str] | None,
    option("A text, JSON(L), CSV, Parquet or .npy file, or a Hub data set. Files may be repeated.", panel="Data"),
]
Samples = Annotated[str, option("How many samples to draw.", panel="Data", metavar="N|auto")]
SeqLen = Annotated[str, option("Tokens per sample.", panel="Data", metavar="N|auto")]
Seed = Annotated[int, option("Seeds every random choice.")]
OffloadDir = Annotated[Path | None, option("For journals and spill. By default, the user's cache.", panel="Memory")]


def _offload(
    offload_weights: Annotated[str, option("device, host, disk or auto.", panel="Memory")] = "auto",
    offload_activations: Annotated[str, option("device, host, disk or auto.", panel="Memory")] = "auto",
    offload_dir: OffloadDir = None,
    device_memory: Annotated[str | None, option("A budget, such as 6GiB.", panel="Memory")] = None,
    host_memory: Annotated[str | None, option("A budget for the whole process.", panel="Memory")] = None,
    blocks_per_group: Annotated[int, option("Blocks that move together.", panel="Memory")] = 1,
    prefetch: Annotated[
        bool | None, option("Fetch ahead. By default, if it fits.", "--prefetch/--no-prefetch", panel="Memory")
    ] = None,
) -> Offload:
    if device_memory is not None:
        # JAX would reserve 75% of a GPU, however much or little the budget is. It is not imported yet.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both spellings at once
            os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.98")
    return Offload(
        weights=offload_weights,
        activations=offload_activations,
        dir=offload_dir,
        device_memory=device_memory,
        host_memory=host_memory,
        blocks_per_group=blocks_per_group,
        prefetch="auto" if prefetch is None else prefetch,
    )


takes_offload = takes("offload", _offload)


def _parallel(
    data_parallel: Annotated[int | None, option("Devices that share each batch.", panel="Devices")] = None,
    tensor_parallel: Annotated[int | None, option("Devices that share each layer.", panel="Devices")] = None,
    pipeline_parallel: Annotated[int | None, option("Stages, each with a run of blocks.", panel="Devices")] = None,
    coordinator: Annotated[str | None, option("Process 0's address.", panel="Devices", metavar="HOST:PORT")] = None,
    processes: Annotated[int | None, option("How many run this command.", panel="Devices")] = None,
    process_id: Annotated[int | None, option("This one's number, from 0.", panel="Devices")] = None,
    detect_cluster: Annotated[
        bool, option("Take those three from Slurm, MPI, Kubernetes or TPU.", "--detect-cluster", panel="Devices")
    ] = False,
) -> Parallel | None:
    sizes = without_nones(data=data_parallel, tensor=tensor_parallel, pipeline=pipeline_parallel)
    parallel = Parallel(**sizes) if sizes else None
    if (given := without_nones(coordinator=coordinator, processes=processes, process_id=process_id)) or detect_cluster:
        if len(given) != (0 if detect_cluster else 3):
            raise JaxoffError("Give --coordinator, --processes and --process-id together, or --detect-cluster alone.")
        if coordinator is not None and processes is not None:
            if not coordinator.rpartition(":")[0] or not coordinator.rpartition(":")[2].isdecimal():
                raise JaxoffError(f"--coordinator is {coordinator!r}; expected HOST:PORT, such as 10.0.0.1:8476.")
            check_integer("--processes", processes, 1)
            check_integer("--process-id", process_id, 0, processes - 1)
        cluster.join(coordinator, processes, process_id)
    return parallel


takes_parallel = takes("parallel", _parallel)


def _tuning(
    e2e_loss: Annotated[
        str, option("kl, next_token, or auto: kl if there is a reference.", panel="E2E-QP")
    ] = Tuning.loss,
    e2e_lr: Annotated[float, option("Adam's rate, on the logs of the scales.", panel="E2E-QP")] = Tuning.lr,
    e2e_accumulate: Annotated[int, option("Batches per step.", panel="E2E-QP")] = Tuning.accumulate,
    e2e_clip: Annotated[float, option("The most that the gradient's norm may be.", panel="E2E-QP")] = Tuning.clip,
    e2e_seq_len: Annotated[str, option("Tokens per sample.", panel="E2E-QP", metavar="N|auto")] = "auto",
) -> Tuning:
    return Tuning(
        loss=e2e_loss, lr=e2e_lr, accumulate=e2e_accumulate, clip=e2e_clip, seq_len=number_or_word(e2e_seq_len)
    )


takes_tuning = takes("tuning", _tuning)


@takes_offload
@takes_parallel
@takes_tuning
def _config(
    offload: Offload,
    parallel: Parallel | None,
    tuning: Tuning,
    bits: Annotated[int, option("2 to 8.", panel="Grid")] = 8,
    average_bits: Annotated[float | None, option("Choose each layer's width, for this mean.", panel="Grid")] = None,
    max_size: Annotated[str | None, option("Choose each layer's width, for a size such as 4GB.", panel="Grid")] = None,
    group_size: Annotated[str, option("Input rows per scale.", panel="Grid", metavar="N|channel|auto")] = "auto",
    symmetric: Annotated[
        bool | None, option("Symmetric, unless the recipe says otherwise.", "--symmetric/--asymmetric", panel="Grid")
    ] = None,
    activation_bits: Annotated[int | None, option("8: quantize each layer's inputs too (W8A8).", panel="Grid")] = None,
    embedding_bits: Annotated[int | None, option("Quantize the embedding and the head too.", panel="Grid")] = None,
    rule: Annotated[
        list[str] | None, option("'GLOB:skip' or 'GLOB:bits=8,group_size=32'. May be repeated.", panel="Grid")
    ] = None,
    method: Annotated[str, option(f"{', '.join(METHODS)}.")] = "block_ap",
    recipe: Annotated[str | None, option("efficientqat: Block-AP with the paper's settings.")] = None,
    data: Data = None,
    samples: Samples = "auto",
    seq_len: SeqLen = "auto",
    tokenizer: Annotated[str | None, option("A Hub id or folder, if MODEL has none.", panel="Data")] = None,
    seed: Seed = 0,
    epochs: Annotated[int | None, option("Passes over the samples, for each block.", panel="Block-AP")] = None,
    batch_size: Annotated[int | None, option("Samples per step.", panel="Block-AP")] = None,
    weight_lr: Annotated[float | None, option("Adam's rate for the weights.", panel="Block-AP")] = None,
    quant_lr: Annotated[float | None, option("Its rate for scales and zero points.", panel="Block-AP")] = None,
    validation: Annotated[float | None, option("The share of samples held out.", panel="Block-AP")] = None,
    early_stop: Annotated[int | None, option("Stop after so many epochs without gain.", panel="Block-AP")] = None,
    init: Annotated[str | None, option("Start from: solve, rtn.", panel="Block-AP")] = None,
    loss: Annotated[str | None, option("relative, mse.", panel="Block-AP")] = None,
    units: Annotated[str | None, option("What the rates apply to: grid, raw.", panel="Block-AP")] = None,
    e2e_epochs: Annotated[int, option("Train the scales end to end, after the blocks.", panel="E2E-QP")] = 0,
    format: Format = "auto",
) -> Config:
    check_choice("--recipe", recipe, [None, "efficientqat"])
    base = Config.efficientqat(bits) if recipe else Config(bits=bits)
    training = without_nones(
        epochs=epochs,
        batch_size=batch_size,
        weight_lr=weight_lr,
        quant_lr=quant_lr,
        validation=validation,
        early_stop=early_stop,
        init=init,
        loss=loss,
        units=units,
    )
    settings = without_nones(
        group_size=number_or_word(group_size),
        symmetric=symmetric,
        average_bits=average_bits,
        max_size=max_size,
        activation_bits=activation_bits,
        embedding_bits=embedding_bits,
        e2e_epochs=e2e_epochs,
        tuning=tuning,
        rules=[_rule(text) for text in rule or ()],
        method=method,
        format=format,
        data=data_from(data),
        samples=number_or_word(samples),
        seq_len=number_or_word(seq_len),
        seed=seed,
        tokenizer=tokenizer,
    )
    return replace(base, offload=offload, parallel=parallel, training=replace(base.training, **training), **settings)


takes_config = takes("cfg", _config)


def without_nones(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def number_or_word(text: str) -> Any:
    """A flag that is a number or a word. The settings check it."""
    words = {"true": True, "false": False}
    return int(text) if text.removeprefix("-").isdecimal() else words.get(text.lower(), text)


def data_from(names: list[str] | None) -> Any:
    if not names:
        return None
    if len(names) > 1 and (missing := [name for name in names if not Path(name).expanduser().exists()]):
        raise JaxoffError(f"There is no data file {missing[0]!r}. A Hub data set must be the only --data.")
    return names[0] if len(names) == 1 else [Path(name) for name in names]


def _rule(text: str) -> tuple[str, Any]:
    pattern, _, action = text.rpartition(":")
    settings = [item.partition("=") for item in action.split(",")]
    if not pattern or (action != SKIP and not all(value for _, _, value in settings)):
        raise JaxoffError(f"--rule is {text!r}; expected 'GLOB:skip', or the like of 'GLOB:bits=8,group_size=32'.")
    if action == SKIP:
        return pattern, SKIP
    return pattern, {name.strip().replace("-", "_"): number_or_word(value.strip()) for name, _, value in settings}
