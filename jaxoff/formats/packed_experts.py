"""What transformers can load of a compressed-tensors model with routed experts. vLLM takes more."""

from jaxoff.formats.base import Grids
from jaxoff.models.architecture import Architecture


def transformers_obstacle(architecture: Architecture, grids: Grids) -> str | None:
    """Why it would not give the quantized model.

    It unpacks experts as it stacks them, all by one plain scheme.
    """
    kinds = {grids[layer] for layer in grids.keys() & architecture.chain.expert_layers}
    if architecture.chain.experts is None or not kinds:
        return None
    if not architecture.chain.experts.loads_apart:
        return f"it reads a {architecture.model_type} model's experts only as dense stacks"
    if len(kinds) > 1:
        return "it reads packed experts only if they all have one grid"
    (grid,) = kinds
    if not grid.symmetric:
        return "it reads packed experts only on a symmetric grid"
    if grid.kind == "nvfp4":
        return "it leaves out the upper level of the scales of NVFP4 experts"
    if grid.kind == "fp8" and grid.group_size:
        return "it reads FP8 experts only with one scale for each output"
    return "it does not round the activations of experts" if grid.activation_bits else None
