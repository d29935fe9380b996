"""The formats by name, and what "auto" means."""

import warnings
from collections.abc import Collection
from contextlib import suppress

from jaxoff.core.checks import check_choice
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.formats.base import Format, Grids
from jaxoff.formats.bitsandbytes import BitsAndBytes
from jaxoff.formats.compressed_tensors import CompressedTensors
from jaxoff.formats.dense import Dense
from jaxoff.formats.flax import Flax
from jaxoff.formats.gguf.blocks import READ_TYPES
from jaxoff.formats.gguf.writer import GGUF
from jaxoff.formats.gptq import GPTQ
from jaxoff.formats.packed_experts import transformers_obstacle
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params, grids_of

ALL_FORMATS: tuple[type[Format], ...] = (Dense, CompressedTensors, GPTQ, BitsAndBytes, GGUF, Flax)
DENSE = Dense()
COMPRESSED_TENSORS = CompressedTensors()
PACKED_FORMATS: dict[str, Format] = {packed.name: packed for packed in (COMPRESSED_TENSORS, GPTQ())}
READ_FORMATS = PACKED_FORMATS | {BitsAndBytes.name: BitsAndBytes()}  # by a config's quant_method


def meant_format(name: str, params: Params) -> str:
    """A recipe of llama.cpp's means GGUF, also where its types are integer grids that other formats
    hold.
    """
    # `grids_of` comes first, since it refuses anything but `Params`.
    has_recipe = (
        grids_of(params) and params.report is not None and params.report.settings.get("recipe")
    )
    return GGUF.name if name == "auto" and has_recipe else name


def checked_format(name: str, params: Params, grids: Grids) -> Format:
    chosen = choose_format(name, params.architecture, grids)
    if (name, chosen) == ("auto", DENSE) and any(grid.activation_bits for grid in grids.values()):
        other = ", or 'compressed-tensors' for vLLM" * COMPRESSED_TENSORS.holds(params.architecture)
        raise JaxoffError(
            f"No format holds a {params.architecture.model_type} model's quantized activations "
            "for transformers. Leave out activation_bits, or use the format 'dense' for the "
            f"weights alone{other}."
        )
    params.assets.check()
    chosen.check_model(params, grids)
    return chosen


def choose_format(
    name: str, architecture: Architecture, grids: Grids | None = None, kinds: Collection[str] = ()
) -> Format:
    """ "auto" is the smallest format that stock transformers loads rightly, or for llama.cpp's
    grids GGUF.

    Without `grids` it hopes for the best, for grids of those `kinds`.
    """
    formats = {DENSE.name: DENSE} | READ_FORMATS | {GGUF.name: GGUF(), Flax.name: Flax()}
    check_choice("format", name, ["auto", *formats])
    if name != "auto":
        return formats[name]
    kinds = {grid.kind for grid in grids.values()} if grids else set(kinds)
    chosen = COMPRESSED_TENSORS
    if kinds <= {"int"}:
        packs = grids is None or (grids and not transformers_obstacle(architecture, grids))
        return chosen if packs and chosen.holds(architecture) else DENSE
    with suppress(JaxoffError):
        if kinds <= set(chosen.grid_kinds) and not transformers_obstacle(architecture, grids or {}):
            chosen.check(architecture, grids or {})
            return chosen
        if kinds == {"nf4"} or kinds <= {"int", *map(str.lower, READ_TYPES)} - {"mxfp4"}:
            (other := formats[BitsAndBytes.name if "nf4" in kinds else GGUF.name]).check(
                architecture, grids or {}
            )
            return other
    return DENSE


def warn_of_format(name: str, architecture: Architecture, grids: Grids) -> None:
    if message := format_warning(name, architecture, grids):
        # One place, so that a job and its export warn once.
        warnings.warn(message, JaxoffWarning, stacklevel=1)


def format_warning(name: str, architecture: Architecture, grids: Grids) -> str | None:
    """Where transformers cannot load the packed experts: what is done instead, or what to beware
    of.
    """
    is_its_kind = all(grid.kind in COMPRESSED_TENSORS.grid_kinds for grid in grids.values())
    if (
        name not in ("auto", COMPRESSED_TENSORS.name)
        or not is_its_kind
        or not (reason := transformers_obstacle(architecture, grids))
    ):
        return None
    if name != "auto":
        return (
            f"Do not load this model with transformers, which would not give its weights: {reason}."
        )
    other = " For a small file that vLLM and jaxoff read, use --format compressed-tensors."
    return (
        "The export is dense, for transformers: "
        f"{reason}.{other * COMPRESSED_TENSORS.holds(architecture)}"
    )
