"""A block is a short sequence of sublayers. Each runs itself, and poses its linear layers as
problems to solve.

That is all that the algorithms know of a block. Layers go by their dotted names within it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import jax
from flax import nnx

from jaxoff.core.compute import Compute
from jaxoff.models.parts.layers import DEFERRED, Cache, Flow, Group, call_linear


class Axis(NamedTuple):
    """A logical axis: what one dimension of a weight runs over."""

    name: str
    units: int  # that must stay whole, such as heads
    fused: int = 1  # projections side by side, each over all the units


class Terms(NamedTuple):
    """One batch of a layer problem."""

    inputs: jax.Array  # [batch, length, in], from the quantized stream
    # What the layer should write; or if it only reads, full precision's inputs less these.
    target: jax.Array
    token_weights: jax.Array  # [batch, length]


class Problems(NamedTuple):
    """Layer problems that are posed together, since none depends on the answer to another.

    `pose(flow, before)` gets a batch of the quantized stream and of the full-precision one, before
    the sublayer. For layers that write the sublayer's output it is `pose(flow, after, inner,
    token_weights)`, with the full-precision stream after the sublayer, and how much each token's
    error counts there.
    """

    layers: tuple[tuple[str, ...], ...]  # for each problem, the layers that read its inputs
    pose: Callable[..., Sequence[Terms]]
    writes: bool = False


class Folding(NamedTuple):
    """Channels that may be divided by any factors where they are made, if their readers' rows are
    multiplied.
    """

    # Weights, whose last axis runs over the channels. The first is a vector, or absent.
    makers: tuple[str, ...]
    readers: tuple[str, ...]  # kernels
    units: int = 1  # of the channels, such as heads
    sharing: int = 1  # so many runs of a reader's rows read each unit
    offset: float = 0  # that is added to the first maker before its use
    balances: bool = True  # false where evening out the weights does harm


@dataclass(frozen=True)
class Sublayer(ABC):
    block: "Block"
    # Modules and weights of its own, beside its layers.
    others: tuple[str, ...] = field(default=(), kw_only=True)

    @property
    def problems(self) -> tuple[Problems, ...]:
        """In order of use."""
        return ()

    @property
    def axes(self) -> dict[str, tuple[Axis | None, Axis | None]]:
        """Of each layer's rows and columns."""
        return {}

    def inner(self, flow: Flow, cache: Cache | None = None) -> Any:
        """What the layers that write the output read."""
        return None

    @abstractmethod
    def finish(self, flow: Flow, inner: Any) -> Flow: ...

    def sublayers(self) -> tuple["Sublayer", ...]:
        """Where a block is cut, a sublayer stands for one."""
        return (self,)

    def __call__(self, flow: Flow, cache: Cache | None = None) -> Flow:
        return self.finish(flow, self.inner(flow, cache))

    @property
    def layers_by_input(self) -> tuple[tuple[str, ...], ...]:
        """For each problem, in order of use, the layers that read its inputs."""
        return tuple(layers for problems in self.problems for layers in problems.layers)

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(layer for layers in self.layers_by_input for layer in layers)

    @property
    def parts(self) -> tuple[str, ...]:
        """The modules that no other sublayer uses."""
        return (*self.others, *self.layers)

    @property
    def linear_writer(self) -> str | None:
        """The layer to whose kernel all that the sublayer adds to the stream is proportional, if
        there is one.
        """
        return None

    @property
    def attends(self) -> bool:
        return any(axis and axis.name == "heads" for pair in self.axes.values() for axis in pair)

    @property
    def probed(self) -> tuple[str, ...]:
        """The layers for which it pays to measure which directions of their outputs matter."""
        return ()

    def probe(
        self, flow: Flow
    ) -> tuple[Callable[[dict[str, jax.Array]], jax.Array], dict[str, jax.Array]]:
        """What the sublayer adds to the stream, as a function of those layers'
        outputs; and these.
        """
        raise NotImplementedError

    def output_directions(self, sensitivity: jax.Array) -> jax.Array:
        """For the layers that write, from the residual stream's [width, width] matrix of directions
        that matter.
        """
        return sensitivity

    def foldings(self) -> tuple[Folding, ...]:
        return ()

    def folded_channels(self, flow: Flow, inner: Any) -> Sequence[jax.Array]:
        """For each folding, what its readers read."""
        return ()


@dataclass(frozen=True)
class Step(Sublayer):
    """One with nothing to quantize, such as a router."""

    function: Callable[[Flow], Flow]

    def finish(self, flow: Flow, inner: None) -> Flow:
        return self.function(flow)


class Block(nnx.Module):
    # Other names of its class, in transformers and in LoRA-GA.
    aliases: ClassVar[tuple[str, ...]] = ()
    compute = Compute()  # `Blueprint.bind` sets these two
    # A fused layer's columns come in so many runs, each with its share of every projection.
    interleaved = 1

    @property
    def calls_modules(self) -> bool:
        """Whether it runs for a `LanguageModel`, where a user's module may stand for an MLP or a
        layer.
        """
        return self.compute == DEFERRED

    @property
    def needs(self) -> tuple[str, ...]:
        """The entries of the flow that it reads, beside the hidden state, the mask and the
        positions.
        """
        return ()

    def sublayers(self) -> tuple[Sublayer, ...]:
        raise NotImplementedError

    def part(self, name: str) -> Any:
        return reduce(getattr, name.split("."), self)

    def add(self, name: str, module: nnx.Module) -> None:
        """`name` may have one level above the module's own."""
        level, _, last = name.rpartition(".")
        if level and not hasattr(self, level):
            setattr(self, level, Group())
        setattr(self.part(level) if level else self, last, module)

    def linear(self, name: str, inputs: jax.Array) -> jax.Array:
        return call_linear(self.part(name), inputs, self.compute)

    def __call__(self, flow: Flow, cache: Cache | None = None) -> Flow:
        return reduce(lambda flow, sublayer: sublayer(flow, cache), self.sublayers(), flow)
