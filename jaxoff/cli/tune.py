"""`jaxoff tune`."""

from dataclasses import replace
from typing import Annotated

import jaxoff
from jaxoff.cli.arguments import (
    SAMPLING,
    Model,
    ModelOut,
    Overwrite,
    PushToHub,
    Revision,
    check_out,
    load_model,
    settings_for_out,
)
from jaxoff.cli.export import push_and_print, write_model
from jaxoff.cli.flags import option, takes_config
from jaxoff.cli.hub import check_repo
from jaxoff.cli.output import Output
from jaxoff.core.checks import check_integer
from jaxoff.core.config import Config


@takes_config(
    *SAMPLING,
    "e2e_epochs",
    "tuning",
    "training.batch_size",
    "training.validation",
    "format",
    "offload",
    "parallel",
)
def tune(
    model: Model,
    out: ModelOut,
    cfg: Config,
    output: Output,
    reference: Annotated[str | None, option("The full-precision model, for the KL loss.")] = None,
    e2e_epochs: Annotated[
        int | None, option("Passes over the samples.", panel="E2E-QP", show_default="1")
    ] = None,
    revision: Revision = None,
    overwrite: Overwrite = False,
    push_to_hub: PushToHub = None,
) -> None:
    """Train the scales of a quantized MODEL end to end (E2E-QP), and write it to OUT.

    The loss is KL from --reference. Without a reference it is the next-token loss on --data.
    """
    from jaxoff.formats.exporting import checked_export
    from jaxoff.formats.registry import meant_format
    from jaxoff.parallel.hosts import run_on_first

    if e2e_epochs is not None:
        check_integer("--e2e-epochs", e2e_epochs, 1)
        cfg = replace(cfg, e2e_epochs=e2e_epochs)
    cfg = settings_for_out(out, cfg, push_to_hub)
    repo = check_repo(push_to_hub, overwrite)
    params = load_model(model, cfg, revision)
    teacher = load_model(reference, cfg) if reference else None
    check_out(out, cfg, teacher or params, overwrite, 0)
    run_on_first(lambda: checked_export(params, out, meant_format(cfg.format, params), overwrite))
    with output.show_events() as listener:
        tuned = jaxoff.tune(params, cfg, teacher, on_event=listener)
    record, rows = write_model(tuned, out, cfg.format, overwrite)
    push_and_print(output, record, rows, repo, out)
