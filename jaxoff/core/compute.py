"""How to compute: the one value from which the precision and the kernels follow."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

_FIRST_WITH_BF16 = (8, 0)  # Ampere
_MOST_BITS = 5.5  # on average. On finer grids, bf16's own error would count
_LEAST_WIDTH = 256  # smaller matmuls gain nothing


@dataclass(frozen=True)
class Compute:
    """Activations and sums are always float32."""

    platform: str = "cpu"
    precision: str = "float32"  # or "bfloat16": of the matmuls' operands
    generation: tuple[int, ...] | None = None  # of an NVIDIA card: its compute capability

    @classmethod
    def for_platform(cls, platform: str, generation: tuple[int, ...] | None = None) -> "Compute":
        """bf16 on an accelerator that has it, and else float32, unless
        `jax.default_matmul_precision` says which.
        """
        asked = jax.default_matmul_precision.value
        usual = platform != "cpu" and (generation or _FIRST_WITH_BF16) >= _FIRST_WITH_BF16
        bf16 = usual if asked in (None, "default") else asked == "bfloat16"
        return cls(platform, "bfloat16" if bf16 else "float32", generation)

    @classmethod
    def for_device(cls, device: Any) -> "Compute":
        nvidia = re.fullmatch(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
        return cls.for_platform(
            device.platform, tuple(map(int, nvidia.groups())) if nvidia else None
        )

    def for_fitting(self, bits: float, width: int) -> "Compute":
        """bf16 also on a CPU that has instructions for it, where it takes half the time."""
        pays = self.on_cpu and bits <= _MOST_BITS and width >= _LEAST_WIDTH
        info = Path("/proc/cpuinfo")
        if (
            pays
            and jax.default_matmul_precision.value is None
            and info.exists()
            and "avx512_bf16" in info.read_text()
        ):
            return replace(self, precision="bfloat16")
        return self

    def for_sampling(self, width: int) -> "Compute":
        """Text that is drawn at random needs no more precision than the coarsest grid."""
        return self.for_fitting(_MOST_BITS, width)

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def has_cudnn(self) -> bool:
        """Its attention takes no float32, and compiles for older cards than it runs on."""
        return self.precision == "bfloat16" and (self.generation or (0,)) >= _FIRST_WITH_BF16

    @property
    def dtype(self) -> Any:
        return jnp.dtype(self.precision)

    @property
    def cache_dtype(self) -> Any:
        """Of the KV cache. A CPU attends in float32, and would convert all of it for each token."""
        return jnp.dtype("float32") if self.on_cpu else self.dtype


def on_target_platform(function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(compute, *arrays)` inside a caller's `jit`, where only the compiler knows the
    platform.
    """
    here = Compute.for_device(jax.local_devices()[0])  # an accelerator, if there is one
    cpu = partial(function, Compute.for_platform("cpu"))
    accelerator = partial(function, Compute.for_platform("gpu") if here.on_cpu else here)
    return jax.lax.platform_dependent(*arrays, cpu=cpu, default=accelerator)
