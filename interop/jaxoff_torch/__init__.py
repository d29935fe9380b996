"""PyTorch models in and out of jaxoff. This is the only package that imports torch.

`load` needs no JAX, so the functions that do are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxoff_torch.loading import load

if TYPE_CHECKING:
    from jaxoff_torch.models import from_torch, to_torch
    from jaxoff_torch.quantizing import quantize

__all__ = ["from_torch", "load", "quantize", "to_torch"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jaxoff_torch' has no attribute {name!r}")
    home = "quantizing" if name == "quantize" else "models"
    return getattr(import_module(f"jaxoff_torch.{home}"), name)
