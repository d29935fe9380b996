"""The formats by name, and what "auto" means."""

import warnings

from jaxoff.core.checks import check_choice
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.formats.base import Format, Grids
from jaxoff.formats.compressed_tensors import CompressedTensors
from jaxoff.formats.dense import Dense
from jaxoff.formats.flax import Flax
from jaxoff.formats.gguf.writer import GGUF
from jaxoff.formats.gptq import GPTQ
from jaxoff.formats.packed_experts import transformers_obstacle
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params

DENSE, COMPRESSED_TENSORS = Dense(), CompressedTensors()
PACKED_FORMATS: dict[str, Format] = {packed.name: packed for packed in (COMPRESSED_TENSORS, GPTQ())}


def checked_format(name: str, params: Params, grids: Grids) -> Format:
    chosen = choose_format(name, params.architecture, grids)
    if (name, chosen) == ("auto", DENSE) and any(grid.activation_bits for grid in grids.values()):
        other = ", or 'compressed-tensors' for vLLM" * COMPRESSED_TENSORS.holds(params.architecture)
        raise JaxoffError(
            f"No format holds a {params.architecture.model_type} model's quantized activations for transformers. "
            f"Leave out activation_bits, or use the format 'dense' for the weights alone{other}."
        )
    params.assets.check()
    chosen.check_model(params, grids)
    return chosen


def choose_format(name: str, architecture: Architecture, grids: Grids | None = None) -> Format:
    """ "auto" is the smallest format that stock transformers loads rightly. Without `grids`, it hopes for the best."""
    formats = {DENSE.name: DENSE} | PACKED_FORMATS | {GGUF.name: GGUF(), Flax.name: Flax()}
    check_choice("format", name, ["auto", *formats])
    if name != "auto":
        return formats[name]
    packs = grids is None or (grids and not transformers_obstacle(architecture, grids))
    return COMPRESSED_TENSORS if packs and COMPRESSED_TENSORS.holds(architecture) else DENSE


def warn_of_format(name: str, architecture: Architecture, grids: Grids) -> None:
    if message := format_warning(name, architecture, grids):
        warnings.warn(message, JaxoffWarning, stacklevel=1)  # one place, so that a job and its export warn once


def format_warning(name: str, architecture: Architecture, grids: Grids) -> str | None:
    """Where transformers cannot load the packed experts: what is done instead, or what to beware of."""
    if name not in ("auto", COMPRESSED_TENSORS.name) or not (reason := transformers_obstacle(architecture, grids)):
        return None
    if name != "auto":
        return f"Do not load this model with transformers, which would not give its weights: {reason}."
    other = " For a small file that vLLM and jaxoff read, use --format compressed-tensors."
    return f"The export is dense, for transformers: {reason}.{other * COMPRESSED_TENSORS.holds(architecture)}"
