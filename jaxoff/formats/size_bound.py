"""`max_size` in an export. A job plans for it in one format, and an export may take another."""

from pathlib import Path

from jaxoff.core.errors import JaxoffError
from jaxoff.core.sizes import format_bytes, parse_bytes
from jaxoff.formats.base import Format
from jaxoff.models.params import Params


def check_max_size(staging: Path, params: Params, chosen: Format) -> None:
    """Raises if the weights in `staging` take more than the model was quantized for.

    A packed export that was read back has met its bound, and is now only converted. So is a model
    that is decoded into a format without codes: a job for such a format is refused in planning.
    """
    if params.report is None or params.assets.was_packed or not chosen.keeps_codes:
        return
    max_size = params.report.settings.get("max_size")
    if max_size is None:
        return
    size = chosen.weight_bytes(staging)
    if size > parse_bytes(max_size):
        raise JaxoffError(
            f"max_size is {format_bytes(parse_bytes(max_size))}, and the model takes {size:,} "
            f"bytes in the format {chosen.name!r}. Export it in the format that it was quantized "
            f"for, or quantize it again with the format {chosen.name!r}."
        )
