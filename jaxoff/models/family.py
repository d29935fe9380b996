"""What a family's file fills in: the reading of a config into an `Architecture`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from jaxoff.core import model_classes as classes
from jaxoff.core.errors import JaxoffError
from jaxoff.models.architecture import Architecture, Norms
from jaxoff.models.chain import StageChain
from jaxoff.models.flow_sizes import FlowSizes
from jaxoff.models.head import HEAD, HeadSpec
from jaxoff.models.loaders import Loaders
from jaxoff.models.multimodal import Multimodal
from jaxoff.models.names import Renames
from jaxoff.models.parts.classifier import Classifier
from jaxoff.models.positions import Positions
from jaxoff.models.stage import Blueprint, Stage
from jaxoff.models.tasks import CausalLM
from jaxoff.models.tensor_names import TensorNames
from jaxoff.models.torch_class import ClassNames, TorchClass


class Family(ABC):
    """An instance reads one config, and is dropped once it has made its `Architecture`.

    Its attributes come in groups, each of which fills one part. That part says what they mean.
    Those that are no class variables are set by `_describe`.
    """

    model_type: ClassVar[str]
    embedding: ClassVar[str]  # the token table's name
    width: int

    # What transformers takes for keys that a config leaves out.
    defaults: ClassVar[dict[str, Any]] = {}
    # Other names for keys. In transformers they count for more than the key.
    aliases: ClassVar[dict[str, str]] = {}
    unsupported_keys: ClassVar[tuple[str, ...]] = ("per_layer_config", "configuration_files")

    # These fill the `StageChain`.
    task: CausalLM = CausalLM()
    prompt_stages: tuple[Stage, ...] = ()
    token_stages: tuple[Stage, ...]

    # These fill the `HeadSpec`.
    tied_by_default: ClassVar[bool] = True
    logit_cap: float | None = None

    # These fill the `TorchClass` and its `ClassNames`.
    torch_class: ClassVar[str]
    class_stem: ClassVar[str] = ""
    other_classes: ClassVar[tuple[classes.ModelClass, ...]] = (classes.BARE, *classes.CLASSIFIERS)
    loaders: ClassVar[Loaders]

    # These fill the `TensorNames`.
    base_prefix: ClassVar[str] = ""
    unused_tensors: str
    embedding_copies: ClassVar[tuple[str, ...]] = ()
    read_names: ClassVar[Renames] = ()
    written_names: ClassVar[Renames] = ()
    stores_transposed: ClassVar[bool] = True

    # These fill the `FlowSizes`.
    heads: int
    kv_width: int
    state_size: int = 0
    extra_flow_width: int = 0

    # These fill the `Positions`.
    max_positions: int
    position_limit: int | None = None
    extrapolates: ClassVar[bool] = False

    # These fill the `Norms`.
    norm_offset: ClassVar[float] = 0
    start_at_one: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        # What a loader does with one family says nothing of a family that is built on it.
        cls.loaders = vars(cls).get("loaders", Loaders())

    def __init__(
        self, config: Mapping[str, Any], own_head: bool, multimodal: Multimodal | None = None
    ) -> None:
        """`config` is the language model's, also where `multimodal` holds it."""
        self.multimodal = multimodal
        aliased = {key: config[alias] for alias, key in self.aliases.items() if alias in config}
        self.config = self.defaults | dict(config) | aliased
        if unsupported := [key for key in self.unsupported_keys if config.get(key)]:
            raise JaxoffError(f"The model's config sets {unsupported[0]}, which is not supported.")
        self.model_class = classes.class_in(config)
        if own_head and self.model_class is classes.BARE:
            self.model_class = None
        if self.model_class not in (None, *self.other_classes):
            raise self.class_names().unsupported_error(self.config)
        self.tied = not own_head and bool(config.get("tie_word_embeddings", self.tied_by_default))
        is_tied_bare = self.model_class is classes.BARE and self.tied
        self.predicts_tokens = self.model_class is None or is_tied_bare
        self.causal = config.get("is_causal") is not False
        self.vocab_size = self.size("vocab_size")

    @abstractmethod
    def _describe(self) -> None:
        """Set the sizes and the stages from `self.config`."""

    def _classifier_layer(self) -> tuple[str, bool]:
        """The name of a classifier's last layer, and whether it has a bias."""
        by_token = self.model_class is classes.TOKEN_CLASSIFIER
        return "score", by_token and bool(self.config.get("token_classification_bias", True))

    def _carried_prefixes(self) -> tuple[str, ...]:
        """The prefixes of the tensors that exports of a plain language model only pass on."""
        return ()

    def _implies_own_head(self) -> bool:
        """Whether the config calls for a head of its own, though it says that the head is tied."""
        return False

    def _tying(self) -> dict[str, object]:
        """The config's entries that leave no loader in doubt about the head."""
        return {"tie_word_embeddings": self.tied}

    def size(self, key: str, default: int | None = None) -> int:
        """A positive integer from the config."""
        value = self.config.get(key)
        value = default if value is None else value
        if not isinstance(value, int) or isinstance(value, bool) or value < 1:
            raise JaxoffError(
                f"The model's config has {key}={value!r}; expected a positive integer."
            )
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number from the config."""
        value = default if self.config.get(key) is None else self.config[key]
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise JaxoffError(
                f"The model's config has {key}={value!r}; expected a positive number."
            )
        return float(value)

    @classmethod
    def class_names(cls) -> ClassNames:
        return ClassNames(cls.torch_class, cls.class_stem, cls.other_classes)

    def architecture(self) -> Architecture:
        self._describe()
        head = self._head()
        torch_class = self._torch_class()
        return Architecture(
            model_type=self.model_type,
            config=self.multimodal.config if self.multimodal else self.config,
            text_config=self.config,
            tying=self._tying(),
            vocab_size=self.vocab_size,
            width=self.width,
            embedding=self.embedding,
            causal=self.causal,
            chain=self._chain(head),
            head=head,
            torch_class=torch_class,
            names=self._tensor_names(torch_class),
            sizes=FlowSizes(self.heads, self.kv_width, self.state_size, self.extra_flow_width),
            positions=Positions(self.max_positions, self.position_limit, self.extrapolates),
            norms=Norms(self.norm_offset, self.start_at_one),
        )

    def _head(self) -> HeadSpec:
        is_own = self.model_class is None and not self.tied
        return HeadSpec(
            name=HEAD if is_own else self.embedding,
            tied=self.tied,
            predicts_tokens=self.predicts_tokens,
            logit_cap=self.logit_cap,
            is_implied=self._implies_own_head(),
        )

    def _chain(self, head: HeadSpec) -> StageChain:
        token_stages = self.token_stages
        if self.model_class in classes.CLASSIFIERS:
            name, biased = self._classifier_layer()
            labels = self.size("num_labels", len(self.config.get("id2label") or ()) or 2)
            blueprint = Blueprint(Classifier, (self.width, labels, biased))
            token_stages += (Stage(name, blueprint, name),)
        return StageChain(
            name=self.model_type,
            task=self.task,
            token_stages=token_stages,
            prompt_stages=self.prompt_stages,
            tables=tuple(dict.fromkeys((self.embedding, head.name))),
            own_head_shape=(self.width, self.vocab_size) if head.is_own else None,
        )

    def _torch_class(self) -> TorchClass:
        family = self.class_names()
        name = family.name_of(self.model_class)
        if self.multimodal:
            name = self.multimodal.torch_class
        classifier = None
        if self.model_class in classes.CLASSIFIERS:
            classifier, _ = self._classifier_layer()
        return TorchClass(
            name=name,
            auto_suffix=(self.multimodal or self.model_class or self.task).auto_suffix,
            kind=self.model_class,
            classifier=classifier,
            multimodal=self.multimodal,
            loaders=self.loaders,
            family=family,
        )

    def _tensor_names(self, torch_class: TorchClass) -> TensorNames:
        return TensorNames(
            torch_class=torch_class,
            base_prefix=self.base_prefix,
            unused_tensors=self.unused_tensors,
            embedding_copies=self.embedding_copies,
            carried_prefixes=self._carried_prefixes(),
            read_names=self.read_names,
            written_names=self.written_names,
            stores_transposed=self.stores_transposed,
        )
