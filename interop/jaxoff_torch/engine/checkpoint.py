"""From a checkpoint's tensors to a model's parameters, by transformers' own conversions.

Many models rename, fuse, split or stack tensors as they load. Here that happens for one parameter
at a time, and only when it is needed.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import read_mapped, release
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff_torch.engine.failures import ForeignError, explaining
from jaxoff_torch.tensors import as_numpy, as_torch


class Matrix(NamedTuple):
    """A parameter, or one expert's part of a stack."""

    parameter: str
    expert: int | None = None


class Origin(NamedTuple):
    """Says that the rows `places` of a matrix are the rows `rows` of a stored tensor."""

    stored: str
    rows: np.ndarray
    places: np.ndarray


@dataclass(eq=False)
class Conversion:
    """Stored tensors, and the parameters that they become together.

    Attributes:
        converter: transformers', or None for one tensor that at most changes its name.
        sources: by a stored tensor's name, the converter's pattern that matches it.
    """

    first_parameter: str
    converter: WeightConverter | None
    sources: dict[str, str | None] = field(default_factory=dict)
    parameters: list[str] = field(default_factory=list)

    @property
    def regroups(self) -> bool:
        """Whether it joins or splits tensors."""
        return len(self.sources) != len(self.parameters)

    def run(self, model: Any, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.converter is None:
            return {self.first_parameter: read(next(iter(self.sources)))}
        converter = deepcopy(self.converter)
        for name, pattern in self.sources.items():
            converter.add_tensor(self.first_parameter, name, pattern, partial(read, name))
        with explaining(f"transformers cannot make {self.first_parameter} of the checkpoint"):
            made = converter.convert(self.first_parameter, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


class Checkpoint:
    """
    Attributes:
        tensors: by their stored names.
        conversions: by the name of a parameter or a buffer that has stored values.
        unused: the stored tensors for which the model has no place.
        changed: by parameter, the values that an adapter has given it.
    """

    def __init__(self, model: Any, tensors: Mapping[str, LazyTensor], holder: str) -> None:
        self._model = model
        self.shapes = {name: tuple(each.shape) for name, each in model.state_dict().items()}
        self.tensors = tensors
        self.conversions: dict[str, Conversion] = {}
        self.unused: list[str] = []
        self.changed: dict[str, np.ndarray] = {}
        # A stack's experts are asked for one after another.
        self._row_numbers = lru_cache(4)(self._number_rows)
        for conversion in self._sort_tensors():
            for name, made in conversion.run(model, self._shape_only).items():
                if name not in self.shapes:
                    continue
                if made.shape != self.shapes[name]:
                    raise JaxoffError(
                        f"{holder} has {name} as {tuple(made.shape)}, but its config asks for "
                        f"{self.shapes[name]}."
                    )
                conversion.parameters.append(name)
                self.conversions[name] = conversion

    def read(self, matrix: Matrix) -> np.ndarray:
        """A copy in memory, in the stored dtype."""
        name, expert = matrix
        conversion = self.conversions[name]
        if conversion.converter is None or name in self.changed:
            whole = self.as_stored(name)
            return read_mapped(whole if expert is None else whole[expert])
        origins = self.origins(matrix)
        if origins is None:
            made = conversion.run(self._model, lambda stored: as_torch(self._read_stored(stored)))
            return np.array(as_numpy(made[name] if expert is None else made[name][expert], name))
        rows = np.concatenate([self._read_stored(each.stored)[each.rows] for each in origins])
        rows = rows[np.argsort(np.concatenate([each.places for each in origins]))]
        return rows.reshape(self.shapes[name]) if expert is None else rows

    def read_rows(self, name: str, rows: np.ndarray) -> np.ndarray:
        """Of a table that `is_as_stored`, without reading the rest."""
        table = self.as_stored(name)
        read = np.stack([read_mapped(table[row]) for row in rows])
        release(table)
        return read

    def is_as_stored(self, name: str) -> bool:
        return self.conversions[name].converter is None

    def as_stored(self, name: str) -> np.ndarray:
        """Perhaps mapped. The parameter `is_as_stored`, or an adapter has changed it."""
        if name in self.changed:
            return self.changed[name]
        return np.asarray(self.tensors[next(iter(self.conversions[name].sources))].make())

    def moves_whole_rows(self, name: str) -> bool:
        """Whether each of the parameter's rows is a whole row of a stored matrix."""
        return self._row_numbers(self.conversions[name]) is not None

    def origins(self, matrix: Matrix) -> list[Origin] | None:
        """None unless its conversion `moves_whole_rows`."""
        conversion = self.conversions[matrix.parameter]
        by_parameter = self._row_numbers(conversion)
        if by_parameter is None:
            return None
        numbers = by_parameter[matrix.parameter]
        numbers = numbers.ravel() if matrix.expert is None else numbers[matrix.expert]
        names = list(conversion.sources)
        starts = self._first_rows(conversion)
        owners = np.searchsorted(starts, numbers, side="right") - 1
        origins = []
        for owner in np.unique(owners):
            (places,) = np.nonzero(owners == owner)
            origins.append(Origin(names[owner], numbers[places] - starts[owner], places))
        return origins

    def _number_rows(self, conversion: Conversion) -> dict[str, np.ndarray] | None:
        """For each row of each parameter, its number among all the rows of the stored tensors.

        The conversion tells that itself, when it is given matrices of one column of such numbers.
        """
        if any(len(self.tensors[name].shape) != 2 for name in conversion.sources):
            return None
        *starts, count = self._first_rows(conversion)
        firsts = dict(zip(conversion.sources, starts, strict=True))

        def numbered(name: str) -> torch.Tensor:
            rows = self.tensors[name].shape[0]
            return torch.arange(rows, dtype=torch.float64)[:, None] + firsts[name]

        try:
            made = conversion.run(self._model, numbered)
        except ForeignError:
            return None
        if any(made[name].shape != (*self.shapes[name][:-1], 1) for name in conversion.parameters):
            return None
        numbers = {name: made[name][..., 0].numpy() for name in conversion.parameters}
        all_numbers = np.sort(np.concatenate([each.ravel() for each in numbers.values()]))
        if not np.array_equal(all_numbers, np.arange(count)):
            return None
        return {name: each.astype(np.int64) for name, each in numbers.items()}

    def _first_rows(self, conversion: Conversion) -> np.ndarray:
        """The number of each stored tensor's first row, and then the count of all."""
        return np.cumsum([0, *(self.tensors[name].shape[0] for name in conversion.sources)])

    def _read_stored(self, name: str) -> np.ndarray:
        return read_mapped(np.asarray(self.tensors[name].make()))

    def _shape_only(self, name: str) -> torch.Tensor:
        return torch.empty(self.tensors[name].shape, device="meta")

    def _sort_tensors(self) -> list[Conversion]:
        """As transformers' loader does, before it reads anything."""
        transforms = []
        prefix = None
        if isinstance(self._model, transformers.PreTrainedModel):
            transforms = get_model_conversion_mapping(self._model)
            prefix = self._model.base_model_prefix
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        found: dict[str, Conversion] = {}
        for stored in sorted(self.tensors, key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, prefix, self.shapes)
            if name not in self.shapes and stored in self.shapes:
                name, pattern = stored, None
            if name in self.shapes:
                conversion = found.setdefault(name, Conversion(name, by_pattern.get(pattern)))
                conversion.sources[stored] = pattern
            else:
                self.unused.append(stored)
        return list(found.values())
