"""llama.cpp's Python package, which is an extra. It has the file's constants and the codebooks."""

from typing import Any

from jaxoff.core.errors import JaxoffError


def import_gguf() -> Any:
    try:
        import gguf
    except ImportError as error:
        raise JaxoffError(
            "The format 'gguf' and its codebooks need the package of that name. Install jaxoff's "
            "`gguf` extra."
        ) from error
    return gguf
