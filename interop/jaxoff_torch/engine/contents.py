"""What `jaxoff inspect` shows of a `TorchModel`."""

import jax

from jaxoff.core.display import Contents
from jaxoff_torch.engine.layers import find_layers
from jaxoff_torch.engine.model import TorchModel


def contents_of(model: TorchModel) -> Contents:
    """The tensors have their stored names and axes."""
    leaves = {
        name: model.packed[name].T
        if name in model.packed
        else jax.ShapeDtypeStruct(x.shape, x.dtype)
        for name, x in model.checkpoint.tensors.items()
    }
    layers, _ = find_layers(model)
    return Contents(
        model_type=model.config["model_type"],
        blocks=len({layer.block for layer in layers}),
        leaves=leaves,
        grids={name.removesuffix(".weight"): each.grid for name, each in model.packed.items()},
        nbytes=model.nbytes,
        report=model.report,
    )
