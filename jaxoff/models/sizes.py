"""The sizes of what can be quantized. `layer` names a block's layer or a token table."""

import math

from jaxoff.models.architecture import Architecture
from jaxoff.models.chain import StageChain
from jaxoff.models.names import kernel_of, matrix_of


def input_count(architecture: Architecture, layer: str) -> int:
    """A table's inputs are the channels of one token's entry."""
    if layer in architecture.chain.layers:
        return architecture.chain.shapes[kernel_of(layer)][0]
    if layer in architecture.chain.further_tables:
        return architecture.chain.shapes[layer][1]
    return architecture.width


def weight_count(chain: StageChain, layer: str) -> int:
    return math.prod(chain.shapes[matrix_of(layer)])
