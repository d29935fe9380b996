"""A mixture of experts in place of a block's MLP: a router, experts, and perhaps a shared one."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.models.parts.decoder import DecoderSpec
from jaxoff.models.parts.experts import ROUTED, ExpertsSpec, RoutedExperts
from jaxoff.models.parts.layers import DEFERRED, Cache, ExactLinear, Flow, Group, without
from jaxoff.models.parts.layout import check_layout
from jaxoff.models.parts.mlp import MLP, MLPSpec, whole_module_sublayer
from jaxoff.models.parts.residual import Residual
from jaxoff.models.parts.routing import Router, choose_experts
from jaxoff.models.parts.sublayer import Block, Step, Sublayer


def add_experts(block: Block, spec: DecoderSpec, experts: ExpertsSpec, rngs: nnx.Rngs) -> None:
    block.add(experts.router, Router(spec.width, experts.routing, rngs))
    block.add(experts.module, experts.stack(spec.width))
    if experts.shared:
        block.add(experts.shared, MLP(_shared_mlp(spec, experts), rngs))
    if experts.shared_gate:
        block.add(experts.shared_gate, ExactLinear(spec.width, 1, use_bias=False, rngs=rngs))


def expert_sublayers(
    block: Block, norm: str, spec: DecoderSpec, experts: ExpertsSpec
) -> tuple[Sublayer, ...]:
    if block.calls_modules:
        # A user's module may stand for the `SparseMLP`, which runs the same sublayers itself.
        return (whole_module_sublayer(block, norm, experts.holder, spec.residual_multiplier),)
    return _sublayers(block, norm, spec, experts)


class SparseMLP(Group):
    """The mixture as a module of a `LanguageModel`: [..., width] -> [..., width]."""

    def __init__(self, spec: DecoderSpec, experts: ExpertsSpec) -> None:
        self.spec = spec
        self.experts_spec = experts

    def __call__(self, inputs: jax.Array) -> jax.Array:
        check_layout(self)
        # The sublayers find their parts by the names that these have in a block.
        block = Block()
        block.compute = DEFERRED
        block.add(self.experts_spec.holder, self)
        flow = {"hidden": jnp.zeros(inputs.shape), "normed": inputs}
        for sublayer in _sublayers(block, None, self.spec, self.experts_spec):
            flow = sublayer(flow)
        # The sublayers apply the multiplier, and so will the block that calls this module.
        return flow["hidden"] / self.spec.residual_multiplier


def _sublayers(
    block: Block, norm: str | None, spec: DecoderSpec, experts: ExpertsSpec
) -> tuple[Sublayer, ...]:
    """Without a `norm`, the flow already has the experts' inputs as "normed".

    The shared expert comes last, since it sees every token and so can make up for the others'
    errors.
    """

    def route(flow: Flow) -> Flow:
        if norm is not None:
            flow = flow | {"normed": block.part(norm)(flow["hidden"])}
        router = block.part(experts.router)
        chosen, gates = choose_experts(experts.routing, router, experts.router, flow["normed"])
        return flow | {"chosen": chosen, "gates": gates}

    routing = Step(block, route, others=tuple(filter(None, (norm, experts.router))))
    routed = RoutedExperts(block, experts)
    if experts.shared is None:
        return routing, routed, Step(block, lambda flow: without(flow, ROUTED))
    kind = partial(Residual, reads="normed", drops=ROUTED)
    shared = _shared_mlp(spec, experts).sublayer(block, None, kind, experts.shared)
    if experts.shared_gate is None:
        return routing, routed, shared
    return routing, routed, _gated(block, shared, experts.shared_gate)


def _shared_mlp(spec: DecoderSpec, experts: ExpertsSpec) -> MLPSpec:
    return replace(spec.mlp(), mlp_width=experts.shared_width)


def _gated(block: Block, shared: Residual, gate: str) -> Sublayer:
    """A walk gates the inner channels, so that the last layer is fitted to what it really adds.

    A user's module may be any function, so there the gate is on its output.
    """

    def gate_of(flow: Flow) -> jax.Array:
        return jax.nn.sigmoid(block.part(gate)(flow["normed"]))

    def gate_inner(flow: Flow, cache: Cache | None, *projections: jax.Array) -> jax.Array:
        return gate_of(flow) * shared.mix(flow, cache, *projections)

    def gate_output(flow: Flow) -> Flow:
        alone = shared(flow | {"hidden": 0})
        return alone | {"hidden": flow["hidden"] + gate_of(flow) * alone["hidden"]}

    if block.calls_modules:
        return Step(block, gate_output)
    return replace(shared, mix=gate_inner, others=(gate,))
