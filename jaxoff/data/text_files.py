"""From a file's bytes to its lines of text."""

import gzip
import io
import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import IO

from charset_normalizer import from_bytes

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.data.limits import Limits

# Where several read the bytes, the lowest number wins. The two in the middle are offered only with
# their BOM.
_ENCODINGS = {"utf_8": 0, "utf_32": 1, "utf_16": 2, "cp1252": 3, "utf_16_le": 4, "utf_16_be": 4}
_SAMPLE_BYTES = 3 * 2**17
_UTF8_CHARACTER = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}"
)


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return io.BufferedReader(gzip.GzipFile(path)) if zipped else path.open("rb")


@dataclass(frozen=True)
class TextFile:
    path: Path
    limits: Limits

    def lines(self) -> Iterator[str]:
        for number, line in enumerate(self.parts(self.limits.row_bytes + 1), start=1):
            self.limits.check_row(len(line), f"{self.path}, line {number},")
            yield line

    def parts(self, most: int) -> Iterator[str]:
        """The lines, with one of more than `most` characters in several parts."""
        with io.TextIOWrapper(open_bytes(self.path), encoding=self._encoding) as file:
            try:
                for part in iter(partial(file.readline, most), ""):
                    if "\0" in part:
                        raise self._not_text_error()
                    yield part
            except UnicodeError as error:
                raise self._damaged_error(
                    self._encoding.removesuffix("_sig").replace("_", "-").upper()
                ) from error

    @cached_property
    def _encoding(self) -> str:
        sample = self._sample()
        # Its own ranking goes by how much a text looks like prose, and takes some code and tables
        # for another encoding.
        matches = from_bytes(
            sample, cp_isolation=list(_ENCODINGS), threshold=math.inf, preemptive_behaviour=False
        )
        texts = [match for match in matches if "\0" not in str(match)]
        if not texts:
            raise self._not_text_error()
        best = min(texts, key=lambda match: _ENCODINGS[match.encoding])
        # Any bytes of an even count decode as UTF-16. Where a text really is, its ASCII characters
        # each bring a NUL.
        if best.encoding in ("utf_16_le", "utf_16_be") and sample.count(0) < len(sample) / 8:
            raise self._not_text_error()
        if best.encoding == "cp1252":
            others = _UTF8_CHARACTER.sub(b"", sample)
            if len(sample) - len(others) > 2 * sum(byte > 127 for byte in others):
                raise self._damaged_error("UTF-8")
            warnings.warn(
                f"{self.path} is not UTF-8, and is read as Latin-1 (Windows-1252).",
                JaxoffWarning,
                1,
            )
        return "utf_8_sig" if best.encoding == "utf_8" else best.encoding

    def _sample(self) -> bytes:
        """The file's first part that is not plain ASCII, which would tell nothing.

        It ends with a whole character.
        """
        with open_bytes(self.path) as file:
            parts = iter(partial(file.read, _SAMPLE_BYTES), b"")
            sample = next((part for part in parts if not part.isascii() or b"\0" in part), b"")
        # At a multiple of 4 bytes: after an ASCII sign, or where there is none, before the start of
        # a UTF-8 character.
        places = range(len(sample) - 4, 0, -4)
        ends = chain(
            (at for at in places if sample[at - 1] < ord("<")),
            (at for at in places if sample[at] >= 0xC0),
        )
        return sample[: next(ends, None)] if len(sample) == _SAMPLE_BYTES else sample

    def _damaged_error(self, encoding: str) -> JaxoffError:
        return JaxoffError(
            f"{self.path} is mostly {encoding}, but has bytes that are not. It is damaged or cut "
            "off."
        )

    def _not_text_error(self) -> JaxoffError:
        return JaxoffError(
            f"{self.path} is not a text file in UTF-8, UTF-16, UTF-32 or Latin-1, or it has NUL "
            "bytes."
        )
