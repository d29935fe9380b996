"""Noticing the zeros that a broken download leaves in a file of the right size.

A checksum would read the whole file, which is otherwise only mapped. So the header of a file that
jaxoff writes says how many of a few pages were all zeros when they were written. Stored counts
hold only for these very pages, so another choice of them needs other keys in the headers.
"""

from collections.abc import Iterable
from typing import BinaryIO

_PAGE_BYTES = 4096
_LEAST_STRIDE = 2**18
_MOST_PAGES = 64


def count_zero_pages(file: BinaryIO, extents: Iterable[range]) -> int:
    """Count among the sampled pages of each of these parts of the file."""
    count = 0
    for extent in extents:
        for page in sampled_pages(len(extent)):
            file.seek(extent.start + page.start)
            count += not any(file.read(page.stop - page.start))
    return count


def sampled_pages(size: int) -> list[slice]:
    """The first page of so many bytes, the last, and some that are evenly spread between them."""
    count = min(2 + size // _LEAST_STRIDE, _MOST_PAGES)
    last = max(size - _PAGE_BYTES, 0)
    starts = sorted({last * index // (count - 1) for index in range(count)})
    return [slice(start, min(start + _PAGE_BYTES, size)) for start in starts]
