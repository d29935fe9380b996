"""How each block is fitted, with no setting left open."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import optax

from jaxoff.core.config import Loss

_LEAST_GAIN = 0.005  # of a block's held-out loss, for which its training is worth the time
_PATIENCE = 2  # so many trained blocks in a row must gain less than that for a pause
_PAUSE = 4  # blocks


@dataclass(frozen=True)
class BlockTraining:
    """Block-AP's settings.

    Attributes:
        raw_units: weights and scales are trained as they are, and not in grid steps and logs.
        optimizer: the user's own, in place of Adam and its two rates.
        early_stop: the epochs without a better held-out loss after which it stops, or 0.
        may_pause: it is left out for a few blocks once it has stopped gaining on the solve.
    """

    epochs: int
    weight_lr: float
    quant_lr: float
    raw_units: bool = False
    optimizer: optax.GradientTransformation | None = None
    early_stop: int = 0
    may_pause: bool = False


@dataclass(frozen=True)
class Method:
    """Plain rounding is always a candidate. The solve and Block-AP may each add more.

    Attributes:
        annealing_steps: of the solve, or None if there is no solve.
        training: Block-AP's, or None if there is no training.
        loss: by which a block is trained, and by which its candidates are compared.
        rows: the samples of a batch.
        validation: the share of the samples that is held out for that comparison.
        has_second_stream: the training samples also pass the quantized blocks, so that each layer
            can make up for the error before it.
        is_thin: the solve sketches the widest inputs, and weighs only the outputs of heads. With
            one stream it always does.
    """

    name: str
    annealing_steps: int | None
    training: BlockTraining | None
    loss: Loss
    rows: int
    validation: float
    has_second_stream: bool = True
    is_thin: bool = False

    @property
    def solves(self) -> bool:
        return self.annealing_steps is not None

    @property
    def trains(self) -> bool:
        return self.training is not None

    @property
    def only_rounds(self) -> bool:
        return not (self.solves or self.trains)

    @property
    def epochs(self) -> int:
        return self.training.epochs if self.training else 0

    @property
    def early_stop(self) -> int:
        return self.training.early_stop if self.training else 0

    def after(self, gains: Sequence[float | None]) -> "Method":
        """The method for the next block, from the `training_gain` of each block before it.

        Where the training has stopped gaining it pauses, and is then tried on one block again.
        """
        if self.training is None or not self.training.may_pause:
            return self
        last = [gain for gain in gains if gain is not None][-_PATIENCE:]
        is_stale = len(last) == _PATIENCE and max(last) < _LEAST_GAIN
        was_tried_lately = any(gain is not None for gain in gains[-_PAUSE:])
        if is_stale and was_tried_lately:
            return replace(self, training=None)
        return self
