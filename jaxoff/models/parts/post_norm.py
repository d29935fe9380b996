"""A sublayer whose output is normed before it joins the stream."""

from dataclasses import dataclass

import jax

from jaxoff.models.parts.layers import Flow
from jaxoff.models.parts.residual import Residual
from jaxoff.models.parts.sublayer import Terms

# Of the mean squared gain. A channel that the norm mutes cannot make up for anything.
_RIDGE = 0.01


@dataclass(frozen=True, kw_only=True)
class PostNormResidual(Residual):
    """`hidden + post_norm(output(...))`.

    To first order, an output's error is multiplied by gains / size.
    """

    post_norm: str

    @property
    def parts(self) -> tuple[str, ...]:
        return (*super().parts, self.post_norm)

    @property
    def linear_writer(self) -> None:
        return None

    def output_directions(self, sensitivity: jax.Array) -> jax.Array:
        gains = self.block.part(self.post_norm).gains
        return sensitivity * gains * gains[:, None]

    def _branch(self, inner: jax.Array) -> jax.Array:
        return self.block.part(self.post_norm)(super()._branch(inner))

    def _pose_output(
        self, flow: Flow, after: Flow, inner: jax.Array, token_weights: jax.Array
    ) -> list[Terms]:
        """What the stream would miss is carried back through the norm, and added to the layer's
        present output.
        """
        norm = self.block.part(self.post_norm)
        outputs = super()._branch(inner)
        miss = after["hidden"] - flow["hidden"] - norm(outputs)
        inverse_size = norm.inverse_size(outputs)
        inverse_gains = norm.gains / (norm.gains**2 + _RIDGE * (norm.gains**2).mean() + 1e-30)
        target = self._without_bias(outputs + miss * inverse_gains / inverse_size)
        return [Terms(inner, target, token_weights * inverse_size[..., 0] ** 2)]
