"""A mixture of experts in place of a block's MLP: a router, the routed experts, and perhaps a
shared one.
"""

from dataclasses import replace

import jax
from flax import nnx

from jaxoff.models.parts.decoder import DecoderSpec
from jaxoff.models.parts.experts import ROUTED, ExpertsSpec, RoutedExperts
from jaxoff.models.parts.layers import ExactLinear, Flow, without
from jaxoff.models.parts.mlp import MLP, MLPSpec, whole_module_sublayer
from jaxoff.models.parts.routing import Router
from jaxoff.models.parts.sublayer import Block, Step, Sublayer


def add_experts(block: Block, spec: DecoderSpec, experts: ExpertsSpec, rngs: nnx.Rngs) -> None:
    block.add(experts.router, Router(spec.width, experts.routing, rngs))
    block.add(experts.module, experts.stack(spec.width))
    if experts.shared:
        block.add(experts.shared, MLP(_shared_mlp(spec, experts), rngs))
    if experts.shared_gate:
        block.add(experts.shared_gate, ExactLinear(spec.width, 1, use_bias=False, rngs=rngs))


def _shared_mlp(spec: DecoderSpec, experts: ExpertsSpec) -> MLPSpec:
    return replace(spec.mlp(), mlp_width=experts.shared_width)


def expert_sublayers(
    block: Block, norm: str, spec: DecoderSpec, experts: ExpertsSpec
) -> tuple[Sublayer, ...]:
    """The shared expert comes last, since it sees every token and so can make up for the others'
    errors.
    """
    if block.calls_modules:
        return (whole_module_sublayer(block, norm, experts.holder, spec.residual_multiplier),)

    def route(flow: Flow) -> Flow:
        normed = block.part(norm)(flow["hidden"])
        return flow | dict(
            zip(ROUTED, (normed, *block.part(experts.router).choose(normed)), strict=True)
        )

    routed = Step(block, route, others=(norm, experts.router)), RoutedExperts(block, experts)
    if experts.shared is None:
        return *routed, Step(block, lambda flow: without(flow, ROUTED))
    shared = replace(
        _shared_mlp(spec, experts).sublayer(block, None, name=experts.shared),
        reads="normed",
        drops=ROUTED,
    )
    if (gate := experts.shared_gate) is None:
        return *routed, shared

    def gated_mix(flow: Flow, *projections: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(block.part(gate)(flow["normed"])) * shared.mix(flow, *projections)

    return *routed, replace(shared, mix=gated_mix, others=(gate,))
