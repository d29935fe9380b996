"""`quantize` for a PyTorch module, or for any checkpoint that transformers runs."""

import os
from typing import Any

import torch

from jaxoff.core.checks import check_kind
from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff_torch.engine.fitting import fit
from jaxoff_torch.engine.opening import model_of, open_model
from jaxoff_torch.engine.resolving import resolve
from jaxoff_torch.engine.result import Quantized


def quantize(module: Any, cfg: Config | None = None) -> Quantized:
    """Fit the linear layers of the module's blocks, by running its own `forward`.

    The module is never changed. After a crash, the same call goes on from the last block.

    Args:
        module: a `torch.nn.Module`; or a Hub id or a folder, whose weights are then streamed.
        cfg: for a module that is not from transformers, `data` is its inputs: a tensor, a tuple or
            a dict of tensors with the samples along their first axis, or a list of such batches.
    """
    check_kind("cfg", cfg, Config, optional=True)
    cfg = cfg or Config()
    if isinstance(module, str | os.PathLike):
        model = open_model(module, cfg)
    elif isinstance(module, torch.nn.Module):
        model = model_of(module, cfg)
    else:
        raise JaxoffError(
            f"module is a {type(module).__name__}; expected a Module, a Hub id or a folder."
        )
    return fit(resolve(model, cfg))
