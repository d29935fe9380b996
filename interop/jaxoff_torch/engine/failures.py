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
        yield
    except JaxoffError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:_MOST_CHARACTERS]
        is_full = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if is_full or cause.startswith("RESOURCE_EXHAUSTED"):
            raise JaxoffError(
                f"The memory ran out ({cause}). Give a smaller --device-memory or --host-memory, "
                "or shorter samples (--seq-len). With the same samples, a job goes on from its "
                "finished blocks."
            ) from error
        raise ForeignError(f"{failure} ({type(error).__name__}: {cause}).") from error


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
