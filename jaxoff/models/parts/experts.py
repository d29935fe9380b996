"""Routed experts: each token passes a few of many MLPs of one shape, whose outputs its router
weighs.

In `Params` each expert has leaves of its own, `experts.N.layer.kernel`. A module holds them
stacked, as `experts.layer.kernel`, and it may hold only a bank of them: a run of consecutive
experts.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.core.compute import Compute
from jaxoff.models.names import bias_of, kernel_of
from jaxoff.models.parts.dispatch import Tile, add_expert_outputs, fold_tiles, tile_size
from jaxoff.models.parts.layers import Flow, Group, activation
from jaxoff.models.parts.listed_experts import add_listed_outputs
from jaxoff.models.parts.routing import Routing, by_token, gates_by_expert
from jaxoff.models.parts.sublayer import Sublayer
from jaxoff.quant.matmul import matmul

# What a router adds to the flow: the experts' inputs, and [batch, length, per_token] each token's
# experts and gates.
ROUTED = ("normed", "chosen", "gates")

# It applies the layer of an expert that has this name, such as "up_proj", to inputs.
ApplyLayer = Callable[[str, jax.Array], jax.Array]


@dataclass(frozen=True)
class Gating:
    """An MLP's inner channels, from its gate and up projections."""

    name: str

    def __post_init__(self) -> None:
        activation(self.name)  # it refuses an unknown one

    def __call__(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        return activation(self.name)(gate) * up


@dataclass(frozen=True)
class ExpertsSpec:
    routing: Routing
    mlp_width: int
    mix: Callable[..., jax.Array]  # such as `Gating`
    module: str = "mlp.experts"  # this and the other names are within a block
    router: str = "mlp.gate"
    readers: tuple[str, ...] = ("gate_proj", "up_proj")  # or one layer with the columns of both
    writer: str = "down_proj"
    bias: bool = False
    shared: str | None = None  # an MLP that every token passes
    shared_width: int = 0
    shared_gate: str | None = None  # a sigmoid gate on it
    # The entry of the flow that holds the residual stream, while the experts add to "hidden".
    stream: str = "hidden"
    # Transformers reads checkpoints with a tensor for each expert, and so packed ones.
    loads_apart: bool = True
    # A checkpoint's stack is [experts, in, out], and not [experts, out, in].
    stacks_kernels: bool = False

    @property
    def count(self) -> int:
        return self.routing.experts

    @property
    def layers(self) -> tuple[str, ...]:
        """The names of the stack's layers."""
        return tuple(f"{self.module}.{name}" for name in (*self.readers, self.writer))

    @property
    def active_share(self) -> float:
        return self.routing.per_token / self.count

    def of_expert(self, name: str, expert: int) -> str:
        """One expert's name for what has `name` in the stack."""
        return f"{self.module}.{expert}{name.removeprefix(self.module)}"

    @property
    def holder(self) -> str:
        """The module that holds the router and the experts.

        It is empty if the block itself does.
        """
        return self.module.rpartition(".")[0]

    def layer_shapes(self, width: int) -> dict[str, tuple[int, int]]:
        """The shapes of one expert's kernels."""
        readers = dict.fromkeys(self.readers, (width, 2 * self.mlp_width // len(self.readers)))
        return readers | {self.writer: (self.mlp_width, width)}

    def stack(self, width: int) -> nnx.Module:
        def layer(rows: int, columns: int) -> Group:
            kernel = nnx.Param(jnp.zeros((self.count, rows, columns)))
            if self.bias:
                return Group(kernel=kernel, bias=nnx.Param(jnp.zeros((self.count, columns))))
            return Group(kernel=kernel)

        return Group(**{name: layer(*shape) for name, shape in self.layer_shapes(width).items()})

    def inner_by(self, apply: ApplyLayer, inputs: jax.Array) -> jax.Array:
        return self.mix(*(apply(reader, inputs) for reader in self.readers))

    def output_by(self, apply: ApplyLayer, inputs: jax.Array) -> jax.Array:
        return apply(self.writer, self.inner_by(apply, inputs))

    def inner(self, compute: Compute, weights: Mapping[str, Any], inputs: jax.Array) -> jax.Array:
        """`weights` are one expert's, under the stack's names."""
        return self.inner_by(partial(self._apply, compute, weights), inputs)

    def output(self, compute: Compute, weights: Mapping[str, Any], inputs: jax.Array) -> jax.Array:
        return self.output_by(partial(self._apply, compute, weights), inputs)

    def gated_output(
        self, compute: Compute, weights: Mapping[str, Any], inputs: jax.Array, gates: jax.Array
    ) -> jax.Array:
        return gates[:, None] * self.output(compute, weights, inputs)

    def add_outputs(
        self, compute: Compute, stacked: Mapping[str, Any], first: Any, flow: Flow
    ) -> jax.Array:
        """The flow's hidden state, with what a bank adds to it.

        `first` is the number of the bank's first expert.
        """
        total = by_token(flow["hidden"])
        inputs = by_token(flow["normed"])
        gates = gates_by_expert(flow, first, bank_size(stacked))
        size = tile_size(len(inputs), self.active_share)
        total = add_expert_outputs(
            partial(self.gated_output, compute), size, total, stacked, inputs, gates
        )
        return total.reshape(flow["hidden"].shape)

    def inner_peaks(
        self, compute: Compute, stacked: Mapping[str, Any], first: Any, flow: Flow
    ) -> jax.Array:
        """The largest inner channel of each expert of a bank, over its own tokens."""
        inputs = by_token(flow["normed"])
        gates = gates_by_expert(flow, first, bank_size(stacked)) * flow["mask"].ravel()

        def add(peaks: jax.Array, tile: Tile) -> jax.Array:
            own = self.inner(compute, tile.of_expert(stacked), tile.of_tokens(inputs))
            is_own = tile.of_tokens(tile.of_expert(gates)) != 0
            return peaks.at[tile.expert].max(jnp.where(is_own[:, None], jnp.abs(own), 0).max())

        start = jnp.zeros_like(gates[:, 0])
        return fold_tiles(add, start, gates != 0, tile_size(len(inputs), self.active_share))

    def input_energies(
        self, compute: Compute, stacked: Mapping[str, Any], first: Any, flow: Flow
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """For each expert of a bank, over its own tokens: the sums of squares of its inputs and of
        its inner channels, and the number of those tokens.
        """
        inputs = by_token(flow["normed"])
        sent = gates_by_expert(flow, first, bank_size(stacked)) * flow["mask"].ravel() != 0

        def add(sums: tuple[jax.Array, ...], tile: Tile) -> tuple[jax.Array, ...]:
            own = tile.of_tokens(inputs)
            inner = self.inner(compute, tile.of_expert(stacked), own)
            is_own = tile.of_tokens(tile.of_expert(sent))[:, None]
            return tuple(
                total.at[tile.expert].add(jnp.where(is_own, values**2, 0).sum(axis=0))
                for total, values in zip(sums, (own, inner), strict=True)
            )

        start = tuple(jnp.zeros((len(sent), size)) for size in (inputs.shape[1], self.mlp_width))
        read, inner = fold_tiles(add, start, sent, tile_size(len(inputs), self.active_share))
        return read, inner, sent.sum(axis=1)

    def _apply(
        self, compute: Compute, weights: Mapping[str, Any], name: str, inputs: jax.Array
    ) -> jax.Array:
        layer = f"{self.module}.{name}"
        return matmul(inputs, weights[kernel_of(layer)], compute) + weights.get(bias_of(layer), 0)


def bank_size(stacked: Any) -> int:
    return len(jax.tree.leaves(stacked)[0])


@dataclass(frozen=True)
class RoutedExperts(Sublayer):
    """It follows a router. Its layers are fitted expert by expert."""

    spec: ExpertsSpec
    first: Any = 0  # `Blueprint.bind` sets it, for a bank

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.spec.module,)

    def finish(self, flow: Flow, inner: None) -> Flow:
        spec = self.spec
        block = self.block
        if block.calls_modules:
            return flow | {"hidden": add_listed_outputs(spec, block.part(spec.module), flow)}
        names = [kernel_of(layer) for layer in spec.layers]
        if spec.bias:
            names += [bias_of(layer) for layer in spec.layers]
        stacked = {name: block.part(name).get_value() for name in names}
        return flow | {"hidden": spec.add_outputs(block.compute, stacked, self.first, flow)}
