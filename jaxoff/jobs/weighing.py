"""The backward walk before the fitting, which chooses widths or types, and measures what the tables
are fitted to.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from jaxoff.data.samples import Workload
from jaxoff.fitting.choices import Choices
from jaxoff.fitting.harms import measure_harms
from jaxoff.fitting.method import Method
from jaxoff.fitting.problems.tables import tables_in
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params
from jaxoff.quant.grids.base import Grid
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
    if choices and not choices.proxy:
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
    proxy = choices.proxy if choices else None
    solved = solved_tables(architecture, grids, method)
    estimated = dict.fromkeys(proxy.ratios, (proxy.grid,)) if proxy else {}
    walk = partial(
        measure_harms,
        params=params,
        options=dict(options) | estimated,
        tables=tables_in(architecture, grids) if proxy else solved,
        method=method,
        most_samples=weighed_samples(architecture, workload, choices),
    )
    harms, moments = run.walk(walk)
    moments = {name: moments[name] for name in solved if np.isfinite(moments[name]).all()}
    if choices is None:
        return moments
    if proxy:
        harms |= {layer: harms[layer] * ratios for layer, ratios in proxy.ratios.items()}
    return moments | {"columns": choices.least_harmful(harms, method.solves)}
