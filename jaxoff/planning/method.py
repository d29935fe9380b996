"""From the name of a method and the user's `Training` to a `Method` with nothing left open."""

from jaxoff.core.config import Training
from jaxoff.fitting.method import BlockTraining, Method

ANNEALING_STEPS = {"solve": 9, "block_ap": 20}  # by method
# Adam's rates for the weights and for the scales, by the units and the start. After the solve there
# is little left to gain, and much to lose.
_RATES = {
    ("grid", "solve"): (4e-3, 2e-3),
    ("grid", "rtn"): (5e-3, 5e-3),
    ("raw", "solve"): (1e-5, 1e-4),
    ("raw", "rtn"): (1e-5, 1e-4),
}
_EPOCHS = {"solve": 1, "rtn": 2}  # by the start
_TOKENS_PER_STEP = 1024
_LEAST_STEPS = 16  # of an epoch


def method_of(name: str, training: Training, samples: int, length: int) -> Method:
    """For a job on so many samples of that length."""
    has_solve = solves(name, training)
    rows = training.rows
    if has_solve and training.batch_size == "auto":
        # After the solve, training gains as much from a few large steps, and each has a fixed cost.
        rows = max(min(_TOKENS_PER_STEP // length, samples // _LEAST_STEPS), 1)
    return Method(
        name=name,
        annealing_steps=ANNEALING_STEPS[name] if has_solve else None,
        training=_block_training(training) if name == "block_ap" else None,
        loss=training.loss,
        rows=rows,
        validation=training.validation,
    )


def solves(name: str, training: Training) -> bool:
    return name == "solve" or (name == "block_ap" and training.init == "solve")


def _block_training(training: Training) -> BlockTraining:
    weight_lr, quant_lr = _RATES[training.units, training.init]
    return BlockTraining(
        epochs=_EPOCHS[training.init] if training.epochs == "auto" else training.epochs,
        weight_lr=weight_lr if training.weight_lr == "auto" else training.weight_lr,
        quant_lr=quant_lr if training.quant_lr == "auto" else training.quant_lr,
        raw_units=training.units == "raw",
        optimizer=training.optimizer,
        early_stop=training.early_stop,
        may_pause=training.init == "solve" and training.epochs == "auto",
    )
