"""Quantize language models that are too large for your device, block by block, in JAX.

The names in `__all__` are the public API. They are imported on first use, so that the command can print
its help without loading JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxoff.core.config import Config, Offload, Training, Tuning
    from jaxoff.core.errors import JaxoffError, JaxoffWarning
    from jaxoff.core.parallel import Parallel
    from jaxoff.formats.checkpoint import save
    from jaxoff.formats.exporting import export
    from jaxoff.formats.loading import load
    from jaxoff.jobs.apply import apply
    from jaxoff.jobs.evaluate import evaluate
    from jaxoff.jobs.generate import generate
    from jaxoff.jobs.gradients import OffloadContext, loss_and_grads
    from jaxoff.jobs.init import init
    from jaxoff.jobs.lora_ga import lora_ga
    from jaxoff.jobs.plan import plan
    from jaxoff.jobs.quantize import quantize
    from jaxoff.jobs.tune import tune
    from jaxoff.models.architecture import Architecture
    from jaxoff.models.params import Params, dequantize
    from jaxoff.quant.qarray import QArray

__version__ = "0.1.0"

_HOMES = {
    "Architecture": "models.architecture",
    "Config": "core.config",
    "JaxoffError": "core.errors",
    "JaxoffWarning": "core.errors",
    "Offload": "core.config",
    "OffloadContext": "jobs.gradients",
    "Parallel": "core.parallel",
    "Params": "models.params",
    "QArray": "quant.qarray",
    "Training": "core.config",
    "Tuning": "core.config",
    "apply": "jobs.apply",
    "dequantize": "models.params",
    "evaluate": "jobs.evaluate",
    "export": "formats.exporting",
    "generate": "jobs.generate",
    "init": "jobs.init",
    "load": "formats.loading",
    "lora_ga": "jobs.lora_ga",
    "loss_and_grads": "jobs.gradients",
    "plan": "jobs.plan",
    "quantize": "jobs.quantize",
    "save": "formats.checkpoint",
    "tune": "jobs.tune",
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
