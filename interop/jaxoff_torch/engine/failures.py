"""A model's own code may fail in any way. The user gets one message with the cause."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers

from jaxoff.core.errors import JaxoffError

_MOST_CHARACTERS = 400


class ForeignError(JaxoffError):
    """Of code that is not jaxoff's."""


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    """`failure` is a clause that says what could not be done."""
    try:
        with explaining_memory():
            yield
    except JaxoffError:
        raise
    except Exception as error:
        raise ForeignError(f"{failure} ({type(error).__name__}: {_cause(error)}).") from error


@contextmanager
def explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        is_full = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (is_full or str(error).startswith("RESOURCE_EXHAUSTED")):
            raise
        raise JaxoffError(
            f"The memory ran out ({_cause(error)}). Give a smaller --device-memory or "
            "--host-memory, or shorter samples (--seq-len). With the same samples, a job goes on "
            "from its finished blocks."
        ) from error


def _cause(error: BaseException) -> str:
    return " ".join(str(error).split())[:_MOST_CHARACTERS]


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' bars and remarks, which are about steps that the user never took."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
