"""Scores on lm-eval's tasks, through PyTorch."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jaxoff.core.checks import check_integer, check_seed
from jaxoff.core.errors import JaxoffError
from jaxoff.formats.cache_scales import cache_scales_in
from jaxoff.formats.source import holds_checkpoint
from jaxoff.models.params import Params, grids_of
from jaxoff.runtime.identity import check_finite


def task_scores(
    params: Params, tasks: Sequence[str], samples: Any, seed: int
) -> dict[str, dict[str, float]]:
    """Each task's metrics. A task is one of lm-eval's names, or a YAML file."""
    check_integer("samples", samples, 1, also=["auto"])
    check_seed(seed)
    params.architecture.check_predicts_tokens("--tasks")
    check_finite(params)
    if not (find_spec("lm_eval") and find_spec("torch")):
        raise JaxoffError("--tasks needs lm-eval and PyTorch. Install jaxoff's `eval` extra.")
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    names = [task for task in tasks if not Path(task).is_file()]
    # Reading its thousands of files takes seconds.
    manager = TaskManager(include_defaults=bool(names))
    if unknown := [name for name in names if name not in manager.all_tasks]:
        raise JaxoffError(
            f"{unknown[0]!r} is neither a task file nor one of lm-eval's tasks. See `lm-eval ls "
            "tasks`."
        )
    model = HFLM(pretrained=_in_pytorch(params), tokenizer=params.assets.required_tokenizer())
    limit = None if samples == "auto" else samples
    try:
        outcome = simple_evaluate(
            model,
            tasks=list(tasks),
            limit=limit,
            task_manager=manager,
            fewshot_random_seed=seed,
            bootstrap_iters=0,
        )
    except (OSError, KeyError, ValueError) as error:
        raise JaxoffError(f"lm-eval could not run {', '.join(tasks)}: {error}") from error
    return {
        task: {
            key.removesuffix(",none"): value
            for key, value in metrics.items()
            if "," in key and "stderr" not in key
        }
        for task, metrics in outcome["results"].items()
    }


def _in_pytorch(params: Params) -> Any:
    import jaxoff_torch

    folder = next(iter(params.assets.folders), None)
    grids = grids_of(params).values()
    is_export = (
        folder is not None
        and any(folder.glob("model*.safetensors"))
        and not holds_checkpoint(folder)
    )
    if grids and is_export:
        if all(grid.kind == "int" for grid in grids) and not cache_scales_in(params.assets.tensors):
            return jaxoff_torch.load(str(folder), device="auto")
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(folder, device_map="auto")
    if any(grid.activation_bits for grid in grids):
        raise JaxoffError(
            "PyTorch quantizes activations only for an export. Export the checkpoint first."
        )
    return jaxoff_torch.to_torch(params, device="auto")
