"""`quantize`: check everything, then walk the model and fit each block on the way."""

import math
import os
import time
from collections import Counter
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, TypeVar

import numpy as np

import jaxoff
from jaxoff.calibration import given_samples, size_to_write, warn_if_scarce, write_samples
from jaxoff.config import Config
from jaxoff.data.samples import Samples
from jaxoff.errors import JaxoffError
from jaxoff.events import BlockFitted, Listener, Note, Progress, ignore
from jaxoff.filemap import in_file_order, pieces
from jaxoff.formats.source import Source
from jaxoff.names import Leaves, nest, refill
from jaxoff.offload.activations import HostStore
from jaxoff.offload.tiers import to_numpy
from jaxoff.offload.walk import Chain, Head
from jaxoff.params import Params, assemble, checked_leaves
from jaxoff.quant.grid import Scheme
from jaxoff.quant.qarray import is_quantized
from jaxoff.report import Report
from jaxoff.schemes import choose_schemes
from jaxoff.scoring import score
from jaxoff.sizes import bytes_of
from jaxoff.training.fitting import Streams, fit_block

Tree = TypeVar("Tree")


def quantize(params: Tree, cfg: Config | None = None) -> Tree:
    """The same tree, with a `QArray` for each kernel of the blocks. `params` is never changed.

    `params` is `Params`, or a plain dict or `nnx.State` with the same names if `cfg.model` says what it is.
    """
    started = time.perf_counter()
    cfg = Config() if cfg is None else cfg
    if not isinstance(cfg, Config):
        raise JaxoffError(f"cfg is a {type(cfg).__name__}; expected a jaxoff.Config.")
    notify = cfg.on_event or ignore
    source = _as_params(params, cfg)
    leaves, architecture = checked_leaves(source), source.architecture
    schemes = schemes_for(source, cfg)
    samples = None if cfg.data is None else given_samples(source, cfg)
    if samples is None and cfg.method != "rtn":
        size_to_write(architecture, cfg)
    _check_finite(leaves)

    for scheme, count in Counter(schemes.values()).items():
        notify(Note(f"{count} layers at {scheme}, by {cfg.method}"))
    if samples is None and cfg.method != "rtn":
        samples = write_samples(source, cfg, notify)
    quantized, blocks, kl = _fit_blocks(source, schemes, cfg, samples, notify)

    if not isinstance(params, Params):
        return refill(params, quantized)
    packed = [leaf for leaf in quantized.values() if is_quantized(leaf)]
    report = Report(
        settings=cfg.settings(),
        versions={"jaxoff": jaxoff.__version__} | {name: version(name) for name in ("jax", "flax", "optax", "numpy")},
        calibration=None if samples is None else samples.fingerprint,
        blocks=tuple(blocks),
        bytes_before=source.nbytes,
        bytes_after=sum(map(bytes_of, quantized.values())),
        bits_per_weight=8 * sum(leaf.nbytes for leaf in packed) / sum(leaf.size for leaf in packed),
        held_out_kl=kl,
        seconds=time.perf_counter() - started,
    )
    return assemble(nest(quantized), architecture, source.assets, report)  # type: ignore[return-value]


def schemes_for(params: Params, cfg: Config) -> dict[str, Scheme]:
    leaves = checked_leaves(params)
    if any(map(is_quantized, leaves.values())):
        raise JaxoffError("This model is quantized already. Start from the full-precision model.")
    return choose_schemes(params.architecture, leaves[params.architecture.embedding].dtype.name, cfg)


def _fit_blocks(
    source: Params, schemes: Mapping[str, Scheme], cfg: Config, samples: Samples | None, notify: Listener
) -> tuple[Leaves, list[BlockFitted], float | None]:
    """The quantized leaves, each block's figures, and the held-out KL."""
    leaves, architecture, batch_size = checked_leaves(source), source.architecture, cfg.training.batch_size
    train_samples = held_samples = None
    if samples is not None:
        train_samples, held_samples = samples.split(cfg.training.validation, cfg.seed)
        notify(Note(f"{len(samples)} samples of up to {samples.length} tokens, {len(held_samples)} of them held out"))
        if cfg.method == "rtn":
            train_samples = None
        else:
            warn_if_scarce(architecture, train_samples)

    def streams_of(samples: Samples | None) -> Streams:
        flows = HostStore().fill(map(architecture.first_flow, samples.batches(batch_size) if samples else ()))
        return Streams(flows, flows)

    train, held_out = streams_of(train_samples), streams_of(held_samples)
    quantized, blocks = dict(leaves), list[BlockFitted]()
    notify(Progress("Quantizing", 0, len(architecture.blocks)))
    for visit in Chain(architecture.stages, leaves):
        stage, started = visit.stage, time.perf_counter()
        if not stage.blueprint.is_block:
            if stage is architecture.stages[-1]:
                train = streams_of(None)  # only the held-out samples go on to the head
            for streams in (train, held_out):
                streams.reference, streams.quantized = (streams.reference.map(visit), streams.quantized.map(visit))
            continue
        layers = {name: source.removesuffix(".kernel") for name, source in stage.own.items()}
        own_schemes = {name: schemes[layer] for name, layer in layers.items() if layer in schemes}
        fitted = fit_block(stage, visit.weights, own_schemes, cfg.method, cfg.training, train, held_out)
        if fitted.loss_after is not None and not math.isfinite(fitted.loss_after):
            raise JaxoffError(f"The activations of {stage.name} are not finite, so the model itself is broken.")
        quantized |= to_numpy({source: fitted.weights[name] for name, source in stage.own.items()})
        blocks.append(BlockFitted(stage.name, fitted.loss_before, fitted.loss_after, time.perf_counter() - started))
        del fitted
        notify(blocks[-1])
        notify(Progress("Quantizing", len(blocks), len(architecture.blocks)))

    if held_samples is None:
        return quantized, blocks, None
    head = Head(architecture, leaves)
    scores = score(held_samples.batches(batch_size), (head, held_out.quantized), (head, held_out.reference))
    return quantized, blocks, scores.kl


def _as_params(tree: Any, cfg: Config) -> Params:
    if isinstance(tree, Params):
        params = tree
    elif isinstance(tree, str | os.PathLike) or cfg.model is None:
        raise JaxoffError(
            f"params is a {type(tree).__name__}, which does not say what model it is. "
            "Use jaxoff.load(source), or give a tree's Hub id or config as Config(model=...)."
        )
    elif isinstance(cfg.model, str | os.PathLike):
        found = Source.find(cfg.model)
        params = Params(tree, found.config())
        params.assets = found.assets()
    else:
        params = Params(tree, cfg.model)
    if cfg.tokenizer is None:
        return params
    tokenizer = cfg.tokenizer
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = Source.find(tokenizer).assets().required_tokenizer()
    return assemble(dict(params), params.architecture, params.assets.with_tokenizer(tokenizer))


def _check_finite(leaves: Leaves) -> None:
    for name, leaf in leaves.items():
        if not all(np.isfinite(piece).all() for piece in pieces(in_file_order(leaf))):
            raise JaxoffError(f"{name} holds NaN or infinity, so the model is broken. Download or train it again.")
