"""The formats by name, and what "auto" means.

A format is a module or a package here that is named as it is, and a line in `FORMAT_NAMES`.
"""

import warnings
from collections.abc import Collection, Iterable

from jaxoff.core.checks import check_choice
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.plugins import classes_of
from jaxoff.core.recipes import FORMAT_NAMES, MIX_FORMATS
from jaxoff.formats.base import Format, Grids
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import flatten
from jaxoff.models.params import Params, grids_of, model_dtype
from jaxoff.quant.grids.integer import IntGrid


def _load_format(name: str) -> Format:
    module = f"{__package__}.{name.replace('-', '_')}"
    return classes_of(module, "name")[name]()


FORMATS = {name: _load_format(name) for name in FORMAT_NAMES}
DENSE = FORMATS["dense"]


def meant_format(name: str, params: Params) -> str:
    """A mix means the format that it is of, also where other formats hold its grids.

    A model that was read with a packed embedding or head means the format that packs those.
    """
    # `grids_of` comes first, since it refuses anything but `Params`.
    grids = grids_of(params)
    if not grids or name != "auto":
        return name
    if params.assets.was_packed and not grids.keys() <= params.chain.layers:
        holders = (choose_format(name, params.architecture, grids), *FORMATS.values())
        return next(each.name for each in holders if each.holds_tables and each.keeps_codes)
    if params.report is not None:
        return MIX_FORMATS.get(str(params.report.settings.get("recipe")), name)
    return name


def choose_format(
    name: str, architecture: Architecture, grids: Grids | None = None, kinds: Collection[str] = ()
) -> Format:
    """For "auto" it is the first format that suits the grids, and otherwise "dense".

    Before there are `grids`, it goes by their `kinds`, and hopes for the best.
    """
    check_choice("format", name, ["auto", *FORMATS])
    if name != "auto":
        return FORMATS[name]
    if grids is not None:
        if not grids:
            return DENSE
        kinds = {grid.kind for grid in grids.values()}
    for each in FORMATS.values():
        if each.is_default_for(architecture, set(kinds), grids or {}):
            return each
    return DENSE


def checked_format(name: str, params: Params, grids: Grids) -> Format:
    """The format of an export. Raises unless the model may be written in it."""
    chosen = holding_format(name, params, grids)
    if refusal := auto_refusal(name, params, grids):
        raise JaxoffError(refusal)
    return chosen


def holding_format(name: str, params: Params, grids: Grids) -> Format:
    """The chosen format. Raises unless it holds the model on these grids."""
    architecture = params.architecture
    chosen = choose_format(name, architecture, grids)
    if name == "auto" and chosen is DENSE and any(grid.activation_bits for grid in grids.values()):
        remedy = "use the format 'dense' for the weights alone"
        if served := [each for each in formats_for(architecture) if each.holds_activations]:
            remedy += f", or {listed_formats(served)} for vLLM"
        raise JaxoffError(
            f"No format holds a {architecture.model_type} model's quantized activations for "
            f"transformers. Leave out activation_bits, or {remedy}."
        )
    params.assets.check()
    if others := chosen.foreign_kinds({grid.kind for grid in grids.values()}):
        raise JaxoffError(
            f"The format {chosen.name!r} cannot hold the grid {min(others)!r}. Use the format "
            "'auto'."
        )
    if not chosen.holds_tables and not grids.keys() <= architecture.chain.layers:
        holders = [each for each in formats_for(architecture) if each.holds_tables]
        raise JaxoffError(
            f"The format {chosen.name!r} cannot hold a quantized embedding or head. Use the "
            f"format {listed_formats(holders)}, or leave out embedding_bits."
        )
    further = grids.keys() & architecture.chain.further_tables
    if further and chosen.keeps_codes and not chosen.packs_tables:
        holders = [each for each in formats_for(architecture) if each.packs_tables]
        raise JaxoffError(
            f"The format {chosen.name!r} cannot hold {min(further)} quantized. Use the format "
            f"{listed_formats(holders)} or 'dense'."
        )
    chosen.check_model(params, grids)
    return chosen


def formats_for(architecture: Architecture) -> list[Format]:
    """The formats that hold this family on some grid."""
    return [each for each in FORMATS.values() if each.holds(architecture)]


def listed_formats(formats: Iterable[Format]) -> str:
    return " or ".join(repr(each.name) for each in formats)


def auto_refusal(name: str, params: Params, grids: Grids) -> str | None:
    """Why "auto" writes no export of a quantized model, with the formats that would.

    A dense export has float32 kernels, so it is larger than any source but a dense float32 one.
    The formats that pack such a model are each for other runtimes, among which the user chooses.
    """
    architecture = params.architecture
    if name != "auto" or not grids or choose_format(name, architecture, grids) is not DENSE:
        return None
    reasons = (each.why_passed_over(architecture, grids) for each in FORMATS.values())
    reason = next(filter(None, reasons), None)
    is_float32 = model_dtype(architecture, flatten(params)) == "float32"
    if reason is None and is_float32 and not params.assets.was_packed:
        return None
    reason = reason or f"it loads a {architecture.model_type} model on these grids only dense"
    return (
        f"The format 'auto' is for transformers, and {reason}. {way_to_pack(architecture, grids)} "
        "--format dense gives transformers the weights in float32, in a file that is no smaller "
        "than the source."
    )


def way_to_pack(architecture: Architecture, grids: Grids) -> str:
    """A sentence that names the formats in which fewer bits make this model smaller."""
    packing = [each for each in formats_for(architecture) if each.packs(architecture)]
    suitable = [each for each in packing if _takes(each, architecture, grids)]
    if suitable:
        return f"To pack it, use {' or '.join(f'--format {each.name}' for each in suitable)}."
    others = [each for each in packing if not each.foreign_kinds({IntGrid.kind})]
    if others:
        return f"No format packs it on these grids. On others, {listed_formats(others)} does."
    return "No format packs it."


def _takes(chosen: Format, architecture: Architecture, grids: Grids) -> bool:
    if chosen.foreign_kinds({grid.kind for grid in grids.values()}):
        return False
    if not chosen.holds_tables and not grids.keys() <= architecture.chain.layers:
        return False
    return chosen.passes_check(architecture, grids)


def warn_of_format(name: str, architecture: Architecture, grids: Grids) -> None:
    """Says what to beware of in a named format."""
    if name != "auto" and (message := FORMATS[name].loading_fault(architecture, grids)):
        # It always comes from this line, so that a job and its export warn once.
        warnings.warn(message, JaxoffWarning, stacklevel=1)
