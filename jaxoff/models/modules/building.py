"""From `Params` to a tree of modules with the same names."""

from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.models.architecture import HEAD, Architecture
from jaxoff.models.modules.block import TransformerBlock, child_paths
from jaxoff.models.modules.containers import ModuleList, module_at
from jaxoff.models.modules.experts import SparseMLP, list_experts
from jaxoff.models.names import Leaves, bias_of, kernel_of, layer_of
from jaxoff.models.parts.layers import Constant, ExactLinear, Group, Linear
from jaxoff.models.parts.layout import record_layout
from jaxoff.models.stage import Stage
from jaxoff.quant.qarray import is_quantized


class Quantized(nnx.Variable):
    """Holds a `QArray`. It is no `nnx.Param`, so `nnx.grad` and optimizers pass it by."""


def add_modules(root: nnx.Module, architecture: Architecture, leaves: Leaves) -> None:
    for stage in architecture.stages:
        if stage.name != architecture.classifier:
            _add_stage(root, stage, architecture.width)
    for name, kind in (
        (layer_of(HEAD), Linear),
        (architecture.classifier, ExactLinear),
    ):
        if name and (kernel := leaves.get(kernel_of(name))) is not None:
            _put(root, name, _abstract_linear(kind, kernel.shape, bias_of(name) in leaves))
    for name, leaf in leaves.items():
        _put(
            root,
            name,
            (Quantized if is_quantized(leaf) else nnx.Param)(jax.tree.map(jnp.asarray, leaf)),
        )
    # A stack of blocks may change its length.
    free = {
        id(root),
        *(id(module_at(root, block.prefix.rpartition(".")[0])) for block in architecture.blocks),
    }
    for module in [module for _, module in nnx.iter_modules(root) if id(module) not in free]:
        record_layout(module, ("lora_a", "lora_b") if isinstance(module, Linear) else ())


def _add_stage(root: nnx.Module, stage: Stage, width: int) -> None:
    """With shapes for weights."""
    module = nnx.clone(stage.blueprint.abstract)
    experts = stage.blueprint.experts
    if stage.blueprint.is_block:
        _put(root, stage.prefix, TransformerBlock(stage))
    if experts:
        if experts.holder:
            sparse = SparseMLP(experts, module.spec.residual_multiplier)
            for name, child in nnx.iter_children(module.part(experts.holder)):
                setattr(sparse, str(name), child)
            _put(module, experts.holder, sparse)
        _put(module, experts.module, list_experts(experts, width))
    # A borrowed module's place may be inside one of the others.
    for child, path in sorted(child_paths(stage).items(), key=lambda item: item[1].count(".")):
        value = getattr(module, child)
        is_numbered = isinstance(value, Group) and hasattr(value, "0")
        _put(
            root,
            path,
            ModuleList(each for _, each in nnx.iter_children(value)) if is_numbered else value,
        )
    for name, value in stage.constants.items():
        if value.ndim:  # a frozen adapter's factor
            _put(root, f"{stage.prefix}.{name}", Constant(jnp.asarray(value)))


def _abstract_linear(kind: Any, shape: tuple[int, ...], biased: bool) -> nnx.Module:
    return nnx.eval_shape(lambda: kind(*shape, use_bias=biased, rngs=nnx.Rngs(0)))


def _put(root: nnx.Module, path: str, value: Any) -> None:
    """It adds the levels that are missing on the way."""
    names = path.split(".")
    for name, following in pairwise(names):
        if name not in vars(root):
            setattr(root, name, ModuleList() if following.isdigit() else Group())
        root = getattr(root, name)
    setattr(root, names[-1], value)
