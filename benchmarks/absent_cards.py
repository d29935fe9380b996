"""NVIDIA cards that XLA can compile for where there is none. docs/benchmarks.md has the packages
that this takes.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import SingleDeviceSharding

from jaxoff.core.compute import Compute


@dataclass(frozen=True)
class AbsentCard:
    name: str
    generation: tuple[int, int]
    multiprocessors: int
    shared_kibibytes: int  # of each multiprocessor
    gibibytes: int
    gigabytes_per_second: int
    cache_mebibytes: int

    @property
    def compute(self) -> Compute:
        return Compute.for_platform("gpu", self.generation)

    @cached_property
    def _sharding(self) -> SingleDeviceSharding:
        """The fields are those of XLA's GpuDeviceInfoProto."""
        fields = {
            "core_count": self.multiprocessors,
            "device_memory_size": self.gibibytes * 2**30,
            "memory_bandwidth": self.gigabytes_per_second * 10**9,
            "l2_cache_size": self.cache_mebibytes * 2**20,
            "shared_memory_per_core": self.shared_kibibytes * 2**10,
            "shared_memory_per_block_optin": (self.shared_kibibytes - 1) * 2**10,
            "shared_memory_per_block": 48 * 2**10,
            "cuda_compute_capability": "{{major: {} minor: {}}}".format(*self.generation),
            "clock_rate_ghz": 1.5,
            "fpus_per_core": 64,
            "threads_per_warp": 32,
            "threads_per_block_limit": 2**10,
            "threads_per_core_limit": 2**11,
            "block_dim_limit_x": 2**31 - 1,
        }
        fields |= dict.fromkeys(("block_dim_limit_y", "block_dim_limit_z"), 2**16 - 1)
        fields |= dict.fromkeys(("registers_per_core_limit", "registers_per_block_limit"), 2**16)
        described = " ".join(f"{name}: {value}" for name, value in fields.items())
        target = (
            f'platform_name: "CUDA" device_description_str: "{self.name}" '
            f"dnn_version_info {{major: 9 minor: 12}} gpu_device_info {{{described}}}"
        )
        (device,) = topologies.get_topology_desc(
            platform="cuda", topology="1x1x1", target_config=target
        ).devices
        return SingleDeviceSharding(device)

    def lower(self, step: Any, *arguments: Any) -> Any:
        """`step` is jitted. Each of its arrays, or their shapes, is taken to be on the card."""

        def on_card(leaf: Any) -> Any:
            is_array = hasattr(leaf, "shape") and hasattr(leaf, "size")
            return (
                jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self._sharding)
                if is_array
                else leaf
            )

        return step.lower(*jax.tree.map(on_card, arguments))


CARDS = {
    card.name: card
    for card in (
        AbsentCard("T4", (7, 5), 40, 64, 15, 320, 4),
        AbsentCard("A100", (8, 0), 108, 164, 79, 2039, 40),
        AbsentCard("H100", (9, 0), 132, 228, 79, 3350, 50),
    )
}
