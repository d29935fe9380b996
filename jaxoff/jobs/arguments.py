"""From the arguments of a public function to the values that its job hands down."""

import os
from collections.abc import Collection, Sequence
from copy import copy
from fnmatch import fnmatchcase
from typing import Any

import jax

from jaxoff.core.checks import check_kind
from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.data.inputs import is_traced
from jaxoff.formats.source import Source
from jaxoff.models.custom.sequential import Sequential
from jaxoff.models.params import Params, check_not_torch, checked_leaves
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.tiers import to_device


def as_params(tree: Any, cfg: Config) -> Params:
    """`tree` with the model and the tokenizer that `cfg` names for it."""
    check_kind("cfg", cfg, Config)
    if isinstance(cfg.model, Sequential):
        raise JaxoffError(
            "A model of your own can only be quantized and evaluated. This function is for the "
            "built-in families."
        )
    check_not_torch(tree)
    if cfg.engine == "torch":
        raise JaxoffError("engine is 'torch', which is for jaxoff_torch.quantize and the command.")
    if isinstance(tree, Params):
        params = tree
    elif isinstance(tree, str | os.PathLike) or cfg.model is None:
        raise JaxoffError(
            f"params is a {type(tree).__name__}, which does not say what model it is. Use "
            "jaxoff.load(source), or give Config(model=...) a Hub id, a config or an "
            "Architecture.sequential. "
            'To quantize it by the method "rtn", none of these is needed.'
        )
    elif isinstance(cfg.model, str | os.PathLike):
        found = Source.find(cfg.model)
        found.check_code(cfg.ignore_code)
        params = Params(tree, found.config())
        params.assets = found.assets()
    else:
        params = Params(tree, cfg.model)
    if cfg.tokenizer is None:
        return params
    tokenizer = cfg.tokenizer
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = Source.find(tokenizer).assets().required_tokenizer()
    params = copy(params)  # with its report, and the journals that it holds
    params.assets = params.assets.with_tokenizer(tokenizer)
    return params


def machine_for(params: Params, cfg: Config, on_accelerator: bool = False) -> Machine:
    return Machine.of(params, cfg.offload, cfg.parallel, cfg.on_event, on_accelerator)


def is_under_transformation(arguments: object) -> bool:
    """Whether the caller is within `jit`, `vmap`, `grad` or the like."""
    # Inside `jit`, even a move of constants is traced.
    return any(map(is_traced, jax.tree.leaves((arguments, to_device(0)))))


def match_globs(names: Collection[str], globs: str | Sequence[str], argument: str) -> list[str]:
    """As in PEFT, the last parts of a name will do too, such as "q_proj"."""
    globs = [globs] if isinstance(globs, str) else list(globs)
    globs = [
        f"*.{glob}" if any(name.endswith(f".{glob}") for name in names) else glob for glob in globs
    ]
    for glob in globs or [""]:
        if not any(fnmatchcase(name, glob) for name in names):
            raise JaxoffError(
                f"{argument} has {glob!r}, which matches nothing. Names are like {list(names)[-2]}."
            )
    return [name for name in names if any(fnmatchcase(name, glob) for glob in globs)]


def check_comparable(params: Params, reference: Params) -> None:
    checked_leaves(reference)
    reference.architecture.check_predicts_tokens("a reference")
    ours = params.architecture
    theirs = reference.architecture
    same_task = type(ours.chain.task) is type(theirs.chain.task)
    if ours.vocab_size != theirs.vocab_size or not same_task:
        raise JaxoffError(
            f"The model ({ours.model_type}, {ours.vocab_size} tokens) and the reference "
            f"({theirs.model_type}, {theirs.vocab_size} tokens) do not predict the same things. "
            "Pass the model that it was made from."
        )
