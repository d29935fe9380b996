"""Routed experts as a `LanguageModel` holds them: a module each, which can be swapped by itself.

They compute by `ExpertsSpec`, as a walk's stack does.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxoff.core.compute import on_target_platform
from jaxoff.core.errors import JaxoffError
from jaxoff.models.names import Leaves, bias_of, kernel_of
from jaxoff.models.parts.layers import Flow, Linear
from jaxoff.models.parts.layout import check_layout
from jaxoff.models.parts.routing import gates_by_expert

if TYPE_CHECKING:
    from jaxoff.models.parts.experts import ExpertsSpec

AnyExpert = Callable[[jax.Array], jax.Array]


class Expert(nnx.Module):
    def __init__(self, spec: "ExpertsSpec", width: int, rngs: nnx.Rngs) -> None:
        self.spec = spec
        for name, shape in spec.layer_shapes(width).items():
            setattr(self, name, Linear(*shape, use_bias=spec.bias, rngs=rngs))

    def __call__(self, inputs: jax.Array) -> jax.Array:
        check_layout(self)
        return self.spec.output_by(lambda name, x: getattr(self, name)(x), inputs)


def add_listed_outputs(spec: "ExpertsSpec", experts: Sequence[AnyExpert], flow: Flow) -> jax.Array:
    """The flow's hidden state, with what the experts add to it.

    Experts that are as they were built run as one stack, each on its own tokens. Any other is
    called on all tokens.
    """
    if len(experts) != spec.count:
        raise JaxoffError(
            f"{spec.module} has {len(experts)} experts; expected the {spec.count} that its router "
            "knows."
        )
    hidden = flow["hidden"]
    stackable = _stackable_weights(spec, experts)
    if stackable:
        places = np.full(spec.count, -1)
        places[list(stackable)] = np.arange(len(stackable))
        routed = {name: flow[name] for name in ("hidden", "normed", "gates")}
        routed["chosen"] = jnp.asarray(places)[flow["chosen"]]
        hidden = _add_stack_outputs(spec, list(stackable.values()), routed)
    for number, expert in enumerate(experts):
        if number not in stackable:
            gates = gates_by_expert(flow, number, 1).reshape(*hidden.shape[:-1], 1)
            hidden += gates * expert(flow["normed"])
    return hidden


def _stackable_weights(spec: "ExpertsSpec", experts: Sequence[AnyExpert]) -> dict[int, Leaves]:
    """The weights of the plain experts that are stored in the most common way, by number."""
    plain = {}
    for number, expert in enumerate(experts):
        if weights := _plain_weights(spec, expert):
            plain[number] = weights
    if not plain:
        return {}
    kinds = {number: _kind_of(weights) for number, weights in plain.items()}
    ((usual, _),) = Counter(kinds.values()).most_common(1)
    return {number: weights for number, weights in plain.items() if kinds[number] == usual}


def _plain_weights(spec: "ExpertsSpec", expert: AnyExpert) -> Leaves | None:
    """An expert's weights under the stack's names, or None if it does more than apply them."""
    if type(expert) is not Expert or expert.spec != spec:
        return None
    weights = Leaves()
    for name in spec.layers:
        layer = getattr(expert, name.rpartition(".")[2])
        if type(layer) is not Linear or hasattr(layer, "lora_a"):
            return None
        if (layer.bias is not None) != spec.bias:
            return None
        weights[kernel_of(name)] = layer.kernel.get_value()
        if layer.bias is not None:
            weights[bias_of(name)] = layer.bias.get_value()
    return weights


def _kind_of(weights: Leaves) -> Hashable:
    """It is equal for weights that can be stacked."""
    leaves, structure = jax.tree.flatten(weights)
    return structure, tuple(leaf.shape for leaf in leaves)


@partial(jax.jit, static_argnums=0)
def _add_stack_outputs(spec: "ExpertsSpec", weights: list[Leaves], flow: Flow) -> jax.Array:
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *weights)
    return on_target_platform(spec.add_outputs, stacked, 0, flow)
