"""A linear layer whose weights stay packed, and are unpacked for the length of each matmul."""

import math
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch.utils.checkpoint import checkpoint

from jaxoff.core.errors import JaxoffError

WORD_BITS = 32


def unpack(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """int32 [rows, words] -> [rows, count]: a little-endian bit stream along each row."""
    starts = torch.arange(count, device=words.device) * bits
    stream = torch.nn.functional.pad(words.contiguous().view(torch.uint8), (0, 1))
    # A code lies within two neighbouring bytes.
    pairs = stream[:, starts // 8].int() | stream[:, starts // 8 + 1].int() << 8
    return pairs >> (starts % 8).int() & (2**bits - 1)


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    stream = (
        codes.to(torch.uint8)[..., None] >> torch.arange(bits, dtype=torch.uint8) & 1
    ).flatten(1)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[1] % WORD_BITS)).unflatten(
        1, (-1, 8)
    )
    return (
        (stream << torch.arange(8, dtype=torch.uint8)).sum(-1, dtype=torch.uint8).view(torch.int32)
    )


def packed_length(count: int, bits: int) -> int:
    return math.ceil(count * bits / WORD_BITS)


class _NoDenseWeightError(JaxoffError, AttributeError):
    """An `AttributeError` too, so that `hasattr` can still ask."""


@dataclass(frozen=True)
class PackedWeight:
    """Where a packed layer's `weight` would be. It tells PEFT the device, and refuses to be read or
    changed.

    A dense copy would take PEFT's in-place merge without a word, and then be thrown away.
    """

    shape: torch.Size
    device: torch.device
    dtype: torch.dtype  # the codes', so that PEFT leaves its adapters in float32

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoDenseWeightError(
            "A packed layer has no dense weight to read or to merge an adapter into "
            f"(weight.{name}). Save the adapter with save_pretrained. Then `jaxoff export ADAPTER "
            "OUT` merges it, and `jaxoff quantize ADAPTER OUT` also quantizes the result."
        )


class PackedLinear(torch.nn.Linear):
    """A `Linear`, so that PEFT wraps it.

    `codes` are [out, words]; `scales` and `zero_points` are [out, groups].
    """

    def __init__(
        self,
        in_features: int,
        bits: int,
        codes: torch.Tensor,
        scales: torch.Tensor,
        zero_points: torch.Tensor | None,
        activation_bits: int | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)  # Linear's own would make a dense weight
        self.in_features = in_features
        self.out_features = len(codes)
        self.bits = bits
        self.activation_bits = activation_bits
        self.register_buffer("codes", codes.contiguous())
        self.register_buffer("scales", scales.contiguous())
        self.register_buffer(
            "zero_points", None if zero_points is None else zero_points.to(torch.uint8).contiguous()
        )
        self.register_parameter("bias", None)

    @property
    def weight(self) -> PackedWeight:
        return PackedWeight(
            torch.Size((self.out_features, self.in_features)), self.codes.device, self.codes.dtype
        )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if not inputs.requires_grad:
            return self._multiply(inputs)
        # The backward pass unpacks again. Otherwise a training would hold every layer dense until
        # then.
        return checkpoint(self._multiply, inputs, use_reentrant=False, preserve_rng_state=False)

    def _multiply(self, inputs: torch.Tensor) -> torch.Tensor:
        codes = unpack(self.codes, self.bits, self.in_features).unflatten(
            1, (self.scales.shape[1], -1)
        )
        zero = 2 ** (self.bits - 1) if self.zero_points is None else self.zero_points[..., None]
        weight = ((codes - zero) * self.scales[..., None].float()).flatten(1).to(inputs.dtype)
        if self.activation_bits:
            middle = 2 ** (self.activation_bits - 1)
            exact = inputs.float()
            scale = (exact.abs().amax(-1, keepdim=True) / (middle - 0.5)).clamp(min=2.0**-100)
            rounded = ((exact / scale).round().clamp(-middle, middle - 1) * scale).to(inputs.dtype)
            inputs = rounded.detach() + (inputs - inputs.detach())
        return torch.nn.functional.linear(inputs, weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bits={self.bits}"


class PackedExperts(torch.nn.ModuleList):
    """In place of transformers' stacks.

    Each expert is a module with a gate, an up and a down layer.
    """

    def __init__(self, experts: list[torch.nn.Module], act_fn: torch.nn.Module) -> None:
        super().__init__(experts)
        self.__dict__["act_fn"] = act_fn  # as a child, it would count as one more expert

    def forward(
        self, inputs: torch.Tensor, chosen: torch.Tensor, gates: torch.Tensor
    ) -> torch.Tensor:
        """`inputs` is [tokens, width], and the others are [tokens, experts a token]."""
        total = torch.zeros_like(inputs)
        for number in chosen.unique().tolist():
            tokens, places = torch.where(chosen == number)
            gate, up, down = self[number].children()
            outputs = (
                down(self.act_fn(gate(inputs[tokens])) * up(inputs[tokens]))
                * gates[tokens, places, None]
            )
            total = total.index_add(0, tokens, outputs.to(total.dtype))
        return total
