"""How many devices serve each kind of parallelism.

JAX is imported late, since the command's flags need this.
"""

from dataclasses import dataclass
from typing import Any

from jaxoff.core.checks import check_choice
from jaxoff.core.errors import JaxoffError
from jaxoff.core.settings import Settings, setting

AXES = ("pipeline", "data", "tensor")


@dataclass(frozen=True, kw_only=True)
class Parallel(Settings):
    """The devices that share a job.

    It changes only the order of float sums. `Parallel()` is one device.
    """

    panel = "Devices"
    flag_pattern = "--{}-parallel"

    data: int = setting(
        1, "Devices that share each batch, by samples or else by runs of tokens.", 1
    )
    tensor: int = setting(1, "Devices that share each layer.", 1)
    pipeline: int = setting(
        1, "Stages, each with a run of blocks and with devices in every process.", 1
    )

    @property
    def devices(self) -> int:
        return self.data * self.tensor * self.pipeline

    @property
    def mesh(self) -> Any:
        """A `jax.sharding.Mesh` with the axes pipeline, data and tensor.

        Neighbouring devices share a layer.
        """
        import jax
        import numpy as np

        processes = jax.process_count()
        if self.devices > jax.device_count():
            raise JaxoffError(
                f"{self} takes {self.devices} devices, and JAX finds {jax.device_count()}."
            )
        if self.data * self.tensor % processes:
            raise JaxoffError(
                f"{self} does not fit {processes} processes: data x tensor must be a multiple of "
                f"{processes}, since every process has devices in every pipeline stage."
            )
        own = (
            jax.local_devices(process)[: self.devices // processes] for process in range(processes)
        )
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
        used = (
            f"{axis}={self.size(axis)}"
            for axis in ("data", "tensor", "pipeline")
            if self.size(axis) > 1
        )
        return f"Parallel({', '.join(used)})"
