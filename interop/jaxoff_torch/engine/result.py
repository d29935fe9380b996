"""What a job returns."""

import os
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import verify_contents
from jaxoff.core.report import Report
from jaxoff.formats.card import as_one_line, opening_of, write_paragraphs
from jaxoff.formats.destination import as_folder, check_destination, stage_files
from jaxoff.formats.json_files import write_json
from jaxoff.formats.record import write_record
from jaxoff.formats.tensor_files import SHARD_BYTES, write_shards
from jaxoff.models.assets import MODULES, published_name
from jaxoff.quant.qarray import QArray
from jaxoff_torch.engine.exporting import export_bytes, modules_of, stored_config, stored_tensors
from jaxoff_torch.engine.job import Job
from jaxoff_torch.engine.kernels import Kernels
from jaxoff_torch.engine.stock import check_loads
from jaxoff_torch.engine.streamed import Streamed
from jaxoff_torch.engine.weights import Supply


@dataclass(frozen=True, repr=False)
class Quantized:
    """A model that its own PyTorch code ran, with its quantized layers."""

    report: Report
    _job: Job
    _kernels: Kernels
    _checking_room: float
    _forget_journal: Callable[[], object]

    def __repr__(self) -> str:
        return repr(self.report)

    @property
    def layers(self) -> dict[str, QArray]:
        """By name, each [in, out]."""
        return {layer.name: self._kernels.of(layer) for layer in self._job.layers}

    def to_module(self, dtype: torch.dtype = torch.float32) -> Any:
        """A copy of the model in eval mode, whose layers are dense and have the quantized values.

        Only float32 holds those exactly.
        """
        model = self._job.model
        copies = {}
        with model.weights.supplied(Supply(None, 0, self._kernels)):
            for each in model.module.parameters():
                values = each.clone() if isinstance(each, Streamed) else each.detach().clone()
                own = dtype if values.is_floating_point() else values.dtype
                copies[id(each)] = torch.nn.Parameter(values.to("cpu", own), requires_grad=False)
        return deepcopy(model.module, copies).cpu()

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write a folder for `from_pretrained`, in the format of the job's `Config`. Returns it.

        The folder appears only once stock transformers has loaded it to these weights.
        """
        job = self._job
        model = job.model
        if not model.is_of_transformers:
            raise JaxoffError(
                f"A {model.class_name} is no model of transformers, so nothing would load its "
                "export. Use to_module(), or the packed kernels in `layers`."
            )
        folder = as_folder(path)
        check_destination(folder, model.assets.folders, overwrite, export_bytes(job))
        title = published_name(folder) or "model"
        with stage_files(folder) as staging:
            write_shards(staging, modules_of(job, stored_tensors(job, self._kernels)), SHARD_BYTES)
            write_json(staging / "config.json", stored_config(job))
            verify_contents(self._kernels.finished)
            model.assets.write(staging)
            check_loads(job, self._kernels, staging, self._checking_room)
            library = "sentence-transformers" if MODULES in model.assets.files else "transformers"
            opening = opening_of(model.assets, library, {}, title)
            closing = [f"```\n{self.loading_line(as_one_line(title))}\n```"]
            write_paragraphs(staging, opening, job.format, job.grids.values(), self.report, closing)
            write_record(staging, model.assets.name, self.report, job.format)
        self._forget_journal()
        return folder

    def loading_line(self, location: str) -> str:
        """The code that opens an export."""
        model = self._job.model
        if MODULES in model.assets.files:
            return f"SentenceTransformer({location!r})"
        return f"{model.class_name}.from_pretrained({location!r})"
