"""The jobs for a model that its own PyTorch code runs. docs/architecture.md explains the parts."""

from jaxoff_torch.engine.answering import evaluate_answers
from jaxoff_torch.engine.arrays import limit_card
from jaxoff_torch.engine.contents import contents_of
from jaxoff_torch.engine.evaluating import evaluate_models
from jaxoff_torch.engine.fitting import fit
from jaxoff_torch.engine.generating import generate
from jaxoff_torch.engine.opening import open_model
from jaxoff_torch.engine.planning import plan, plan_job
from jaxoff_torch.engine.resolving import resolve

__all__ = [
    "contents_of",
    "evaluate_answers",
    "evaluate_models",
    "fit",
    "generate",
    "limit_card",
    "open_model",
    "plan",
    "plan_job",
    "resolve",
]
