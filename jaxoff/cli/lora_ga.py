"""`jaxoff lora-ga`."""

from typing import Annotated, Any

import jaxoff
from jaxoff.cli.adapters import push_and_print_adapter
from jaxoff.cli.arguments import (
    Model,
    Out,
    Overwrite,
    PushToHub,
    Revision,
    check_base_out,
    check_out,
    load_model,
)
from jaxoff.cli.flags import option, takes_config
from jaxoff.cli.hub import check_repo
from jaxoff.cli.output import Output
from jaxoff.core.config import Config


@takes_config()
def lora_ga(
    model: Model,
    out: Out,
    cfg: Config,
    output: Output,
    rank: Annotated[int, option("Of each adapter.")] = 8,
    alpha: Annotated[float, option("The adapter is scaled by alpha / sqrt(rank).")] = 16,
    gamma: Annotated[float, option("A larger one makes the adapter smaller.")] = 16,
    target: Annotated[
        list[str] | None,
        option("A glob on layer names, or such as q_proj. May be repeated. By default, all."),
    ] = None,
    quantize_base: Annotated[
        bool, option("Quantize the base, as the other flags say.", "--quantize-base")
    ] = False,
    revision: Revision = None,
    overwrite: Overwrite = False,
    push_to_hub: PushToHub = None,
) -> None:
    """Start LoRA adapters from the gradients on --data.

    OUT gets a PEFT adapter, and its base in OUT/base.
    """
    from jaxoff.models.names import flatten

    repo = check_repo(push_to_hub, overwrite)
    params = load_model(model, cfg, revision)
    dense_bytes = 4 * sum(leaf.size for leaf in flatten(params).values())
    size = jaxoff.plan(params, cfg).output_bytes if quantize_base else dense_bytes
    check_out(out, cfg, params, overwrite, size)
    check_base_out(out, cfg, params)
    with output.show_events() as listener:
        options: dict[str, Any] = {
            "rank": rank,
            "alpha": alpha,
            "gamma": gamma,
            "targets": target or "*",
        }
        result = jaxoff.lora_ga(
            params, cfg, **options, quantize_base=quantize_base, on_event=listener
        )
    result.save(out, cfg.format, overwrite=overwrite)
    record = {"rank": rank, "layers": list(result.adapters)}
    push_and_print_adapter(output, record, {"adapters": repr(result)}, repo, out, result.base)
