"""Reading a compressed-tensors config. It needs no JAX, since `jaxoff_torch.load` shares it."""

import re
from collections.abc import Mapping
from typing import Any

from jaxoff.core.errors import JaxoffError

TOKEN_ACTIVATIONS = {
    "type": "int",
    "num_bits": 8,
    "symmetric": True,
    "strategy": "token",
    "dynamic": True,
}
# It tells our FP8 exports from the checkpoints that are published so, which count as full
# precision.
FITTED_HERE = {"observer": "jaxoff"}


def group_of(config: Mapping[str, Any], layer: str) -> Mapping[str, Any]:
    if config.get("transform_config"):
        raise JaxoffError("The checkpoint uses transform_config, which is not supported.")

    def precedence(target: str) -> int | None:
        if target.startswith("re:"):
            return 1 if re.match(target.removeprefix("re:"), layer) else None
        return {layer: 0, "Linear": 2}.get(target)

    matches = [
        (rank, group)
        for group in config["config_groups"].values()
        for rank in map(precedence, group["targets"])
        if rank is not None
    ]
    if not matches:
        raise JaxoffError(
            f"{layer} is quantized, but no group of the quantization_config names it."
        )
    return min(matches, key=lambda match: match[0])[1]


def integer_settings(group: Mapping[str, Any]) -> tuple[Any, Any, Any, int | None]:
    """The bits, group size and symmetry as the config has them, and the activations' bits."""
    weights = group["weights"]
    inputs = group.get("input_activations")
    others = {
        "float weights (FP8 or FP4)": weights.get("type", "int") != "int",
        "input_activations of another kind": inputs
        and not TOKEN_ACTIVATIONS.items() <= inputs.items(),
        "output_activations": group.get("output_activations"),
    }
    if used := [name for name, is_used in others.items() if is_used]:
        raise JaxoffError(
            f"The checkpoint uses {used[0]}; only integer weights are supported, alone or with "
            "dynamic int8 activations per token."
        )
    group_size = None if weights.get("group_size") in (None, -1) else weights["group_size"]
    return weights["num_bits"], group_size, weights.get("symmetric", True), 8 if inputs else None


def was_run_by_torch(record: Mapping[str, Any]) -> bool:
    """Whether the export with this `jaxoff.json` was fitted through the model's own code."""
    report = record.get("report")
    settings = report.get("settings") if isinstance(report, Mapping) else None
    return isinstance(settings, Mapping) and settings.get("engine") == "torch"
