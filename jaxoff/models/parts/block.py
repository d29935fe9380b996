"""A block as a short sequence of residual sublayers: the one description that every algorithm works from."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxoff.models.parts.layers import Cache, Flow, matmul_dtype


class Axis(NamedTuple):
    """A logical axis: what one dimension of a weight runs over."""

    name: str
    units: int  # that must stay whole, such as heads
    fused: int = 1  # projections side by side, each over all the units


@dataclass(frozen=True)
class Sublayer:
    """`hidden + output(mix(inputs(norm(hidden)), memory_inputs(memory)))`. Layers go by their dotted names."""

    norm: str
    inputs: tuple[str, ...]
    mix: Callable[..., jax.Array]  # (flow, cache, *projections), with nothing in it to quantize
    output: str
    axes: tuple[Axis, ...]  # for each of `linears`: of an input layer's columns, and of the output layer's rows
    memory_inputs: tuple[str, ...] = ()
    carrier: str | None = None  # an input layer whose channels reach the output layer linearly, each by itself

    @property
    def attends(self) -> bool:
        return self.axes[-1].name == "heads"

    @property
    def linears(self) -> tuple[str, ...]:
        return (*self.inputs, *self.memory_inputs, self.output)


class Group(nnx.Module):
    """A named level of the Hugging Face module tree that computes nothing itself."""

    def __init__(self, **children: nnx.Module) -> None:
        for name, child in children.items():
            setattr(self, name, child)


class Block(nnx.Module):
    interleaved = 1  # a fused layer's columns come in so many runs, each with its share of every projection

    def sublayers(self) -> tuple[Sublayer, ...]:
        raise NotImplementedError

    def part(self, name: str) -> Any:
        return reduce(getattr, name.split("."), self)

    def normed(self, sublayer: Sublayer, flow: Flow) -> jax.Array:
        """What the sublayer's input layers read."""
        return self.part(sublayer.norm)(flow["hidden"])

    def projected(self, sublayer: Sublayer, flow: Flow, cache: Cache | None = None) -> dict[str, jax.Array]:
        """What its input layers write, by their names."""
        normed, of_memory = self.normed(sublayer, flow), {} if cache is None else cache
        for name in sublayer.memory_inputs:
            if name not in of_memory:
                of_memory[name] = self.part(name)(flow["memory"]).astype(matmul_dtype())
        own = {name: self.part(name)(normed) for name in sublayer.inputs}
        return own | {name: of_memory[name] for name in sublayer.memory_inputs}

    def mix(
        self, sublayer: Sublayer, flow: Flow, projected: dict[str, jax.Array], cache: Cache | None = None
    ) -> jax.Array:
        pairs = zip(sublayer.linears[:-1], sublayer.axes, strict=False)
        return sublayer.mix(
            flow, cache, *(part for name, axis in pairs for part in self._apart(projected[name], axis.fused))
        )

    def mixed(self, sublayer: Sublayer, flow: Flow, cache: Cache | None = None) -> jax.Array:
        """What the sublayer's output layer reads."""
        return self.mix(sublayer, flow, self.projected(sublayer, flow, cache), cache)

    def written(self, sublayer: Sublayer, flow: Flow, mixed: jax.Array) -> Flow:
        return flow | {"hidden": flow["hidden"] + self.part(sublayer.output)(mixed)}

    def _apart(self, fused: jax.Array, count: int) -> list[jax.Array]:
        if count == 1:
            return [fused]
        runs = fused.reshape(*fused.shape[:-1], self.interleaved, count, -1)
        return [runs[..., index, :].reshape(*fused.shape[:-1], -1) for index in range(count)]

    def through(self, sublayer: Sublayer, flow: Flow, cache: Cache | None = None) -> Flow:
        return self.written(sublayer, flow, self.mixed(sublayer, flow, cache))

    def __call__(self, flow: Flow, cache: Cache | None = None) -> Flow:
        for sublayer in self.sublayers():
            flow = self.through(sublayer, flow, cache)
        return flow
