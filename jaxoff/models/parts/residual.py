"""The usual sublayer, `hidden + output(mix(inputs(norm(hidden))))`, and its variants."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax

from jaxoff.models.names import bias_of, kernel_of, scale_of
from jaxoff.models.parts.layers import Cache, Flow, without
from jaxoff.models.parts.sublayer import Axis, Folding, Problems, Sublayer, Terms


@dataclass(frozen=True)
class Residual(Sublayer):
    norm: str | None
    inputs: Mapping[str, Axis | None]  # with the axis of their columns
    mix: Callable[..., jax.Array]  # (flow, cache, *projections), with nothing in it to quantize
    output: str
    inner_axis: Axis  # of the output layer's rows
    # An input layer whose channels reach the output layer linearly, each by itself.
    value_layer: str | None = None
    _: KW_ONLY
    multiplier: float = 1  # of what it adds to the stream
    reads: str = "hidden"  # another entry of the flow, if it runs beside the sublayer before it
    drops: tuple[str, ...] = ()  # entries of the flow that nothing needs after it

    def normalize(self, flow: Flow) -> jax.Array:
        return (
            flow[self.reads] if self.norm is None else self.block.part(self.norm)(flow[self.reads])
        )

    @property
    def parts(self) -> tuple[str, ...]:
        return (*super().parts, *filter(None, [self.norm]))

    @property
    def problems(self) -> tuple[Problems, ...]:
        return Problems((tuple(self.inputs),), self._pose_inputs), Problems(
            ((self.output,),), self._pose_output, True
        )

    @property
    def axes(self) -> dict[str, tuple[Axis | None, Axis | None]]:
        return {
            **{name: (None, axis) for name, axis in self.inputs.items()},
            self.output: (self.inner_axis, None),
        }

    def inner(self, flow: Flow, cache: Cache | None = None) -> jax.Array:
        return self._mix(flow, self._project(flow, cache), cache)

    def finish(self, flow: Flow, inner: jax.Array) -> Flow:
        return without(flow, self.drops) | {
            "hidden": flow["hidden"] + self.multiplier * self._branch(inner)
        }

    @property
    def linear_writer(self) -> str | None:
        return self.output if self.block.part(self.output).bias is None else None

    @property
    def probed(self) -> tuple[str, ...]:
        """An MLP's matrices would be nearly diagonal, and large."""
        return self._projected if self.attends else ()

    def probe(
        self, flow: Flow
    ) -> tuple[Callable[[dict[str, jax.Array]], jax.Array], dict[str, jax.Array]]:
        return lambda projections: self._branch(self._mix(flow, projections)), self._project(flow)

    def foldings(self) -> tuple[Folding, ...]:
        foldings = []
        if self.norm is not None:
            norm = (scale_of(self.norm), bias_of(self.norm))
            kernels = tuple(kernel_of(name) for name in self.inputs)
            offset = getattr(self.block.part(self.norm), "offset", 0)
            # It harms q and k.
            foldings.append(Folding(norm, kernels, offset=offset, balances=not self.attends))
        if self.value_layer is not None and (axis := self.inputs[self.value_layer]):
            values = bias_of(self.value_layer), kernel_of(self.value_layer)
            foldings.append(
                Folding(
                    values,
                    (kernel_of(self.output),),
                    axis.units,
                    self.inner_axis.units // axis.units,
                )
            )
        return tuple(foldings)

    def folded_channels(self, flow: Flow, inner: jax.Array) -> list[jax.Array]:
        return [self.normalize(flow), inner][self.norm is None :][: len(self.foldings())]

    @property
    def _projected(self) -> tuple[str, ...]:
        """The layers whose outputs the mix takes."""
        return tuple(self.inputs)

    def _project(self, flow: Flow, cache: Cache | None = None) -> dict[str, jax.Array]:
        normed = self.normalize(flow)
        return {name: self.block.linear(name, normed) for name in self.inputs}

    def _mix(
        self, flow: Flow, projections: Mapping[str, jax.Array], cache: Cache | None = None
    ) -> jax.Array:
        parts = []
        for name in self._projected:
            projection = projections[name]
            axis = self.axes[name][1]
            tokens = projection.shape[:-1]
            fused = axis.fused if axis else 1
            runs = projection.reshape(
                *tokens, self.block.interleaved if fused > 1 else 1, fused, -1
            )
            parts += (
                [runs[..., index, :].reshape(*tokens, -1) for index in range(fused)]
                if fused > 1
                else [projection]
            )
        return self.mix(flow, cache, *parts)

    def _branch(self, inner: jax.Array) -> jax.Array:
        return self.block.linear(self.output, inner)

    def _pose_inputs(self, flow: Flow, before: Flow) -> list[Terms]:
        # After a norm all tokens are of one size, so they count alike. Every query reads the first
        # one's key.
        inputs = self.normalize(flow)
        return [Terms(inputs, self.normalize(before) - inputs, flow["mask"])]

    def _pose_output(
        self, flow: Flow, after: Flow, inner: jax.Array, token_weights: jax.Array
    ) -> list[Terms]:
        """It aims at the full-precision stream after the sublayer, and so also repairs the
        quantized one's drift.
        """
        return [
            Terms(
                inner,
                self._without_bias((after["hidden"] - flow["hidden"]) / self.multiplier),
                token_weights,
            )
        ]

    def _without_bias(self, outputs: jax.Array) -> jax.Array:
        bias = self.block.part(self.output).bias
        return outputs if bias is None else outputs - bias[...]


@dataclass(frozen=True, kw_only=True)
class CrossAttention(Residual):
    """Keys and values come from an encoder's output, which is normed already, and are made once for
    a cache.
    """

    memory_inputs: tuple[str, ...]

    @property
    def problems(self) -> tuple[Problems, ...]:
        queries, output = super().problems
        return queries, Problems((self.memory_inputs,), self._pose_memory), output

    @property
    def axes(self) -> dict[str, tuple[Axis | None, Axis | None]]:
        return super().axes | dict.fromkeys(self.memory_inputs, (None, self.inner_axis))

    @property
    def _projected(self) -> tuple[str, ...]:
        return (*self.inputs, *self.memory_inputs)

    def _project(self, flow: Flow, cache: Cache | None = None) -> dict[str, jax.Array]:
        kept: dict[str, Any] = {} if cache is None else cache
        for name in (name for name in self.memory_inputs if name not in kept):
            kept[name] = self.block.linear(name, flow["memory"]).astype(
                self.block.compute.cache_dtype
            )
        return super()._project(flow) | {name: kept[name] for name in self.memory_inputs}

    def _pose_memory(self, flow: Flow, before: Flow) -> list[Terms]:
        return [Terms(flow["memory"], before["memory"] - flow["memory"], flow["memory_mask"])]
