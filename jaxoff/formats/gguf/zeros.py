"""Noticing the zeros that a broken download leaves in a file of the right size.

A checksum would refuse every file that llama.cpp's tools make from ours, since they copy the keys
and change the tensors. And it would read the whole file, which is otherwise only mapped. So our
header says how many of a few pages of each tensor were all zeros when they were written.
"""

import re
from collections.abc import Iterable, Mapping
from typing import BinaryIO

import numpy as np

from jaxoff.core.filemap import read_mapped
from jaxoff.formats.gguf.header import Tensor
from jaxoff.models.gguf.metadata import Metadata

# The count holds for tensors of so many bytes in all, and so not once they are quantized again.
TENSOR_BYTES = "jaxoff.tensor_bytes"
ZERO_PAGES = "jaxoff.zero_pages"
_PAGE_BYTES = 4096
_LEAST_STRIDE = 2**18
_MOST_PAGES = 64
# With one of these all zeros a sublayer or the head gets no input, which no model is trained to.
_INPUT_NORM = re.compile(r"(.*\.)?(attn|ffn|output)_norm\.weight")


def count_zero_pages(file: BinaryIO, extents: Iterable[range]) -> int:
    """`extents` are the places of the tensors' bytes in the file."""
    count = 0
    for extent in extents:
        for page in _pages(len(extent)):
            file.seek(extent.start + page.start)
            count += not any(file.read(page.stop - page.start))
    return count


def zeroed_tensor(metadata: Metadata, tensors: Mapping[str, Tensor]) -> str | None:
    """A tensor's name, if the file has zeros that its writer did not write."""
    total = sum(tensor.data.size for tensor in tensors.values())
    if metadata.entries.get(TENSOR_BYTES) != total:
        norms = (name for name in tensors if _INPUT_NORM.fullmatch(name))
        return next((name for name in norms if _is_zero(tensors[name].data)), None)
    zeroed = [
        name
        for name, tensor in tensors.items()
        for page in _pages(tensor.data.size)
        if _is_zero(tensor.data.reshape(-1)[page])
    ]
    if len(zeroed) > metadata.size(ZERO_PAGES, least=0):
        return max(zeroed, key=zeroed.count)
    return None


def _pages(size: int) -> list[slice]:
    """A tensor's first page, its last, and some that are evenly spread between them."""
    count = min(2 + size // _LEAST_STRIDE, _MOST_PAGES)
    last = max(size - _PAGE_BYTES, 0)
    starts = sorted({last * index // (count - 1) for index in range(count)})
    return [slice(start, min(start + _PAGE_BYTES, size)) for start in starts]


def _is_zero(data: np.ndarray) -> bool:
    return not read_mapped(data).any()
