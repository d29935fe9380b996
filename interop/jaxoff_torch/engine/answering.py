"""`evaluate --answers` for models that their own PyTorch code runs."""

from collections.abc import Collection, Sequence

import numpy as np

from jaxoff.core.config import Config
from jaxoff.core.events import Progress
from jaxoff.data.samples import Samples
from jaxoff.data.tokenizing import Example
from jaxoff.jobs.answers import compare_answers
from jaxoff.runtime.agreement import AnswerEvaluation
from jaxoff.runtime.distance import check_same_shape
from jaxoff.runtime.run import Run
from jaxoff.runtime.scoring import TokenScores
from jaxoff_torch.engine.batches import text_samples
from jaxoff_torch.engine.evaluating import Named, outputs_of
from jaxoff_torch.engine.generating import ready_to_write, write_after
from jaxoff_torch.engine.layers import find_layers
from jaxoff_torch.engine.measures import scores_by_sample
from jaxoff_torch.engine.model import TorchModel
from jaxoff_torch.engine.needs import Sizes, place_whole, weight_room
from jaxoff_torch.engine.resolving import machine_of
from jaxoff_torch.engine.weights import Supply


def evaluate_answers(
    models: Sequence[Named], reference: TorchModel, cfg: Config, max_new_tokens: int | None
) -> list[AnswerEvaluation]:
    runner = _TorchRunner(models, reference, cfg)
    return compare_answers(runner, models, reference, cfg, max_new_tokens)


class _TorchRunner:
    """A `Runner` that takes each row alone, since not every model computes rightly with padding."""

    def __init__(self, models: Sequence[Named], reference: TorchModel, cfg: Config) -> None:
        self._models = models
        self._reference = reference
        self._machine = machine_of(cfg)

    def prepare(self, examples: Sequence[Example], new_tokens: int) -> None:
        for _, model in self._models:
            check_same_shape((model.text_side.vocab_size,), (self._reference.text_side.vocab_size,))
        self._place_scoring(max(each.size for each in examples) + new_tokens)

    def write(
        self, index: int, prompts: Sequence[np.ndarray], count: int, endings: Collection[int]
    ) -> list[np.ndarray]:
        name, model = [*self._models, ("the reference", self._reference)][index]
        task = f"Writing the answers of {name}"
        answers: list[np.ndarray] = []
        self._machine.notify(Progress(task, 0, len(prompts)))
        with ready_to_write(self._machine, model, prompts, count):
            for prompt in prompts:
                answers.append(write_after(model, prompt, lambda new: new[-1] in endings))
                self._machine.notify(Progress(task, len(answers), len(prompts)))
        return answers

    def score(self, examples: Sequence[Example]) -> list[list[TokenScores]]:
        reference = self._reference
        batches = [text_samples(Samples.of([each], reference))[0] for each in examples]
        room = weight_room(self._place_scoring(max(each.size for each in examples)))
        scores = []
        with reference.weights.supplied(Supply(self._machine.compute, room)):
            for name, model in self._models:
                task = f"Evaluating {name}"
                with model.weights.supplied(Supply(self._machine.compute, room)):
                    outputs = outputs_of(model, reference, batches, task, self._machine.notify)
                    scores.append(list(scores_by_sample(outputs)))
        return scores

    def _place_scoring(self, tokens: int) -> Run:
        sizes = Sizes.of(self._reference, find_layers(self._reference)[0])
        return place_whole(self._machine, sizes, sizes.scoring(tokens), forms=2)
