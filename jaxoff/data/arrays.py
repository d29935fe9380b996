"""Samples for a user's own model: any arrays with a leading axis of samples."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.data.samples import Samples


@dataclass(frozen=True)
class ArraySamples(Samples):
    structure: Any = None  # of the pytree whose leaves are the columns

    @classmethod
    def from_data(cls, data: Any, count: Any, seed: int) -> "ArraySamples":
        leaves, structure = jax.tree.flatten(data)
        if (
            len({np.shape(leaf)[:1] for leaf in leaves}) != 1
            or not all(np.ndim(x) and len(x) for x in leaves)
            or isinstance(data, list)
        ):
            raise JaxoffError(
                f"data is a {type(data).__name__}; a model of your own needs its first stage's "
                "inputs: an array, or a tuple or dict of arrays, with a leading axis of samples."
            )
        columns = {str(index): np.asarray(leaf) for index, leaf in enumerate(leaves)}
        if not all(
            column.dtype.kind not in "OSU" and np.isfinite(column).all()
            for column in columns.values()
        ):
            raise JaxoffError("data holds NaN, infinity or what is no number.")
        narrowed = {
            name: x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)
            for name, x in columns.items()
        }
        samples = cls(narrowed, structure)
        return (
            samples
            if count == "auto"
            else samples[np.random.default_rng(seed).permutation(len(samples))[:count]]
        )

    @property
    def length(self) -> int:
        """A column may have no other axis than that of the samples."""
        return 1

    def batches(self, size: int) -> Iterator[dict[str, Any]]:
        """The last one is filled up with repeats, on which any model is finite."""
        for start in range(0, len(self), size):
            rows = np.arange(start, start + size)
            value = jax.tree.unflatten(self.structure, self[rows % len(self)].columns.values())
            yield {"value": value, "mask": rows < len(self)}
