"""Noticing zeros in a GGUF file, by a few pages of each tensor.

llama.cpp's tools copy our keys into the files that they make, and change the tensors.
"""

import re
from collections.abc import Mapping

import numpy as np

from jaxoff.core.filemap import read_mapped
from jaxoff.formats.gguf.header import Tensor
from jaxoff.formats.zero_pages import sampled_pages
from jaxoff.models.gguf.metadata import Metadata

# The count holds for tensors of so many bytes in all, and so not once they are quantized again.
TENSOR_BYTES = "jaxoff.tensor_bytes"
ZERO_PAGES = "jaxoff.zero_pages"
# With one of these all zeros a sublayer or the head gets no input, which no model is trained to.
_INPUT_NORM = re.compile(r"(.*\.)?(attn|ffn|output)_norm\.weight")


def zeroed_tensor(metadata: Metadata, tensors: Mapping[str, Tensor]) -> str | None:
    """A tensor's name, if the file has zeros that its writer did not write."""
    total = sum(tensor.data.size for tensor in tensors.values())
    if metadata.entries.get(TENSOR_BYTES) != total:
        norms = (name for name in tensors if _INPUT_NORM.fullmatch(name))
        return next((name for name in norms if _is_zero(tensors[name].data)), None)
    zeroed = [
        name
        for name, tensor in tensors.items()
        for page in sampled_pages(tensor.data.size)
        if _is_zero(tensor.data.reshape(-1)[page])
    ]
    if len(zeroed) > metadata.size(ZERO_PAGES, least=0):
        return max(zeroed, key=zeroed.count)
    return None


def _is_zero(data: np.ndarray) -> bool:
    return not read_mapped(data).any()
