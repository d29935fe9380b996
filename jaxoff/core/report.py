"""The figures of the run that made a quantized model."""

import os
import statistics
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from typing import Any

import jaxoff
from jaxoff.core import plots
from jaxoff.core.config import recipe_of
from jaxoff.core.display import Summarized, text_table
from jaxoff.core.events import BlockFitted, Tuned
from jaxoff.core.sizes import format_bytes, format_seconds


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Summarized):
    """
    Attributes:
        settings: as the user gave them.
        spec: what those stood for in this run, with no "auto" left.
        versions: of the libraries, and under "arithmetic" the matmuls' precision and platform.
        calibration: counts of samples and tokens, and a hash. Never the data, since people publish
            this.
        bits_per_weight: over the quantized layers, with their scales and zero points.
        memory: the planned peaks of "device", "host" and "disk", in bytes.
        task_seconds: how long each task took, in the run that finished the job.
        held_out_kl: from the source model, in nats per token, on the held-out tokens whose context
            no training sample has.
    """

    settings: dict[str, Any]
    versions: dict[str, str]
    calibration: dict[str, Any] | None
    blocks: tuple[BlockFitted, ...]
    bytes_before: int
    bytes_after: int
    bits_per_weight: float
    held_out_kl: float | None
    seconds: float
    tuned: Tuned | None = None
    memory: dict[str, int] = field(default_factory=dict)
    spec: dict[str, Any] = field(default_factory=dict)
    task_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def recipe(self) -> str | None:
        return recipe_of(self.settings)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of each block's loss, each layer's error and width, and memory by
        tier.

        It is also saved to `path`, in the format of its suffix.
        """
        return plots.draw(self.blocks, self.memory, path)

    def to_json(self) -> dict[str, Any]:
        return {"recipe": self.recipe} | asdict(self)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Report":
        blocks = tuple(BlockFitted(**block) for block in record["blocks"])
        stored = {name: value for name, value in record.items() if name != "recipe"}
        return replace(
            cls(**stored),
            blocks=blocks,
            tuned=Tuned(**record["tuned"]) if record.get("tuned") else None,
        )

    def summary(self) -> dict[str, str]:
        named = {}
        if self.recipe is not None:
            named["recipe"] = self.recipe
        return named | {
            "size": f"{format_bytes(self.bytes_before)} -> {format_bytes(self.bytes_after)} packed",
            "bits per weight": f"{self.bits_per_weight:.2f} in the quantized layers",
            "held-out KL": "not measured"
            if self.held_out_kl is None
            else f"{self.held_out_kl:.3g} nats per token",
            **self._routing(),
            "time": format_seconds(self.seconds),
        }

    def describe(self) -> list[str]:
        """A line for each block, and then the method and the summary."""
        steps = [str(step) for step in (*self.blocks, self.tuned) if step]
        return [*steps, "", text_table({"method": self.settings["method"]} | self.summary())]

    def _routing(self) -> dict[str, str]:
        if not (blocks := [block.routing for block in self.blocks if block.routing]):
            return {}
        tokens = [count for block in blocks for count in block["tokens"]]
        rerouted = statistics.mean(block["rerouted"] for block in blocks)
        return {
            "tokens an expert": (
                f"{min(tokens)} to {max(tokens)}, median {statistics.median_low(tokens)}"
            ),
            "rerouted": f"{rerouted:.1%} of the routers' choices, on held-out tokens",
        }


def library_versions() -> dict[str, str]:
    return {"jaxoff": jaxoff.__version__} | {
        name: version(name) for name in ("jax", "flax", "optax", "numpy")
    }


def bits_per_weight(packed: Collection[Any]) -> float:
    return 8 * sum(leaf.nbytes for leaf in packed) / sum(leaf.size for leaf in packed)
