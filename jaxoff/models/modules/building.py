"""From `Params` to a tree of modules with the same names."""

from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.models.architecture import Architecture
from jaxoff.models.chain import StageChain
from jaxoff.models.head import HEAD
from jaxoff.models.modules.block import TransformerBlock, child_paths
from jaxoff.models.modules.containers import ModuleList, module_at
from jaxoff.models.names import Leaves, bias_of, kernel_of, layer_of
from jaxoff.models.parts.experts import ExpertsSpec
from jaxoff.models.parts.layers import Constant, ExactLinear, Group, Linear
from jaxoff.models.parts.layout import record_layout
from jaxoff.models.parts.listed_experts import Expert
from jaxoff.models.parts.sparse_mlp import SparseMLP
from jaxoff.models.parts.sublayer import Block
from jaxoff.models.stage import Stage
from jaxoff.quant.qarray import is_quantized


class Quantized(nnx.Variable):
    """Holds a `QArray`. It is no `nnx.Param`, so `nnx.grad` and optimizers pass it by."""


def add_modules(root: nnx.Module, architecture: Architecture, leaves: Leaves) -> None:
    for stage in architecture.chain.stages:
        if stage.name != architecture.torch_class.classifier:
            _add_stage(root, stage, architecture.width)
    _add_head(root, layer_of(HEAD), Linear, leaves)
    if architecture.torch_class.classifier:
        _add_head(root, architecture.torch_class.classifier, ExactLinear, leaves)
    for name, leaf in leaves.items():
        variable = Quantized if is_quantized(leaf) else nnx.Param
        _put(root, name, variable(jax.tree.map(jnp.asarray, leaf)))
    _record_layouts(root, architecture.chain)


def _record_layouts(root: nnx.Module, chain: StageChain) -> None:
    """A stack of blocks gets no record, since it may change its length."""
    stacks = [module_at(root, block.prefix.rpartition(".")[0]) for block in chain.blocks]
    free = {id(module) for module in (root, *stacks)}
    for _, module in list(nnx.iter_modules(root)):
        if isinstance(module, Linear):
            record_layout(module, optional=("lora_a", "lora_b"))
        elif id(module) not in free:
            record_layout(module)


def _add_stage(root: nnx.Module, stage: Stage, width: int) -> None:
    """Add the stage's modules, which have shapes for weights."""
    module = nnx.clone(stage.blueprint.abstract)
    if stage.blueprint.is_block:
        _put(root, stage.prefix, TransformerBlock(stage))
    if stage.blueprint.experts:
        _list_experts(module, stage.blueprint.experts, width)
    # A borrowed module's place may be inside one of the others.
    for name, path in sorted(child_paths(stage).items(), key=lambda item: item[1].count(".")):
        child = getattr(module, name)
        if isinstance(child, Group) and hasattr(child, "0"):
            child = ModuleList(each for _, each in nnx.iter_children(child))
        _put(root, path, child)
    for name, value in stage.constants.items():
        if value.ndim:  # It is a frozen adapter's factor.
            _put(root, f"{stage.prefix}.{name}", Constant(jnp.asarray(value)))


def _list_experts(block: Block, experts: ExpertsSpec, width: int) -> None:
    """Give each expert of the stack a module, and make the level that holds them callable."""
    if experts.holder:
        sparse = SparseMLP(block.part("spec"), experts)
        for name, child in nnx.iter_children(block.part(experts.holder)):
            setattr(sparse, str(name), child)
        _put(block, experts.holder, sparse)
    expert = nnx.eval_shape(lambda: Expert(experts, width, nnx.Rngs(0)))
    _put(block, experts.module, ModuleList(nnx.clone(expert) for _ in range(experts.count)))


def _add_head(root: nnx.Module, name: str, kind: type[nnx.Linear], leaves: Leaves) -> None:
    """Add a layer with shapes for weights, if the leaves have its kernel."""
    if kernel_of(name) not in leaves:
        return
    shape = leaves[kernel_of(name)].shape
    has_bias = bias_of(name) in leaves
    _put(root, name, nnx.eval_shape(lambda: kind(*shape, use_bias=has_bias, rngs=nnx.Rngs(0))))


def _put(root: nnx.Module, path: str, value: Any) -> None:
    """Set an attribute by its path, and add the levels that are missing on the way."""
    names = path.split(".")
    for name, following in pairwise(names):
        if name not in vars(root):
            setattr(root, name, ModuleList() if following.isdigit() else Group())
        root = getattr(root, name)
    setattr(root, names[-1], value)
