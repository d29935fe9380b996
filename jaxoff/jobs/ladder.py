"""`quantize_ladder`: several sizes of a model, one after another, into one folder."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from jaxoff.core.cache_folders import work_root
from jaxoff.core.checks import check_kind
from jaxoff.core.config import Config, Offload
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener, Note, Task, ignore
from jaxoff.core.ladder import Ladder, Sizes, common_settings, configs_by_tag, listed
from jaxoff.core.parallel import Parallel
from jaxoff.core.plots import check_can_draw
from jaxoff.data.samples import Workload
from jaxoff.fitting.importance import measure_importance
from jaxoff.formats.base import Format
from jaxoff.formats.destination import as_folder, same_disk
from jaxoff.formats.exporting import split_bytes_of
from jaxoff.formats.importance import Importance
from jaxoff.formats.json_files import json_digest
from jaxoff.formats.ladder_folder import LadderFolder
from jaxoff.formats.registry import FORMATS
from jaxoff.formats.tensor_files import SHARD_BYTES
from jaxoff.jobs.arguments import as_params, machine_for
from jaxoff.jobs.plan import Plan, plan_job
from jaxoff.jobs.quantize import quantize_family
from jaxoff.models.params import Params
from jaxoff.planning.placing import place_phases
from jaxoff.planning.resolve import resolve
from jaxoff.planning.sharing import shared_bytes
from jaxoff.planning.workloads import ladder_workload
from jaxoff.runtime import folders
from jaxoff.runtime.budget import trim_heap
from jaxoff.runtime.identity import model_digest

_SOLVES_SHARE = 0.6  # of the time of blocks that are solved on one stream, beside their measuring


def quantize_ladder(
    params: Any,
    path: str | os.PathLike[str],
    cfg: Config | None = None,
    *,
    recipes: Iterable[str] = (),
    max_sizes: Iterable[str | int] = (),
    bits: Iterable[int] = (),
    average_bits: Iterable[float] = (),
    split_size: str | int | None = None,
    overwrite: bool = False,
    offload: Offload | None = None,
    parallel: Parallel | None = None,
    on_event: Listener | None = None,
) -> Ladder:
    """Write each size into the folder `path`, with one card for all.

    A size is a GGUF file, or with the format "mlx" a subfolder.

    The sizes share one calibration. The same call after a crash goes on where it stopped, and one
    with further sizes adds them.

    Args:
        cfg: all the settings but the size.
        recipes: llama.cpp's, such as "Q4_K_M".
        max_sizes: such as "700MB".
        bits: for "mlx": widths, each for all the layers of one size.
        average_bits: for "mlx": mean widths, each for a mix.
        split_size: as in `export`.
        overwrite: replace another model that is in the folder.
    """
    check_kind("cfg", cfg, Config, optional=True)
    cfg = (cfg or Config()).override(offload=offload, parallel=parallel, on_event=on_event)
    configs = configs_by_tag(cfg, Sizes(*map(listed, (recipes, max_sizes, bits, average_bits))))
    params = as_params(params, cfg)
    job = LadderJob.plan(params, configs, split_size)
    *_, ladder = job.run(params, as_folder(path), overwrite, cfg.on_event or ignore)
    return ladder


@dataclass(frozen=True)
class LadderJob:
    """`configs` and `plans` go by tag, from the smallest size on."""

    configs: Mapping[str, Config]
    plans: Mapping[str, Plan]
    format: Format
    workload: Workload
    split_bytes: int

    @classmethod
    def plan(
        cls,
        params: Params,
        configs: Mapping[str, Config],
        split_size: str | int | None = None,
        workload: Workload | None = None,
        accelerator: bool = False,
    ) -> "LadderJob":
        """It needs only shapes, and raises whatever any of the sizes would."""
        chosen = FORMATS[next(iter(configs.values())).format]
        split_bytes = split_bytes_of(chosen, split_size) or SHARD_BYTES
        check_can_draw(None)
        # Plain rounding reads samples only to meet a max_size.
        reading = max(configs.values(), key=lambda cfg: cfg.allocates)
        machine = machine_for(params, replace(reading, on_event=None), accelerator)
        workload = workload or ladder_workload(machine, params, reading)
        plans = {}
        for tag, cfg in configs.items():
            try:
                plans[tag] = plan_job(machine, params, cfg, workload)
            except JaxoffError as error:
                raise JaxoffError(f"{tag}: {error}") from error
        # The coarse sizes come first, since they measure in the faster arithmetic.
        tags = sorted(plans, key=lambda tag: plans[tag].output_bytes)
        ordered_configs = {tag: configs[tag] for tag in tags}
        ordered_plans = {tag: plans[tag] for tag in tags}
        return cls(ordered_configs, ordered_plans, chosen, workload, split_bytes)

    @property
    def seconds(self) -> float:
        """An estimate. Later sizes skip the tasks that the first has done for all."""
        first, *later = self.plans.values()
        return first.seconds + sum(map(_own_seconds, later))

    def work_bytes(self, params: Params, tags: Iterable[str]) -> int:
        """A bound on the work folder, while these sizes are made."""
        plans = [self.plans[tag] for tag in tags]
        if not plans:
            return 0
        one_stream = [plan.journal_bytes for plan in plans if plan.shares_solves]
        shared = shared_bytes(params.architecture, self.workload, one_stream)
        return shared + max(plan.disk_bytes for plan in plans)

    def run(
        self, params: Params, path: Path, overwrite: bool, notify: Listener
    ) -> Iterator[Ladder]:
        """What the folder holds, at first and after each size."""
        cfg = next(iter(self.configs.values()))
        digest = model_digest(params)
        settings = common_settings(cfg)
        given = self.workload.given.fingerprint if self.workload.given else None
        identity = json_digest([digest, params.assets.tokenizer_digest, settings, given])
        folder = LadderFolder(path, params, self.format, identity, settings)
        ladder = folder.read()
        finished = {size.tag for size in ladder.sizes}
        left = [tag for tag in self.configs if tag not in finished]
        self._check_room(params, folder, path, left, overwrite)
        if kept := [tag for tag in self.configs if tag in finished]:
            notify(Note(f"Finished already, in {path}: {', '.join(kept)}"))
        yield ladder
        for number, tag in enumerate(left, 1):
            notify(Note(f"Size {number} of {len(left)}: {tag}"))
            cfg = replace(self.configs[tag], on_event=notify)
            quantized = quantize_family(params, cfg, self.workload)
            importance = None
            if self.format.has_importance and not folder.has_importance:
                importance = self._importance(params, digest, cfg)
            folder.add(tag, quantized, importance, self.split_bytes)
            del quantized
            if tag != left[-1]:
                # Each type brings compiled code of its own, which adds up to gigabytes.
                jax.clear_caches()
                trim_heap()
            yield folder.read()

    def _check_room(
        self, params: Params, folder: LadderFolder, path: Path, tags: list[str], overwrite: bool
    ) -> None:
        root = work_root(next(iter(self.configs.values())).offload.dir)
        work = self.work_bytes(params, tags)
        needed = sum(self.plans[tag].output_bytes for tag in tags)
        if tags:
            needed += self.format.vision_bytes(params)
        if same_disk(root, path):
            needed += max(work - folders.bytes_in(root), 0)
        folder.check(overwrite, needed)
        folders.check_disk(root, work)

    def _importance(self, params: Params, digest: str, cfg: Config) -> Importance | None:
        if not self.workload.count:
            return None
        # The size's own job has announced the machine already.
        machine = machine_for(params, replace(cfg, on_event=None))
        machine = replace(machine, notify=cfg.on_event or ignore)
        spec = resolve(machine, params, cfg, self.workload)
        return measure_importance(params, digest, spec, place_phases(machine, params, spec))


def _own_seconds(plan: Plan) -> float:
    blocks = plan.task_seconds[Task.BLOCKS] * (_SOLVES_SHARE if plan.shares_solves else 1)
    return blocks + plan.task_seconds.get(Task.TUNING, 0)
