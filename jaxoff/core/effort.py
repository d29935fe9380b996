"""What each `effort` stands for, where the settings leave it open.

A narrow model is cheap to fit, and has many tokens for each channel, so all the steps of the
method pay. A wide one gets only those that pay there: docs/benchmarks.md has their prices.
"""

import math
from typing import NamedTuple


class Effort(NamedTuple):
    """Each pair of counts is for a CPU, and then for an accelerator.

    Attributes:
        drawn: samples from the data.
        written: samples that the model writes, where there is no data.
        annealing_steps: of the solve, or None for those of the method.
        second_stream_from: the tokens for each channel from which on a solve also follows the
            quantized stream.
        weighed: the samples that the backward walk reads, or more if they are short.
    """

    method: str
    e2e_epochs: int
    drawn: tuple[int, int]
    written: tuple[int, int]
    annealing_steps: int | None = None
    second_stream_from: float = 0
    weighed: int = 16


EFFORTS = {
    "fast": Effort("solve", 0, drawn=(64, 64), written=(64, 128)),
    "normal": Effort("block_ap", 0, drawn=(64, 128), written=(128, 256)),
    "best": Effort("block_ap", 1, drawn=(256, 512), written=(512, 2048)),
}
LEAST_WIDE = 1024  # channels of the residual stream
WIDE_EFFORTS = {
    "fast": Effort("solve", 0, (64, 64), (64, 64), 6, math.inf, weighed=8),
    "normal": Effort("solve", 0, (64, 128), (64, 96), 8, 8, weighed=8),
    "best": Effort("solve", 0, (256, 512), (256, 1024), 12, 8, weighed=32),
}
# A wide model gets this below `best` on a grid of so many bits, where little is left to gain.
LEAST_FINE_BITS = 6
FINE_EFFORT = Effort("solve", 0, (16, 16), (16, 32), 3, math.inf, weighed=4)
MOST_TRAINED_BITS = 2.9  # on average. Up to there a wide model gets Block-AP too.

DRAWN_LENGTH = 256, 2048
WRITTEN_LENGTH = 256, 512  # shorter, since each token takes a whole walk
OWN_SHARE = 1 / 3  # of the tokens, beside text that is given
