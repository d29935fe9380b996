"""The formats by name, and what "auto" means."""

from jaxoff.core.checks import check_choice
from jaxoff.core.errors import JaxoffError
from jaxoff.formats.base import Format, Grids
from jaxoff.formats.compressed_tensors import CompressedTensors
from jaxoff.formats.dense import Dense
from jaxoff.formats.flax import Flax
from jaxoff.formats.gguf.writer import GGUF
from jaxoff.formats.gptq import GPTQ
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params

DENSE, COMPRESSED_TENSORS = Dense(), CompressedTensors()
PACKED_FORMATS: dict[str, Format] = {packed.name: packed for packed in (COMPRESSED_TENSORS, GPTQ())}


def checked_format(name: str, params: Params, grids: Grids) -> Format:
    chosen = choose_format(name, params.architecture, quantized=bool(grids))
    if (name, chosen) == ("auto", DENSE) and any(grid.activation_bits for grid in grids.values()):
        raise JaxoffError(
            f"No format holds a {params.architecture.model_type} model's quantized activations. "
            "Leave out activation_bits, or use the format 'dense' for the weights alone."
        )
    params.assets.check()
    chosen.check_model(params, grids)
    return chosen


def choose_format(name: str, architecture: Architecture, quantized: bool = True) -> Format:
    """ "auto" is the smallest format that stock transformers loads rightly."""
    formats = {DENSE.name: DENSE} | PACKED_FORMATS | {GGUF.name: GGUF(), Flax.name: Flax()}
    check_choice("format", name, ["auto", *formats])
    if name != "auto":
        return formats[name]
    return COMPRESSED_TENSORS if quantized and COMPRESSED_TENSORS.holds(architecture) else DENSE
