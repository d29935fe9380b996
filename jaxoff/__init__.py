"""Quantize language models that are too large for your device, block by block, in JAX.

The names in `__all__` are the public API. They are imported on first use, so that the command can
print its help without loading JAX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxoff.core.config import (
        Config as Config,
        Offload as Offload,
        Training as Training,
        Tuning as Tuning,
    )
    from jaxoff.core.errors import JaxoffError as JaxoffError, JaxoffWarning as JaxoffWarning
    from jaxoff.core.finetuning import Finetuning as Finetuning
    from jaxoff.core.parallel import Parallel as Parallel
    from jaxoff.formats.checkpoint import save as save
    from jaxoff.formats.exporting import export as export
    from jaxoff.formats.loading import load as load
    from jaxoff.jobs.apply import apply as apply
    from jaxoff.jobs.evaluate import evaluate as evaluate
    from jaxoff.jobs.fake_quant import fake_quant as fake_quant
    from jaxoff.jobs.finetune import finetune as finetune
    from jaxoff.jobs.generate import generate as generate
    from jaxoff.jobs.gradients import (
        OffloadContext as OffloadContext,
        loss_and_grads as loss_and_grads,
    )
    from jaxoff.jobs.init import init as init
    from jaxoff.jobs.ladder import quantize_ladder as quantize_ladder
    from jaxoff.jobs.lora_ga import lora_ga as lora_ga
    from jaxoff.jobs.plan import plan as plan
    from jaxoff.jobs.quantize import quantize as quantize
    from jaxoff.jobs.tune import tune as tune
    from jaxoff.models.architecture import Architecture as Architecture
    from jaxoff.models.custom.reports import report as report
    from jaxoff.models.params import Params as Params, dequantize as dequantize
    from jaxoff.quant.qarray import QArray as QArray
    from jaxoff.tracing.keep_packed import keep_packed as keep_packed

__version__ = "0.1.0"

_HOMES = {
    **dict.fromkeys(("Config", "Offload", "Training", "Tuning"), "core.config"),
    **dict.fromkeys(("JaxoffError", "JaxoffWarning"), "core.errors"),
    **dict.fromkeys(("Params", "dequantize"), "models.params"),
    **dict.fromkeys(("OffloadContext", "loss_and_grads"), "jobs.gradients"),
    **{
        job: f"jobs.{job}"
        for job in ("apply", "evaluate", "generate", "init", "lora_ga", "plan", "quantize", "tune")
    },
    "Architecture": "models.architecture",
    "Finetuning": "core.finetuning",
    "Parallel": "core.parallel",
    "QArray": "quant.qarray",
    "export": "formats.exporting",
    "finetune": "jobs.finetune",
    "load": "formats.loading",
    "fake_quant": "jobs.fake_quant",
    "keep_packed": "tracing.keep_packed",
    "quantize_ladder": "jobs.ladder",
    "report": "models.custom.reports",
    "save": "formats.checkpoint",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "models":
        return import_module("jaxoff.models")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxoff' has no attribute {name!r}")
    return getattr(import_module(f"jaxoff.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
