"""`tune`: E2E-QP on a quantized model."""

from contextlib import suppress

from jaxoff.core.config import Config, Offload
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener
from jaxoff.core.parallel import Parallel
from jaxoff.data.endings import with_trained_stops
from jaxoff.fitting.training.tuning import tune_scales
from jaxoff.jobs.arguments import as_params, check_comparable, machine_for
from jaxoff.models.params import Params, grids_of
from jaxoff.planning.placing import place_tuning
from jaxoff.planning.resolve import resolve_tuning
from jaxoff.planning.tokenizer_room import place_with_openings
from jaxoff.planning.workloads import tuning_workload


def tune(
    qparams: Params,
    cfg: Config | None = None,
    reference: Params | None = None,
    *,
    offload: Offload | None = None,
    parallel: Parallel | None = None,
    on_event: Listener | None = None,
) -> Params:
    """`qparams` with its scales trained end to end, for `cfg.e2e_epochs` or else one epoch.

    The result is never worse on the held-out samples. The same call after a crash goes on from the
    last check.

    Args:
        cfg: its `data`, `samples`, `seq_len`, `seed`, `tuning`, and the `batch_size` and
            `validation` of `training`.
        reference: the full-precision model, for the KL loss.
    """
    cfg = Config() if cfg is None else cfg
    params = as_params(qparams, cfg)
    if not grids_of(params):
        raise JaxoffError(
            "This model has no quantized layer to tune. A dense export keeps no codes."
        )
    if reference is None and (cfg.tuning.loss == "kl" or cfg.data is None):
        raise JaxoffError(
            "Tuning needs the full-precision model (--reference) for the KL loss, or else data "
            "(--data)."
        )
    if reference is not None:
        check_comparable(params, reference)
    cfg = cfg.override(offload=offload, parallel=parallel, on_event=on_event)
    machine = machine_for(params, cfg)
    writer = reference or params
    is_next_token = reference is None or cfg.tuning.loss == "next_token"
    learns_data = is_next_token and params.architecture.head.predicts_tokens
    workload = tuning_workload(machine, writer, cfg, learns_data)
    spec = resolve_tuning(cfg, workload, has_reference=reference is not None)
    phases = place_with_openings(
        machine, workload, lambda machine: place_tuning(machine, writer, spec, params)
    )
    tuned = tune_scales(params, reference, spec, phases)
    if learns_data and workload.given is not None:
        with suppress(JaxoffError):  # Token ids are tuned on without a tokenizer that jaxoff reads.
            tuned = with_trained_stops(tuned, [workload.given])
    return tuned
