"""All that a quantization decides before its work starts, for `quantize` and `plan` alike."""

import warnings
from dataclasses import dataclass, replace
from functools import partial

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffWarning
from jaxoff.core.events import Note
from jaxoff.data.samples import Workload
from jaxoff.fitting.choices import Choices
from jaxoff.fitting.harms import batches_at_once
from jaxoff.fitting.method import Method
from jaxoff.fitting.own_text import place_writing
from jaxoff.formats.registry import warn_of_format
from jaxoff.formats.runtimes import split_fusion
from jaxoff.jobs.activation_scales import check_cache_scales
from jaxoff.jobs.tokenizer_room import place_with_openings, with_tokenizer
from jaxoff.jobs.tune import place_tuning
from jaxoff.jobs.weighing import solved_tables, weighed_samples
from jaxoff.models.params import Params, abstract_leaves, with_dense_shapes
from jaxoff.planning.layer_grids import grids_for, sets_gguf_types
from jaxoff.planning.types import type_choices
from jaxoff.planning.widths import choices_for
from jaxoff.planning.workloads import workload_of
from jaxoff.quant.grids.base import Grid
from jaxoff.runtime.run import Run


@dataclass(frozen=True)
class Job:
    grids: dict[str, Grid]  # provisional, where there are `choices`
    choices: Choices | None
    workload: Workload
    method: Method
    phases: dict[str, Run]  # each with its own placement
    writing_seconds: float

    @property
    def peaks(self) -> dict[str, int]:
        usages = {name: run.usage for name, run in self.phases.items()}
        journal = self.phases["blocks"].needs.disk
        return {
            "device": max(usage.device for usage in usages.values()),
            "host": max(usage.host for usage in usages.values()),
            # Only E2E-QP runs beside the whole journal of the blocks.
            "disk": max(
                usage.disk + phase.endswith("tuning") * journal for phase, usage in usages.items()
            ),
        }


def prepare(run: Run, params: Params, cfg: Config) -> Job:
    """Raises whatever can be known to fail."""
    grids = grids_for(params, cfg)
    workload = workload_of(run, params, cfg)
    if sets_gguf_types(cfg):
        choices = type_choices(params, grids, cfg)
    else:
        choices = choices_for(params, grids, cfg) if cfg.allocates else None
    grids = grids if choices is None else choices.provisional()
    if not sets_gguf_types(cfg) and (split := split_fusion(params.architecture, grids)):
        message = (
            f"The rules give {', '.join(split[:3])} different grids. vLLM fuses them, and needs "
            "one."
        )
        warnings.warn(message, JaxoffWarning, stacklevel=1)
    check_cache_scales(params.architecture, grids, cfg)
    warn_of_format(cfg.format, params.architecture, grids)
    method = Method(cfg.chosen_method, cfg.training)
    parallel = run.parallel.without_pipeline()
    if (
        method.batch_size(workload.count, workload.length) % parallel.data
        and workload.length % parallel.data
    ):
        run.notify(
            Note(
                f"Replicated: neither a batch's samples nor their tokens divide by {parallel.data}"
            )
        )
    run = run.replace(library_bytes=run.library_bytes + workload.nbytes)
    place = partial(_placed_job, params, cfg, grids, choices, workload, method)
    if workload.from_text or (workload.for_tuning and workload.for_tuning.from_text):
        return place(with_tokenizer(run))
    return place_with_openings(run, workload, place)


def _placed_job(
    params: Params,
    cfg: Config,
    grids: dict[str, Grid],
    choices: Choices | None,
    workload: Workload,
    method: Method,
    run: Run,
) -> Job:
    rows = method.batch_size(workload.count, workload.length)
    count = workload.count
    length = workload.length
    footprint = replace(
        run.footprint(with_dense_shapes(params), rows, length),
        parallel=run.parallel.without_pipeline(),
    )
    phases = {"blocks": run.place(footprint.quantization(grids, method, count))}
    writing_seconds = 0.0
    if workload.own:
        phases["writing"], *_, writing_seconds = place_writing(run, params, workload)
    if choices or solved_tables(params.architecture, grids, method):
        rows = cfg.training.rows
        weighed = weighed_samples(params.architecture, workload, choices)
        at_once = min(weighed, batches_at_once(rows, length) * rows)
        needs = replace(footprint, rows=rows).backward(at_once, tables_only=choices is None)
        # Of each layer's inputs, as in the solve.
        factoring = method.solves * phases["blocks"].needs.fitting
        phases["widths"] = run.place(replace(needs, working=max(needs.working, factoring)))
    if tuning := workload.for_tuning:
        phases["tuning"] = place_tuning(
            run, params.with_leaves(abstract_leaves(params, grids)), cfg, tuning
        )
        if tuning.own:
            phases["writing for tuning"], *_, seconds = place_writing(run, params, tuning)
            writing_seconds += seconds
    return Job(grids, choices, workload, method, phases, writing_seconds)
