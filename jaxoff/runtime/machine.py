"""What a job finds before it plans: the devices, their arithmetic, the budgets and its listener."""

from dataclasses import dataclass, replace
from pathlib import Path

from jaxoff.core.cache_folders import work_root
from jaxoff.core.checks import check_kind
from jaxoff.core.compute import Compute
from jaxoff.core.config import Offload
from jaxoff.core.events import Listener, ignore
from jaxoff.core.parallel import Parallel
from jaxoff.models.params import Params
from jaxoff.parallel.choice import parallel_for
from jaxoff.parallel.submesh import working_device
from jaxoff.runtime.device import announce_device


@dataclass(frozen=True)
class Machine:
    """
    Attributes:
        elsewhere: it is an accelerator that is not at hand, so a job on it can only be planned.
        reserved_bytes: of the host's memory, for the samples and libraries that the job has loaded.
        may_load_tokenizer: the host has room for one, where only the model's own text needs it.
    """

    offload: Offload
    parallel: Parallel
    compute: Compute
    notify: Listener
    elsewhere: bool = False
    reserved_bytes: int = 0
    may_load_tokenizer: bool = True

    @classmethod
    def of(
        cls,
        params: Params,
        offload: Offload | None = None,
        parallel: Parallel | None = None,
        on_event: Listener | None = None,
        on_accelerator: bool = False,
    ) -> "Machine":
        """This machine. If it has no accelerator, `on_accelerator` asks for one that has."""
        check_kind("offload", offload, Offload, optional=True)
        offload = offload or Offload()
        notify = on_event or ignore
        compute = Compute.for_device(working_device())
        if on_accelerator and compute.on_cpu:
            gpu = Compute.for_platform("gpu")
            return cls(offload, parallel or Parallel(), gpu, notify, elsewhere=True)
        announce_device(notify)
        return cls(offload, parallel_for(params, parallel, notify), compute, notify)

    @property
    def root(self) -> Path:
        """The folder for journals and spill."""
        return work_root(self.offload.dir)

    def reserving(self, nbytes: int) -> "Machine":
        return replace(self, reserved_bytes=self.reserved_bytes + nbytes)
