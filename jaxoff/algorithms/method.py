"""A method: which algorithms fit a block, and what they need together."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jaxoff.algorithms import block_ap, solve
from jaxoff.algorithms.sizes import FLOAT, BlockSizes
from jaxoff.core.config import Training
from jaxoff.models.stage import Blueprint

_TOKENS_PER_STEP, _LEAST_STEPS = 1024, 16


class BlockNeeds(NamedTuple):
    device: int  # bytes
    host: int
    flows: int  # that are stored for each training sample
    token_bytes: int  # that are stored beside them
    moves: int  # of a sample's flow, into a store or out of one


@dataclass(frozen=True)
class Method:
    name: str
    training: Training

    @property
    def trains(self) -> bool:
        return self.name == "block_ap"

    @property
    def solves(self) -> bool:
        return self.name == "solve" or (self.trains and self.training.init == "solve")

    def batch_size(self, samples: int, length: int) -> int:
        """After the solve, training gains as much from a few large steps, and each step has a fixed cost."""
        if self.training.batch_size != "auto" or not self.solves:
            return self.training.rows
        return max(min(_TOKENS_PER_STEP // length, samples // _LEAST_STEPS), 1)

    def needs(self, sizes: BlockSizes) -> BlockNeeds:
        rounding = sizes.packed + 2 * max(sizes.kernels) * FLOAT
        device = max(rounding, self.solves * solve.device_bytes(sizes), self.trains * block_ap.device_bytes(sizes))
        training_moves = 2 * block_ap.epochs_of(self.training) * self.trains
        if not self.solves:
            return BlockNeeds(device, 0, 3 * self.trains, 0, 4 * self.trains + training_moves)
        # The rescaled kernels wait on the host. Stored are full precision before and after each sublayer, the
        # quantized stream before, within and after, and what a sublayer's last layers read.
        inner = sizes.keeps_inner * sizes.problems * sizes.widest * sizes.operand_bytes // sizes.tensor_shards
        # For each sublayer both streams are written once and read twice, and the quantized one is read once more.
        moves = 6 * sizes.sublayers + 2 + training_moves
        return BlockNeeds(device, sum(sizes.kernels) * FLOAT, 2 * sizes.sublayers + 1, inner, moves)

    def multiply_adds(self, blueprint: Blueprint, tokens: int, length: int) -> float:
        passes = 2 * (self.training.validation if self.name == "rtn" else 1)  # both streams advance
        passes += self.trains * (3 * block_ap.epochs_of(self.training) + self.solves)
        solving = solve.multiply_adds(blueprint, tokens, solve.ANNEALING_STEPS[self.name]) if self.solves else 0
        rounding = 100 * forward_multiply_adds(blueprint, 0)  # with packing, at about the time of so many
        return passes * tokens * forward_multiply_adds(blueprint, length) + solving + rounding


def forward_multiply_adds(blueprint: Blueprint, length: int) -> int:
    """For one token of a sample of that length."""
    shapes = [blueprint.shapes[f"{name}.kernel"] for name in blueprint.layers]
    return sum(map(math.prod, shapes)) + blueprint.attentions * 2 * length * shapes[0][0]
