"""Single tensors between PyTorch and NumPy, by DLPack, and state dicts from disk."""

import pickle
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch

from jaxoff.core.errors import JaxoffError


def as_numpy(tensor: torch.Tensor, name: str) -> np.ndarray:
    """A view of the tensor's memory if it is on the CPU, and otherwise a copy on the host."""
    if tensor.is_meta:
        raise JaxoffError(
            f"{name} is on the meta device and has no values. Use jaxoff.load on the checkpoint."
        )
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:  # NumPy's DLPack has no bf16, so the bits travel as integers
        return np.from_dlpack(tensor.view(torch.int16)).view(ml_dtypes.bfloat16)
    try:
        return np.from_dlpack(tensor)
    except (RuntimeError, BufferError) as error:
        raise JaxoffError(
            f"{name} is {tensor.dtype}; weights must be dense float32, bf16 or fp16."
        ) from error


def as_torch(array: Any) -> torch.Tensor:
    """A tensor with memory of its own: PyTorch writes in place, and `array` may be
    a read-only map.
    """
    array = np.array(array, order="C")
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype == ml_dtypes.float8_e4m3fn:
        return torch.from_dlpack(array.view(np.uint8)).view(torch.float8_e4m3fn)
    return torch.from_dlpack(array)


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (
        pickle.UnpicklingError,
        RuntimeError,
        EOFError,
        OSError,
        ValueError,
        LookupError,
    ) as error:
        raise JaxoffError(
            f"{path} is damaged, or holds objects other than tensors, which are never unpickled."
        ) from error
    if not isinstance(state, dict) or not all(
        isinstance(value, torch.Tensor) for value in state.values()
    ):
        raise JaxoffError(f"{path} is not a state dict: expected tensors by name.")
    return {name: as_numpy(tensor, name) for name, tensor in state.items()}
