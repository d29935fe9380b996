"""`quantize`: resolve the settings, place the work, and fit."""

import math
import time
import warnings
from dataclasses import replace
from typing import Any, TypeVar

from jaxoff.core.checks import check_kind
from jaxoff.core.clock import JobClock
from jaxoff.core.config import Config, Offload
from jaxoff.core.effort import LEAST_FINE_BITS
from jaxoff.core.errors import JaxoffWarning
from jaxoff.core.events import Listener, Note, ignore
from jaxoff.core.parallel import Parallel
from jaxoff.core.sizes import format_seconds
from jaxoff.data.samples import Workload
from jaxoff.fitting.fit import fit
from jaxoff.fitting.spec import Spec
from jaxoff.formats.registry import auto_refusal
from jaxoff.jobs.arguments import as_params, is_under_transformation, machine_for
from jaxoff.jobs.fake_quant import quantize_traced
from jaxoff.jobs.quantize_custom import quantize_custom
from jaxoff.models.custom.reports import attach_report
from jaxoff.models.families.gpt2 import is_flax_gpt2, with_flipped_kernels
from jaxoff.models.names import flatten, kernel_of, refill
from jaxoff.models.params import Params
from jaxoff.planning.durations import job_legs
from jaxoff.planning.kernel_choice import is_custom_model
from jaxoff.planning.placing import place_phases
from jaxoff.planning.resolve import resolve
from jaxoff.quant.qarray import is_quantized

Tree = TypeVar("Tree")
_LONG_SECONDS = 3600
_ENOUGH_FOR_ONE_STREAM = 2048  # tokens. It fits no targets, and so overfits far less.


def quantize(
    params: Tree,
    cfg: Config | None = None,
    *,
    offload: Offload | None = None,
    parallel: Parallel | None = None,
    on_event: Listener | None = None,
) -> Tree:
    """The same tree, with a `QArray` for each kernel of the blocks. `params` is never changed.

    `params` is `Params`; or a dict or `nnx.State` of the model that `cfg.model` names; or any
    pytree or NNX module, with its stages for `cfg.model` or with the method "rtn", which alone
    works under `jit` and `vmap`. Finished blocks go to a journal, so the same call after a crash
    goes on where it stopped. The keywords take the place of the fields of `cfg`.
    """
    check_kind("cfg", cfg, Config, optional=True)
    cfg = (cfg or Config()).override(offload=offload, parallel=parallel, on_event=on_event)
    if is_under_transformation(params):
        return quantize_traced(params, cfg)
    if is_custom_model(params, cfg):
        return quantize_custom(params, cfg)
    fitted: Any = quantize_family(as_params(params, cfg), cfg)
    if isinstance(params, Params):
        return fitted
    leaves = flatten(fitted)
    if is_flax_gpt2(flatten(params)):
        leaves = with_flipped_kernels(leaves)
    attach_report(filter(is_quantized, leaves.values()), fitted.report)
    return refill(params, leaves)


def quantize_family(params: Params, cfg: Config, workload: Workload | None = None) -> Params:
    """A caller that has read the data already passes its `workload`."""
    started = time.perf_counter()
    clock = JobClock(cfg.on_event or ignore)
    machine = machine_for(params, replace(cfg, on_event=clock))
    spec = resolve(machine, params, cfg, workload)
    phases = place_phases(machine, params, spec)
    if refusal := auto_refusal(cfg.format, params, spec.grids):
        # The result is still of use in memory, and `export` can be given another format.
        warnings.warn(f"export will need a format. {refusal}", JaxoffWarning, stacklevel=3)
    if not spec.method.only_rounds:
        widest = max(params.chain.shapes[kernel_of(layer)][0] for layer in params.chain.layers)
        warn_if_scarce(spec.workload.tokens, widest, spec.method.has_second_stream)
    if spec.workload.count:
        machine.notify(Note(f"Calibration: {spec.workload}"))
    legs = job_legs(params, spec, phases)
    clock.expect(legs)
    _warn_if_long(cfg, spec, sum(leg.seconds for leg in legs))
    fitted = fit(params, spec, phases, started)
    assert fitted.report is not None
    fitted.report = replace(fitted.report, task_seconds=dict(clock.seconds))
    return fitted


def _warn_if_long(cfg: Config, spec: Spec, seconds: float) -> None:
    if seconds <= _LONG_SECONDS:
        return
    message = f"This job will take roughly {format_seconds(seconds)}."
    if flag := _shortening_flag(cfg, spec):
        message += f" {flag} shortens it, and `jaxoff plan` says by how much."
    warnings.warn(message, JaxoffWarning, stacklevel=4)


def _shortening_flag(cfg: Config, spec: Spec) -> str | None:
    """An effort changes nothing that is given, so those settings come first."""
    if cfg.given_epochs:
        return "--e2e-epochs 0"
    if cfg.method == "block_ap":
        return "--method solve"
    if spec.method.only_rounds:
        return None
    is_fine = min(grid.bits for grid in spec.grids.values()) >= LEAST_FINE_BITS
    if cfg.effort == "best" or (cfg.effort == "normal" and (spec.method.trains or not is_fine)):
        return "--effort fast"
    return f"--samples {math.ceil(spec.workload.count / 2)}"


def warn_if_scarce(tokens: int, widest: int, has_second_stream: bool) -> None:
    """`widest` is the most inputs that a layer has."""
    least = 2 * widest
    if not has_second_stream:
        least = min(least, _ENOUGH_FOR_ONE_STREAM)
    if tokens < least:
        warnings.warn(
            f"There is too little calibration data: {tokens} tokens, for layers with up to "
            f"{widest} inputs. The result will be poorer than it could be. Give at least "
            f"{least} tokens.",
            JaxoffWarning,
            stacklevel=4,
        )
