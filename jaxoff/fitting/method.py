"""A method: which algorithms fit a block, and what they need together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxoff.core.config import Training
from jaxoff.fitting import block_ap
from jaxoff.fitting.problems import moments as solve
from jaxoff.models.names import kernel_of
from jaxoff.models.stage import Blueprint
from jaxoff.planning.block_needs import FLOAT, BlockSizes

_TOKENS_PER_STEP = 1024
_LEAST_STEPS = 16
_LEAST_GAIN = 0.005  # of a block's held-out loss, for which its training is worth the time
# Blocks.
_PATIENCE = 2
_PAUSE = 4


class BlockNeeds(NamedTuple):
    preparing: int  # bytes on the device, beside the block's own weights
    fitting: int  # once those have left it
    host: int
    flows: int  # that are stored for each training sample
    token_bytes: int  # that are stored beside them
    moves: int  # of a sample's flow, into a store or out of one


@dataclass(frozen=True)
class Method:
    name: str
    training: Training
    is_paused: bool = False  # Block-AP's training, which leaves its solve

    @property
    def trains(self) -> bool:
        return self.name == "block_ap" and not self.is_paused

    @property
    def solves(self) -> bool:
        return self.name == "solve" or (self.name == "block_ap" and self.training.init == "solve")

    def after(self, gains: Sequence[float | None]) -> "Method":
        """For the next block, from the `training_gain` of those before it.

        Where the training has stopped gaining on the solve it pauses, and is then tried on one
        block again.
        """
        last = [gain for gain in gains if gain is not None][-_PATIENCE:]
        is_stale = len(last) == _PATIENCE and max(last) < _LEAST_GAIN
        may_pause = self.solves and self.training.epochs == "auto"
        return replace(
            self,
            is_paused=may_pause and is_stale and any(gain is not None for gain in gains[-_PAUSE:]),
        )

    def batch_size(self, samples: int, length: int) -> int:
        """After the solve, training gains as much from a few large steps, and each step has a fixed
        cost.
        """
        if self.training.batch_size != "auto" or not self.solves:
            return self.training.rows
        return max(min(_TOKENS_PER_STEP // length, samples // _LEAST_STEPS), 1)

    def needs(self, sizes: BlockSizes) -> BlockNeeds:
        weights = sum(sizes.kernels)
        training_moves = 2 * block_ap.epochs_of(self.training) * self.trains
        rounding = sizes.packed + 2 * max(sizes.kernels) * FLOAT
        fitting = max(
            self.solves * solve.device_bytes(sizes), self.trains * block_ap.device_bytes(sizes)
        )
        if not self.solves:
            return BlockNeeds(
                rounding, fitting, 0, 3 * self.trains, 0, 4 * self.trains + training_moves
            )
        return BlockNeeds(
            preparing=max(rounding, weights * (FLOAT + sizes.operand_bytes)),
            fitting=fitting,
            # The rescaled kernels, and the latents until they are trained.
            host=(1 + self.trains) * weights * FLOAT,
            # Full precision before and after each sublayer, and the quantized stream before, within
            # and after.
            flows=2 * sizes.sublayers + 1,
            token_bytes=solve.keeps_inner(sizes.compute)
            * sizes.problems
            * sizes.widest
            * sizes.operand_bytes
            // sizes.tensor_shards,
            # For each sublayer both streams are written once and read twice. Each is read once more
            # for the block.
            moves=6 * sizes.sublayers + 2 + training_moves,
        )

    @property
    def moves_per_bank(self) -> int:
        """Of a sample's flow. Each pass reads both streams, and the last also writes them."""
        passes = 2 * self.solves + self.trains * block_ap.epochs_of(self.training) + 2
        return 0 if self.name == "rtn" else 2 * passes

    def multiply_adds(self, blueprint: Blueprint, tokens: int, length: int) -> float:
        passes = 2 * (self.training.validation if self.name == "rtn" else 1)  # both streams advance
        passes += self.trains * (3 * block_ap.epochs_of(self.training) + self.solves)
        solving = (
            solve.multiply_adds(blueprint, tokens, solve.ANNEALING_STEPS[self.name])
            if self.solves
            else 0
        )
        weights = sum(math.prod(blueprint.shapes[name]) for name in blueprint.kernels)
        rounding = 100 * weights  # with packing, at about the time of so many
        # Their targets are made when needed.
        passes += bool(blueprint.experts) * (2 * self.solves + self.trains)
        return passes * tokens * forward_multiply_adds(blueprint, length) + solving + rounding


def forward_multiply_adds(blueprint: Blueprint, length: int) -> int:
    """For one token of a sample of that length."""
    shapes = [blueprint.shapes[kernel_of(name)] for name in blueprint.layers]
    stacks = (math.prod(blueprint.shapes[name]) for name in blueprint.stacked)
    active = int(sum(stacks) * blueprint.experts.active_share) if blueprint.experts else 0
    return active + sum(map(math.prod, shapes)) + blueprint.attentions * 2 * length * shapes[0][0]
