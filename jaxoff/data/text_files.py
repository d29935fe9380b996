"""From a file's bytes to its lines of text."""

import gzip
import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.data.limits import Limits

_SAMPLE_BYTES = 2**15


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
                raise JaxoffError(
                    f"{self.path} is mostly {self._encoding.removesuffix('-sig').upper()}, but has "
                    "bytes that are not. It is damaged or cut off."
                ) from error

    @cached_property
    def _encoding(self) -> str:
        sample = self._sample()
        if _is_mostly_utf8(sample):
            return "utf-8-sig"
        import chardet  # Its tables take a while to load, and few files need them.

        guess = chardet.detect_all(sample, ignore_threshold=True)[0]["encoding"] or ""
        if guess.lower().startswith(("utf-16", "utf-32")):
            return guess
        if b"\0" in sample:
            raise self._not_text_error()
        # Code pages cannot be told apart for certain, so only the most common one is read.
        if guess and sample.decode(guess, "replace") == sample.decode("cp1252", "replace"):
            message = f"{self.path} is not UTF-8, and is read as Latin-1 (Windows-1252)."
            warnings.warn(message, JaxoffWarning, stacklevel=1)
            return "windows-1252"
        raise JaxoffError(
            f"{self.path} is not UTF-8. It seems to be in {guess or 'another encoding'}. Save it "
            f"as UTF-8, for example with: iconv -f {guess or 'ENCODING'} -t UTF-8"
        )

    def _sample(self) -> bytes:
        """The file's first lines that are not plain ASCII, which would tell nothing."""
        sample = bytearray()
        with open_bytes(self.path) as file:
            for line in iter(partial(file.readline, _SAMPLE_BYTES), b""):
                if not line.isascii() or b"\0" in line:
                    sample += line
                if len(sample) >= _SAMPLE_BYTES:
                    break
        return bytes(sample[:_SAMPLE_BYTES])

    def _not_text_error(self) -> JaxoffError:
        return JaxoffError(
            f"{self.path} is not a text file in UTF-8, UTF-16, UTF-32 or Latin-1, or it has NUL "
            "bytes."
        )


def _is_mostly_utf8(sample: bytes) -> bool:
    """A damaged file counts, so that it is refused as such and not read in another encoding."""
    valid = sample.decode("utf-8", "ignore").encode()
    beyond_ascii = len(valid) - len(valid.decode("ascii", "ignore"))
    return b"\0" not in sample and beyond_ascii >= 2 * (len(sample) - len(valid))
