"""That stock transformers loads an export to the weights that were fitted.

Where the model would not fit the memory, it is loaded a piece at a time. Tensors that take no room
stand in for the rest.
"""

import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from compressed_tensors.compressors import decompress_module

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import read_mapped
from jaxoff.formats.registry import DENSE
from jaxoff.formats.source import Source
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.runtime.budget import trim_heap
from jaxoff_torch.engine.checkpoint import Conversion
from jaxoff_torch.engine.classes import parse_config
from jaxoff_torch.engine.exporting import Tensors, stored_config, stored_tensors
from jaxoff_torch.engine.failures import explaining, quietly
from jaxoff_torch.engine.job import Job
from jaxoff_torch.engine.kernels import Kernels
from jaxoff_torch.engine.weights import Supply
from jaxoff_torch.tensors import as_torch

_MOST_ERROR = 2**-7  # of a weight's norm. Rounding to bf16 makes a fifth of that.
_COMPARED_AT_ONCE = 2**22


def check_will_load(job: Job, room: float) -> None:
    """Before the work: with one layer of each kind, plainly rounded."""
    kernels = Kernels(job.model.weights, job.layers, job.grids)
    stored = stored_tensors(job, kernels)
    kinds: dict[object, Conversion] = {}
    for layer in job.layers:
        kind = re.sub(r"\d+", "", layer.role), job.grids[layer.name]
        kinds.setdefault(kind, job.model.checkpoint.conversions[layer.matrix.parameter])
    for piece in _pieces(job, dict.fromkeys(kinds.values()), room):
        loaded = _load_piece(job, stored, piece)
        _compare(job, kernels, loaded, piece)
        _compare_buffers(job, loaded)
        del loaded


def check_loads(job: Job, kernels: Kernels, folder: Path, room: float) -> None:
    """All of the export in `folder`."""
    stored = stored_tensors(job, kernels)
    pieces = list(_pieces(job, stored, room))
    if len(pieces) == 1:
        _compare(job, kernels, _load(job, folder), pieces[0])
        return
    written = Source.find(folder).tensors()
    read = {own: {name: LazyTensor.of(written[name]) for name in x} for own, x in stored.items()}
    for piece in pieces:
        _compare(job, kernels, _load_piece(job, read, piece), piece)
        trim_heap()


def _pieces(job: Job, conversions: Iterable[Conversion], room: float) -> Iterator[list[Conversion]]:
    shapes = job.model.checkpoint.shapes
    piece: list[Conversion] = []
    filled = 0
    for conversion in conversions:
        size = 4 * sum(math.prod(shapes[name]) for name in conversion.parameters)
        if piece and filled + size > room:
            yield piece
            piece = []
            filled = 0
        piece.append(conversion)
        filled += size
    yield piece


def _load_piece(job: Job, stored: Mapping[Conversion, Tensors], piece: Sequence[Conversion]) -> Any:
    shapes = job.model.checkpoint.shapes
    dtype = getattr(torch, job.model.dtype)
    has_packed_modules = job.format != DENSE.name and not job.unpacks_on_loading
    state: dict[str, torch.Tensor] = {}
    for conversion, tensors in stored.items():
        is_small = all(len(shapes[name]) < 2 for name in conversion.parameters)
        if conversion in piece or is_small:
            state |= {name: as_torch(read_mapped(x.make())) for name, x in tensors.items()}
        elif has_packed_modules and all(len(shapes[name]) == 2 for name in conversion.parameters):
            for name, each in tensors.items():
                zero = as_torch(np.zeros((), each.dtype))
                is_shape = name.endswith("weight_shape")
                state[name] = as_torch(each.make()) if is_shape else zero.expand(each.shape)
        else:
            zero = torch.zeros((), dtype=dtype)
            state |= {name: zero.expand(shapes[name]) for name in conversion.parameters}
    return _load(job, None, state_dict=state, dtype=dtype)


def _load(job: Job, folder: Path | None, **options: Any) -> Any:
    model_class = type(job.model.module)
    failure = f"{_remedy(job)} transformers fails on the export"
    # compressed-tensors has no switch for its bars.
    with explaining(failure), quietly(), redirect_stderr(io.StringIO()):
        config = parse_config(model_class, stored_config(job))
        return model_class.from_pretrained(folder, config=config, **options)


def _compare(job: Job, kernels: Kernels, loaded: Any, piece: Sequence[Conversion]) -> None:
    model = job.model
    with model.weights.supplied(Supply(None, 0, kernels)), torch.no_grad():
        for name in (name for conversion in piece for name in conversion.parameters):
            path, _, last = name.rpartition(".")
            with explaining(f"{_remedy(job)} transformers cannot unpack {name}"):
                owner = loaded.get_submodule(path)
                if last == "weight" and hasattr(owner, "weight_scale"):
                    decompress_module(owner)
                theirs = getattr(owner, last)
            if not _are_close(theirs, getattr(model.module.get_submodule(path), last)):
                raise JaxoffError(
                    f"{_remedy(job)} transformers loads other values for {name} than those of the "
                    "export."
                )


def _compare_buffers(job: Job, loaded: Any) -> None:
    """Those that are not stored, such as RoPE's frequencies, are made anew by each loader."""
    theirs = dict(loaded.named_buffers())
    for name, ours in job.model.module.named_buffers():
        is_derived = name not in job.model.checkpoint.conversions
        if is_derived and name in theirs and not _are_close(theirs[name], ours):
            raise JaxoffError(
                f"jaxoff would run this {job.model.class_name} with another {name} than "
                "transformers gives it, and so cannot quantize it."
            )


def _are_close(theirs: torch.Tensor, ours: torch.Tensor) -> bool:
    if theirs.shape != ours.shape:
        return False
    theirs, ours = torch.atleast_1d(theirs, ours)
    rows = max(_COMPARED_AT_ONCE * len(ours) // max(ours.numel(), 1), 1)
    for start in range(0, len(ours), rows):
        own = ours[start : start + rows].clone().cpu().float().nan_to_num(0, 1e4, -1e4)
        other = theirs[start : start + rows].float().nan_to_num(0, 1e4, -1e4)
        if not (other - own).norm() <= _MOST_ERROR * own.norm() + 1e-6:
            return False
    return True


def _remedy(job: Job) -> str:
    if job.format == DENSE.name:
        return f"jaxoff cannot export this {job.model.class_name}, since"
    return (
        f"This {job.model.class_name} cannot be packed on these grids. One symmetric integer grid "
        "for all layers may work, or else --format dense. The cause is that"
    )
