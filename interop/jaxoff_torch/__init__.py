"""Live PyTorch models in and out of jaxoff. This is the only package that imports torch."""

from jaxoff_torch.models import from_torch, to_torch

__all__ = ["from_torch", "to_torch"]
