"""`jaxoff evaluate`."""

from dataclasses import asdict
from typing import Annotated

import jaxoff
from jaxoff.cli.arguments import SAMPLING, Adapter, Model, Revision, load_model, pick_fields
from jaxoff.cli.flags import option, takes_config
from jaxoff.cli.output import Output
from jaxoff.core.config import Config, Offload
from jaxoff.core.display import text_table
from jaxoff.core.errors import JaxoffError


@takes_config(*SAMPLING, "offload", "parallel")
def evaluate(
    model: Model,
    cfg: Config,
    output: Output,
    tasks: Annotated[str | None, option("lm-eval's tasks, or their YAML files, with commas between.")] = None,
    reference: Annotated[str | None, option("The full-precision model, for KL and top-1 agreement.")] = None,
    adapter: Adapter = None,
    revision: Revision = None,
) -> None:
    """Measure perplexity on --data, or scores on --tasks. All of either is used unless --samples is given."""
    if (cfg.data is None) == (tasks is None) or (tasks and reference):
        raise JaxoffError("Give either --data, perhaps with --reference, or --tasks.")
    if tasks is not None:
        from jaxoff.jobs.lm_eval_tasks import task_scores
        from jaxoff.parallel.hosts import is_multiprocess

        if cfg.parallel is not None or cfg.offload != Offload() or is_multiprocess():
            raise JaxoffError("--tasks runs in PyTorch on one device. Leave out the flags for memory and devices.")
        scores = task_scores(load_model(model, cfg, revision, adapter), tasks.split(","), cfg.samples, cfg.seed)
        rows = {f"{task} {name}": f"{value:.4g}" for task, own in scores.items() for name, value in own.items()}
        output.print_result(scores, text_table(rows))
        return
    with output.show_events() as listener:
        params, teacher = load_model(model, cfg, revision, adapter), load_model(reference, cfg) if reference else None
        options = pick_fields(cfg, *SAMPLING, "offload", "parallel")
        result = jaxoff.evaluate(params, reference=teacher, on_event=listener, **options)
    figures = {name: value for name, value in asdict(result).items() if value is not None}
    output.print_result(figures, text_table(result.summary()))
