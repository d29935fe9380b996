"""The formats by name, and what "auto" means."""

from jaxoff.checks import check_choice
from jaxoff.formats.base import Format
from jaxoff.formats.compressed_tensors import CompressedTensors
from jaxoff.formats.dense import Dense
from jaxoff.formats.flax import Flax
from jaxoff.formats.gguf import GGUF
from jaxoff.formats.gptq import GPTQ
from jaxoff.models.architecture import Architecture

DENSE, COMPRESSED_TENSORS = Dense(), CompressedTensors()
PACKED_FORMATS: dict[str, Format] = {packed.name: packed for packed in (COMPRESSED_TENSORS, GPTQ())}


def choose_format(name: str, architecture: Architecture, quantized: bool = True) -> Format:
    """ "auto" is the smallest format that stock transformers loads rightly."""
    formats = {DENSE.name: DENSE} | PACKED_FORMATS | {GGUF.name: GGUF(), Flax.name: Flax()}
    check_choice("format", name, ["auto", *formats])
    if name != "auto":
        return formats[name]
    return COMPRESSED_TENSORS if quantized and COMPRESSED_TENSORS.holds(architecture) else DENSE
