"""All that jaxoff knows of one model but its weights, in parts that callers take separately."""

import json
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxoff.core.errors import JaxoffError
from jaxoff.models.chain import StageChain
from jaxoff.models.custom.sequential import Sequential
from jaxoff.models.flow_sizes import FlowSizes
from jaxoff.models.head import HeadSpec
from jaxoff.models.loaders import ONE_HEAD_DIM
from jaxoff.models.positions import Positions
from jaxoff.models.tensor_names import TensorNames
from jaxoff.models.torch_class import TorchClass

ModelConfig = dict[str, Any]  # The entries of a config.json.
# Keys that an export rewrites or drops. What they mean for the model shows in its leaves, its class
# and its stages.
_REWRITTEN_KEYS = (
    r"_.*|transformers_.*|(torch_)?dtype|architectures|tie_word_embeddings"
    rf"|scale_decoder_outputs|text_config|{ONE_HEAD_DIM}"
)


@dataclass(frozen=True)
class Norms:
    """How a family's norms keep their gains.

    Attributes:
        offset: a norm's gains are its `scale` plus this.
        start_at_one: a pattern of the leaves that `init` fills with 1, whatever `offset` is.
    """

    offset: float
    start_at_one: str


@dataclass(frozen=True, eq=False, repr=False)
class Architecture:
    """A model of a built-in family, as its config describes it.

    Only `sequential`, equality and the hash are public.
    """

    model_type: str
    config: dict[str, Any]
    text_config: dict[str, Any]  # the language model's, which is `config` if it stands alone
    tying: Mapping[str, object]  # the entries of `text_config` that settle whether the head is tied
    vocab_size: int
    width: int
    embedding: str  # the token table's name
    causal: bool  # a token sees none of those after it
    chain: StageChain
    head: HeadSpec
    torch_class: TorchClass
    names: TensorNames
    sizes: FlowSizes
    positions: Positions
    norms: Norms

    @staticmethod
    def sequential(stages: Any) -> Sequential:
        """A model of your own, for `Config(model=...)`: its stages in order, each a pair of `where`
        and `what`.

        `where` is the dotted path of the stage's subtree in your params, or a tuple of any number
        of them. `what` is a Linen or NNX module, or a function `(*subtrees, x) -> x`. Between
        stages, `x` is an array with a leading batch axis, or a tuple of such arrays, of which the
        first is fitted.
        """
        return Sequential.of(stages)

    @property
    def writes_text(self) -> bool:
        """Whether it can go on from a first token."""
        return self.chain.task.continues_prompt and self.head.predicts_tokens and self.causal

    def check_predicts_tokens(self, job: str) -> None:
        if not self.head.predicts_tokens:
            raise JaxoffError(
                f"A {self.torch_class.name} predicts no tokens, and {job} needs a language "
                "model's head."
            )

    def _identity(self) -> Hashable:
        """It has the whole config, since `jit` hands back the first of two equal architectures."""
        entries = dict(self.text_config)
        if self.torch_class.multimodal:
            entries |= {f"outer {key}": value for key, value in self.config.items()}
        config = {
            key: value
            for key, value in entries.items()
            if not re.fullmatch(f"(outer )?({_REWRITTEN_KEYS})", key)
        }
        # In memory the keys of `id2label` are numbers, and in a file they are strings.
        as_stored = json.dumps(json.loads(json.dumps(config, default=str)), sort_keys=True)
        blueprints = tuple(stage.blueprint for stage in self.chain.stages)
        return as_stored, self.torch_class.name, self.head.tied, blueprints

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Architecture) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())


def specs_of(architecture: Architecture) -> list[Any]:
    """The spec of each block, which has its sizes and options."""
    return [stage.blueprint.spec for stage in architecture.chain.blocks]


def tying_config(architecture: Architecture) -> dict[str, object]:
    """The entries for `config` that leave no loader in doubt about the head, whatever the source's
    config said.
    """
    entries = dict(architecture.tying)
    if architecture.torch_class.multimodal:
        entries["text_config"] = architecture.config["text_config"] | entries
    return entries
