"""The dense MLP of every family: `writer(mix(readers(x)))`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.models.parts.layers import Cache, Flow, Linear
from jaxoff.models.parts.layout import check_layout
from jaxoff.models.parts.residual import Residual
from jaxoff.models.parts.sublayer import Axis, Block


@dataclass(frozen=True)
class MLPSpec:
    width: int
    mlp_width: int
    # From the projections to the inner channels: an activation, or a `Gating`.
    mix: Callable[..., jax.Array]
    readers: tuple[str, ...] = ("gate_proj", "up_proj")
    writer: str = "down_proj"
    bias: bool = False
    fused: int = 1  # projections side by side in a reader
    multiplier: float = 1  # of what it adds to the stream

    def sublayer(
        self,
        block: Block,
        norm: str | None,
        kind: Callable[..., Residual] = Residual,
        name: str = "mlp",
    ) -> Residual:
        """For the MLP that `block` holds as `name`."""
        if block.calls_modules:
            return whole_module_sublayer(block, norm, name, self.multiplier, kind)
        axis = Axis("mlp", self.mlp_width)
        inputs = {f"{name}.{reader}": axis._replace(fused=self.fused) for reader in self.readers}
        up = f"{name}.{self.readers[1]}" if len(self.readers) > 1 else None
        return kind(
            block,
            norm,
            inputs,
            self._mix,
            f"{name}.{self.writer}",
            axis,
            up,
            multiplier=self.multiplier,
        )

    def _mix(self, flow: Flow, cache: Cache | None, *projections: jax.Array) -> jax.Array:
        return self.mix(*projections)


def whole_module_sublayer(
    block: Block,
    norm: str | None,
    name: str,
    multiplier: float,
    kind: Callable[..., Residual] = Residual,
) -> Residual:
    """`hidden + module(norm(hidden))`, whatever the module is.

    It stands where the output layer would.
    """

    def normalize(flow: Flow, cache: Cache | None) -> jax.Array:
        return sublayer.normalize(flow)

    sublayer = kind(block, norm, {}, normalize, name, Axis("width", 1), multiplier=multiplier)
    return sublayer


class MLP(nnx.Module):
    def __init__(self, spec: MLPSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        linear = partial(Linear, use_bias=spec.bias, rngs=rngs)
        for reader in spec.readers:
            setattr(self, reader, linear(spec.width, spec.fused * spec.mlp_width))
        setattr(self, spec.writer, linear(spec.mlp_width, spec.width))

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """[..., width] -> [..., width].

        A walk runs the layers one by one instead, through `MLPSpec.sublayer`.
        """
        check_layout(self)
        projections = (getattr(self, reader)(inputs) for reader in self.spec.readers)
        parts = (
            part
            for projection in projections
            for part in jnp.split(projection, self.spec.fused, axis=-1)
        )
        return getattr(self, self.spec.writer)(self.spec.mix(*parts))
