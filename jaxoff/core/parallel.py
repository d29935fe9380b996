"""How many devices serve each kind of parallelism. JAX is imported late, since the command's flags need this."""

from dataclasses import dataclass
from typing import Any

from jaxoff.core.checks import check_choice, check_integer
from jaxoff.core.errors import JaxoffError

AXES = ("pipeline", "data", "tensor")


@dataclass(frozen=True, kw_only=True)
class Parallel:
    """The devices that share a job. It changes only the order of float sums. `Parallel()` is one device.

    Attributes:
        data: each takes a part of every batch: whole samples, or runs of tokens if the batch has too few.
        tensor: each holds a part of every layer.
        pipeline: each holds a run of blocks. Every process has devices in every stage.
    """

    data: int = 1
    tensor: int = 1
    pipeline: int = 1

    def __post_init__(self) -> None:
        for axis in AXES:
            check_integer(axis, getattr(self, axis), 1)
            object.__setattr__(self, axis, int(getattr(self, axis)))

    @property
    def devices(self) -> int:
        return self.data * self.tensor * self.pipeline

    @property
    def mesh(self) -> Any:
        """A `jax.sharding.Mesh` with the axes pipeline, data and tensor. Neighbouring devices share a layer."""
        import jax
        import numpy as np

        processes = jax.process_count()
        if self.devices > jax.device_count():
            raise JaxoffError(f"{self} takes {self.devices} devices, and JAX finds {jax.device_count()}.")
        if self.data * self.tensor % processes:
            raise JaxoffError(
                f"{self} does not fit {processes} processes: data x tensor must be a multiple of {processes}, "
                "since every process has devices in every pipeline stage."
            )
        own = (jax.local_devices(process)[: self.devices // processes] for process in range(processes))
        grid = np.concatenate([np.reshape(devices, (self.pipeline, -1)) for devices in own], axis=1)
        return jax.sharding.Mesh(grid.reshape(self.pipeline, self.data, self.tensor), AXES)

    def size(self, axis: str) -> int:
        check_choice("axis", axis, AXES)
        return getattr(self, axis)

    def rank(self, axis: str) -> int:
        """Where this process's first device is along the axis."""
        import numpy as np

        if self.size(axis) == 1:
            return 0
        mesh = self.mesh
        return int(np.argwhere(mesh.devices == mesh.local_devices[0])[0, AXES.index(axis)])

    def without_pipeline(self) -> "Parallel":
        """The same devices, for work that goes block after block."""
        return Parallel(data=self.data * self.pipeline, tensor=self.tensor)

    def __str__(self) -> str:
        used = (f"{axis}={self.size(axis)}" for axis in ("data", "tensor", "pipeline") if self.size(axis) > 1)
        return f"Parallel({', '.join(used)})"


def checked_parallel(given: Any) -> Parallel | None:
    if not isinstance(given, Parallel | None):
        raise JaxoffError(f"parallel is {given!r}; expected a jaxoff.Parallel.")
    return given
