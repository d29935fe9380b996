"""The backward walk before the fitting, which chooses widths or types, and measures what the tables
are fitted to.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from jaxoff.algorithms.method import Method
from jaxoff.data.samples import Workload
from jaxoff.formats.gguf.blocks import ggml_type, grid_of_type
from jaxoff.formats.gguf.recipes import RELATIVE_ERRORS
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params
from jaxoff.planning.widths import Choices, choose_widths
from jaxoff.quant.grids.base import Grid
from jaxoff.runtime.fitting.harms import measure_harms
from jaxoff.runtime.fitting.tables import tables_in
from jaxoff.runtime.run import Run

_TOKENS_PER_CHANNEL = 6
_LEAST_TOKENS = 4096
_MOST_SAMPLES = 128


def solved_tables(
    architecture: Architecture, grids: Mapping[str, Grid], method: Method
) -> dict[str, Grid]:
    """Those that are fitted with data."""
    return (
        tables_in(architecture, grids)
        if method.name != "rtn" and architecture.predicts_tokens
        else {}
    )


def weighed_samples(architecture: Architecture, workload: Workload, choices: Choices | None) -> int:
    if choices and not choices.among_types:
        return min(workload.count, _MOST_SAMPLES)
    return min(
        workload.count,
        -(-max(_TOKENS_PER_CHANNEL * architecture.width, _LEAST_TOKENS) // workload.length),
    )


def weigh(
    run: Run,
    params: Params,
    grids: Mapping[str, Grid],
    choices: Choices | None,
    method: Method,
    workload: Workload,
) -> dict[str, np.ndarray]:
    """The chosen "columns" of `choices`, and under each of the `solved_tables` its moment."""
    architecture = params.architecture
    options = choices.options if choices else {}
    among_types = choices is not None and choices.among_types
    solved = solved_tables(architecture, grids, method)
    # For a layer, one type is measured. The others differ from it by much the same factors in every
    # layer.
    estimated = options.keys() & architecture.layers if among_types else ()
    walk = partial(
        measure_harms,
        params=params,
        options=dict(options) | dict.fromkeys(estimated, (grid_of_type("Q4_0"),)),
        tables=tables_in(architecture, grids) if among_types else solved,
        method=method,
        most_samples=weighed_samples(architecture, workload, choices),
    )
    harms, moments = run.walk(walk)
    moments = {name: moments[name] for name in solved if np.isfinite(moments[name]).all()}
    if choices is None:
        return moments
    for layer in estimated:
        harms[layer] = harms[layer] * [
            RELATIVE_ERRORS[str(ggml_type(grid))] for grid in options[layer]
        ]
    return moments | {"columns": choose_widths(params, choices, harms, method)}
