"""Routed experts as a module each, so that they have the names of `Params`, and can be swapped one
by one.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxoff.core.compute import on_target_platform
from jaxoff.core.errors import JaxoffError
from jaxoff.models.modules.containers import ModuleList, attributes_named
from jaxoff.models.names import bias_of, kernel_of
from jaxoff.models.parts.experts import ExpertsSpec
from jaxoff.models.parts.layers import Flow, Group, Linear
from jaxoff.models.parts.layout import check_layout
from jaxoff.models.stage import stack_experts


class Expert(nnx.Module):
    def __init__(self, spec: ExpertsSpec, width: int, rngs: nnx.Rngs) -> None:
        self.spec = spec
        for name, shape in spec.layer_shapes(width).items():
            setattr(self, name, Linear(*shape, use_bias=spec.bias, rngs=rngs))

    def __call__(self, inputs: jax.Array) -> jax.Array:
        check_layout(self)
        inner = self.spec.mix(*(getattr(self, reader)(inputs) for reader in self.spec.readers))
        return getattr(self, self.spec.writer)(inner)


def run_experts(
    spec: ExpertsSpec, experts: Any, inputs: jax.Array, chosen: jax.Array, gates: jax.Array
) -> jax.Array:
    """The gated sum of each token's experts. `chosen` and `gates` are [..., per_token].

    Experts that are as they were built run as one stack, each on its own tokens. Any other is
    called on all tokens.
    """
    if len(experts) != spec.count:
        raise JaxoffError(
            f"{spec.module} has {len(experts)} experts; expected the {spec.count} that its router "
            "knows."
        )
    plain = {
        number: weights
        for number, expert in enumerate(experts)
        if (weights := _plain_weights(spec, expert))
    }
    kinds = {number: _kind_of(weights) for number, weights in plain.items()}
    usual = max(kinds.values(), key=list(kinds.values()).count, default=None)
    stacked = [number for number, kind in kinds.items() if kind == usual]
    total = jnp.zeros(inputs.shape)
    if stacked:
        places = np.full(spec.count, -1)
        places[stacked] = np.arange(len(stacked))
        flow = {
            "hidden": total,
            "normed": inputs,
            "chosen": jnp.asarray(places)[chosen],
            "gates": gates,
        }
        total = _run_stack(
            spec, {name: tuple(plain[n][name] for n in stacked) for name in plain[stacked[0]]}, flow
        )
    for number, expert in enumerate(experts):
        if number not in stacked:
            total += jnp.where(chosen == number, gates, 0).sum(axis=-1, keepdims=True) * expert(
                inputs
            )
    return total


def _plain_weights(spec: ExpertsSpec, expert: Any) -> dict[str, Any] | None:
    """Under the stack's names. None for an expert that does more than multiply by them."""
    if type(expert) is not Expert or expert.spec != spec:
        return None
    weights = {}
    for name in spec.layers:
        layer = getattr(expert, name.rpartition(".")[2])
        if (
            type(layer) is not Linear
            or hasattr(layer, "lora_a")
            or (layer.bias is not None) != spec.bias
        ):
            return None
        weights[kernel_of(name)] = layer.kernel.get_value()
        weights |= {} if layer.bias is None else {bias_of(name): layer.bias.get_value()}
    return weights


def _kind_of(weights: dict[str, Any]) -> Any:
    """Equal for weights that can be stacked."""
    leaves, structure = jax.tree.flatten(weights)
    return structure, [leaf.shape for leaf in leaves]


@partial(jax.jit, static_argnums=0)
def _run_stack(spec: ExpertsSpec, weights: dict[str, tuple[Any, ...]], flow: Flow) -> jax.Array:
    return on_target_platform(spec.add_outputs, stack_experts(weights), 0, flow)


class SparseMLP(Group):
    """A router, the routed experts, and perhaps a shared one: [..., width] -> [..., width]."""

    def __init__(self, spec: ExpertsSpec, multiplier: float) -> None:
        """`multiplier` is the block's, of what this adds to the stream.

        The routing's factor includes it.
        """
        self.spec = spec
        self.multiplier = multiplier

    def __call__(self, inputs: jax.Array) -> jax.Array:
        check_layout(self)
        spec = self.spec
        router = self._child(self.spec.router)
        chosen, gates = spec.routing.choose(router(inputs), self._correction(router))
        outputs = run_experts(
            spec, self._child(spec.module), inputs, chosen, gates / self.multiplier
        )
        if spec.shared is None:
            return outputs
        gate = jax.nn.sigmoid(self._child(spec.shared_gate)(inputs)) if spec.shared_gate else 1
        return outputs + gate * self._child(spec.shared)(inputs)

    def _child(self, name_in_block: str) -> Any:
        return getattr(self, name_in_block.rpartition(".")[2])

    def _correction(self, router: Any) -> Any:
        if not self.spec.routing.groups:
            return 0
        if len(found := attributes_named(router, "e_score_correction_bias")) != 1:
            raise JaxoffError(
                f"{self.spec.router} holds {len(found)} variables named e_score_correction_bias; "
                "expected the one that corrects its choices. Wrap the router, or give its "
                "replacement that variable."
            )
        return found[0][...]


def list_experts(spec: ExpertsSpec, width: int) -> ModuleList:
    """With shapes for weights."""
    expert = nnx.eval_shape(lambda: Expert(spec, width, nnx.Rngs(0)))
    return ModuleList(nnx.clone(expert) for _ in range(spec.count))
