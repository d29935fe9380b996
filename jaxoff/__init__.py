"""Quantize language models that are too large for your device, block by block, in JAX.

The names in `__all__` are the public API. They are imported on first use, so that the command can print
its help without loading JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxoff.adapters import lora_ga
    from jaxoff.config import Config, Offload, Training, Tuning
    from jaxoff.errors import JaxoffError, JaxoffWarning
    from jaxoff.evaluation import evaluate
    from jaxoff.formats.checkpoint import save
    from jaxoff.formats.exporting import export
    from jaxoff.formats.loading import load
    from jaxoff.generation import generate
    from jaxoff.gradients import OffloadContext, loss_and_grads
    from jaxoff.inference import apply
    from jaxoff.initialization import init
    from jaxoff.models.architecture import Architecture
    from jaxoff.parallel.mesh import Parallel
    from jaxoff.params import Params, dequantize
    from jaxoff.planning import plan
    from jaxoff.quant.qarray import QArray
    from jaxoff.quantization import quantize
    from jaxoff.tuning import tune

__version__ = "0.1.0"

_HOMES = {
    "Architecture": "models.architecture",
    "Config": "config",
    "JaxoffError": "errors",
    "JaxoffWarning": "errors",
    "Offload": "config",
    "OffloadContext": "gradients",
    "Parallel": "parallel.mesh",
    "Params": "params",
    "QArray": "quant.qarray",
    "Training": "config",
    "Tuning": "config",
    "apply": "inference",
    "dequantize": "params",
    "evaluate": "evaluation",
    "export": "formats.exporting",
    "generate": "generation",
    "init": "initialization",
    "load": "formats.loading",
    "lora_ga": "adapters",
    "loss_and_grads": "gradients",
    "plan": "planning",
    "quantize": "quantization",
    "save": "formats.checkpoint",
    "tune": "tuning",
}

__all__ = [
    "Architecture",
    "Config",
    "JaxoffError",
    "JaxoffWarning",
    "Offload",
    "OffloadContext",
    "Parallel",
    "Params",
    "QArray",
    "Training",
    "Tuning",
    "apply",
    "dequantize",
    "evaluate",
    "export",
    "generate",
    "init",
    "load",
    "lora_ga",
    "loss_and_grads",
    "plan",
    "quantize",
    "save",
    "tune",
]


def __getattr__(name: str) -> Any:
    if name == "models":
        return import_module("jaxoff.models")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxoff' has no attribute {name!r}")
    return getattr(import_module(f"jaxoff.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
