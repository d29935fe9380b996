"""The interface between a model family and the rest of jaxoff."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import KeysView, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import jax

from jaxoff.core import model_classes as classes
from jaxoff.core.compute import Compute, on_target_platform
from jaxoff.core.errors import JaxoffError
from jaxoff.models.custom.sequential import Sequential
from jaxoff.models.loaders import Loaders
from jaxoff.models.multimodal import IN_LANGUAGE_MODEL, Multimodal
from jaxoff.models.names import Leaves, Renames, is_kernel_name, kernel_of, rename
from jaxoff.models.parts.classifier import Classifier, at_last_token
from jaxoff.models.parts.experts import ExpertsSpec
from jaxoff.models.parts.layers import Flow, soft_cap
from jaxoff.models.parts.sublayer import Axis
from jaxoff.models.stage import Blueprint, Stage, factor_names
from jaxoff.models.tasks import CausalLM
from jaxoff.quant.matmul import matmul
from jaxoff.quant.qarray import is_quantized

HEAD = "lm_head.kernel"
# Keys that an export rewrites or drops. What they mean for the model shows in its leaves, its class
# and its stages.
_REWRITTEN_KEYS = (
    r"_.*|transformers_.*|(torch_)?dtype|architectures|tie_word_embeddings"
    r"|scale_decoder_outputs|text_config"
)


class Architecture(ABC):
    """A model as a chain of stages, and its table of names. It knows nothing of quantization or
    files.

    The last stage gives the hidden state that the head, a plain matrix, turns into logits. In a
    class without such a head, it gives the output itself.
    """

    model_type: ClassVar[str]
    loaders: ClassVar[Loaders]
    torch_class: ClassVar[str]  # the language model's
    class_stem: ClassVar[str] = ""  # of the other classes' names, where it is not that one's
    embedding: ClassVar[str]  # the token table's name
    task: CausalLM = CausalLM()
    other_classes: ClassVar[tuple[classes.ModelClass, ...]] = (classes.BARE, *classes.CLASSIFIERS)
    # What transformers takes for keys that a config leaves out.
    defaults: ClassVar[dict[str, Any]] = {}
    # Other names for keys. In transformers they count for more than the key.
    aliases: ClassVar[dict[str, str]] = {}
    unsupported_keys: ClassVar[tuple[str, ...]] = ("per_layer_config", "configuration_files")
    extrapolates: ClassVar[bool] = False  # it may be given samples longer than `max_positions`
    norm_offset: ClassVar[float] = 0  # a norm's gains are its `scale` plus this
    tied_by_default: ClassVar[bool] = True
    stores_transposed: ClassVar[bool] = True  # PyTorch keeps the blocks' kernels as [out, in]
    base_prefix: ClassVar[str] = ""  # checkpoints of the headless model leave it out
    unused_tensors: str  # pattern of the tensors in checkpoints that PyTorch ignores too
    # Other names under which checkpoints repeat the table.
    embedding_copies: ClassVar[tuple[str, ...]] = ()
    # Patterns and their replacements, in turn: from other names of tensors to ours, and from ours
    # to a checkpoint's.
    read_names: ClassVar[Renames] = ()
    written_names: ClassVar[Renames] = ()
    # Pattern of the leaves that `init` fills with 1, whatever `norm_offset` is.
    start_at_one: ClassVar[str] = ""

    vocab_size: int
    width: int
    heads: int
    kv_width: int  # of one token's keys
    state_size: int = 0  # of a block's recurrent state, for one sample
    extra_flow_width: int = 0  # the most that a token has in the flow, beside its hidden state
    max_positions: int  # the longest sample that the model was made for
    position_limit: int | None = None  # beyond it the model cannot run at all
    logit_cap: float | None = None  # a soft one
    causal: bool = True  # a token sees none of those after it
    model_class: classes.ModelClass | None = None  # None: the language model
    classifier: str | None = None  # the name of its layer
    # The class that holds this language model beside other towers.
    multimodal: Multimodal | None = None
    # An encoder: they read the prompt once, and their output joins the flow.
    prompt_stages: tuple[Stage, ...] = ()
    # Every new token passes these, and their residual stream reaches the head.
    token_stages: tuple[Stage, ...]

    def __init_subclass__(cls) -> None:
        # What a loader does with one family says nothing of a family that is built on it.
        cls.loaders = vars(cls).get("loaders", Loaders())

    def __init__(
        self, config: Mapping[str, Any], own_head: bool, multimodal: Multimodal | None = None
    ) -> None:
        self.multimodal = multimodal
        aliased = {key: config[alias] for alias, key in self.aliases.items() if alias in config}
        self.text_config = self.config = self.defaults | dict(config) | aliased
        if unsupported := [key for key in self.unsupported_keys if config.get(key)]:
            raise JaxoffError(f"The model's config sets {unsupported[0]}, which is not supported.")
        found = classes.class_in(config)
        self.model_class = None if own_head and found is classes.BARE else found
        if self.model_class not in (None, *self.other_classes):
            raise self.unsupported_class_error()
        self.tied = not own_head and bool(config.get("tie_word_embeddings", self.tied_by_default))
        self.causal = config.get("is_causal") is not False
        self.vocab_size = self.size("vocab_size")
        self._describe()
        if self.model_class in classes.CLASSIFIERS:
            self.classifier, biased = self._classifier_layer()
            labels = self.size("num_labels", len(config.get("id2label") or ()) or 2)
            blueprint = Blueprint(Classifier, (self.width, labels, biased))
            self.token_stages += (Stage(self.classifier, blueprint, self.classifier),)
        if multimodal:
            self.config = multimodal.config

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

    @abstractmethod
    def _describe(self) -> None:
        """Set the sizes and the stages from `self.config`."""

    def _classifier_layer(self) -> tuple[str, bool]:
        """Its name, and whether it has a bias."""
        by_token = self.model_class is classes.TOKEN_CLASSIFIER
        return "score", by_token and bool(self.config.get("token_classification_bias", True))

    @classmethod
    def name_of(cls, model_class: classes.ModelClass | None) -> str:
        """In transformers."""
        stem = cls.class_stem or re.split("For|LMHead", cls.torch_class)[0]
        return stem + model_class.suffix if model_class else cls.torch_class

    @property
    def class_name(self) -> str:
        return self.multimodal.torch_class if self.multimodal else self.name_of(self.model_class)

    @property
    def auto_suffix(self) -> str:
        """What follows "AutoModel" in the name of the class that loads it."""
        return (self.multimodal or self.model_class or self.task).auto_suffix

    def unsupported_class_error(self) -> JaxoffError:
        supported = ", ".join(map(self.name_of, (None, *self.other_classes)))
        return JaxoffError(
            f"The class {classes.class_name_in(self.config)!r} is not supported. Supported: "
            f"{supported}."
        )

    @property
    def predicts_tokens(self) -> bool:
        """A bare model does too if its table is tied: that is all of its head."""
        return self.model_class is None or (self.model_class is classes.BARE and self.tied)

    @property
    def has_own_head(self) -> bool:
        return self.model_class is None and not self.tied

    @property
    def writes_text(self) -> bool:
        """Whether it can go on from a first token."""
        return self.task.continues_prompt and self.predicts_tokens and self.causal

    def check_predicts_tokens(self, job: str) -> None:
        if not self.predicts_tokens:
            raise JaxoffError(
                f"A {self.class_name} predicts no tokens, and {job} needs a language model's head."
            )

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
        """A positive one from the config."""
        value = default if self.config.get(key) is None else self.config[key]
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise JaxoffError(
                f"The model's config has {key}={value!r}; expected a positive number."
            )
        return float(value)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.prompt_stages + self.token_stages

    @property
    def blocks(self) -> tuple[Stage, ...]:
        return tuple(stage for stage in self.stages if stage.blueprint.is_block)

    @property
    def head(self) -> str:
        """The name of the leaf that makes the logits."""
        return HEAD if self.has_own_head else self.embedding

    @property
    def tables(self) -> tuple[str, ...]:
        """The leaves that have an entry for each token."""
        return tuple(dict.fromkeys((self.embedding, self.head)))

    def cache_bytes(self, length: int, itemsize: int) -> int:
        """The most that one attention keeps of one sample."""
        return max(2 * length * self.kv_width * itemsize, 4 * self.state_size)

    def logits(self, leaves: Leaves, batch: Mapping[str, Any]) -> Any:
        """The whole model as one traceable function."""
        flow = self.task.first_flow(batch)
        for stage in self.stages:
            flow = _run_stage(stage.blueprint, stage.weights(leaves), flow)
        if not self.predicts_tokens:
            return self.pool(flow["hidden"], batch["input_ids"])
        return soft_cap(
            _run_head(flow["hidden"], self.head_columns(leaves[self.head])), self.logit_cap
        )

    def pool(self, per_token: jax.Array, input_ids: Any) -> jax.Array:
        """The output of a class that predicts no tokens, from that of its last stage."""
        if self.model_class is not classes.SEQUENCE_CLASSIFIER:
            return per_token
        return at_last_token(per_token, input_ids, self.config.get("pad_token_id"))

    def head_columns(self, head: Any, start: int = 0, stop: int | None = None) -> Any:
        """[width, stop - start]: the part of that leaf for a range of the vocabulary."""
        if is_quantized(head):
            return head.columns(slice(start, stop))
        return head[start:stop].T if self.tied else head[:, start:stop]

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every leaf's shape, in order of use."""
        shapes = {
            full: stage.blueprint.shapes[name][name in stage.stacks :]
            for stage in self.stages
            for full, name in stage.leaves.items()
        }
        return shapes | {HEAD: (self.width, self.vocab_size)} if self.has_own_head else shapes

    @cached_property
    def axes(self) -> dict[str, tuple[Axis | None, ...]]:
        """Every leaf's logical axes. They are empty if it has none."""
        axes = {
            full: () if name in stage.stacks else stage.blueprint.axes.get(name, ())
            for stage in self.stages
            for full, name in stage.leaves.items()
        }
        # Between walks each expert is split by itself, since it is a leaf of its own.
        axes |= {
            kernel_of(layer): (None, Axis("mlp", self.shapes[kernel_of(layer)][1]))
            for layer in self.expert_layers
        }
        return (
            axes | {HEAD: (None, Axis("vocabulary", self.vocab_size))}
            if self.has_own_head
            else axes
        )

    @cached_property
    def layers(self) -> KeysView[str]:
        """The names of the layers that can be quantized, in order of use."""
        return dict.fromkeys(layer for stage in self.blocks for layer in stage.layers).keys()

    @cached_property
    def expert_layers(self) -> KeysView[str]:
        """Those of them that are routed experts'."""
        return dict.fromkeys(layer for stage in self.blocks for layer in stage.expert_layers).keys()

    @cached_property
    def experts(self) -> ExpertsSpec | None:
        """All blocks that have routed experts have the same kind."""
        return next(filter(None, (stage.blueprint.experts for stage in self.blocks)), None)

    @property
    def layers_by_input(self) -> list[list[str]]:
        """Those that runtimes fuse: the layers that read the same inputs, and all of a block's
        routed experts.
        """
        posed = (
            (stage, each)
            for stage in self.blocks
            for part in stage.blueprint.sublayers
            for each in part.problems
        )
        fused = [
            [f"{stage.prefix}.{name}" for name in names]
            for stage, problems in posed
            for names in problems.layers
        ]
        return fused + [stage.expert_layers for stage in self.blocks if stage.stacks]

    @property
    def implies_own_head(self) -> bool:
        """Whether the config calls for one, though it says that the head is tied."""
        return False

    def with_adapters(self, adapters: Mapping[str, tuple[Any, Any]]) -> "Architecture":
        """A copy whose layers add A @ B to their kernels. `adapters` go by layer name."""

        def adapt(stage: Stage) -> Stage:
            ranks = []
            factors = dict(stage.constants)
            for name in stage.blueprint.layers:
                if pair := adapters.get(f"{stage.prefix}.{name}"):
                    factors.update(zip(factor_names(name), pair, strict=True))
                    ranks.append((name, len(pair[1])))
            return replace(
                stage, blueprint=replace(stage.blueprint, adapted=tuple(ranks)), constants=factors
            )

        result = copy(self)
        result.prompt_stages = tuple(map(adapt, self.prompt_stages))
        result.token_stages = tuple(map(adapt, self.token_stages))
        return result

    def name_from_tensor(self, name: str) -> str:
        """What `torch_name` gives, from any name that the tensor has in checkpoints
        or in memory.
        """
        return rename(name, (*IN_LANGUAGE_MODEL, *self.read_names))

    def is_carried(self, name: str) -> bool:
        """Whether a tensor is another tower's or an extra prediction layer's, which exports only
        pass on.
        """
        if self.multimodal:
            return "language_model" not in name.split(".") and not name.startswith("lm_head.")
        return name.startswith(self.carried_prefixes)

    @property
    def carried_prefixes(self) -> tuple[str, ...]:
        """Of such tensors in the checkpoint of a plain language model."""
        return ()

    @staticmethod
    def torch_name(name: str) -> str:
        return re.sub(r"\.(kernel|scale|embedding)$", ".weight", name)

    def name_in_class(self, torch_name: str) -> str:
        """A bare model is itself what the other classes hold under `base_prefix`."""
        if self.multimodal:
            return re.sub(r"^model\.", "model.language_model.", torch_name)
        return (
            torch_name.removeprefix(self.base_prefix)
            if self.model_class is classes.BARE
            else torch_name
        )

    def name_in_checkpoint(self, torch_name: str) -> str:
        """As the family is published."""
        outer = self.multimodal.written_names if self.multimodal else ()
        return rename(self.name_in_class(torch_name), (*self.written_names, *outer))

    def is_transposed(self, name: str) -> bool:
        """Whether PyTorch holds the transpose of this leaf."""
        if name == HEAD or (self.classifier and name == kernel_of(self.classifier)):
            return True
        return self.stores_transposed and is_kernel_name(name)

    def tying_config(self) -> dict[str, Any]:
        """Config entries that leave no loader in doubt about the head, whatever the source's config
        said.
        """
        tying = {"tie_word_embeddings": self.tied}
        return (
            tying | {"text_config": self.config["text_config"] | tying}
            if self.multimodal
            else tying
        )

    def _identity(self) -> tuple[Any, ...]:
        """With the whole config, since `jit` hands back the first of two architectures that are
        equal.
        """
        entries = (
            *self.text_config.items(),
            *((f"outer {key}", value) for key, value in self.config.items() if self.multimodal),
        )
        config = {
            key: value
            for key, value in entries
            if not re.fullmatch(f"(outer )?({_REWRITTEN_KEYS})", key)
        }
        # As a file has it: in memory the keys of `id2label` are numbers.
        as_stored = json.dumps(json.loads(json.dumps(config, default=str)), sort_keys=True)
        return as_stored, self.class_name, self.tied, *(stage.blueprint for stage in self.stages)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Architecture) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())


@jax.jit(static_argnums=0)
def _run_stage(blueprint: Blueprint, weights: Leaves, flow: Flow) -> Flow:
    """Jitted so that equal blocks are traced once."""

    def run(compute: Compute, weights: Leaves, flow: Flow) -> Flow:
        return replace(blueprint, compute=compute).bind(weights)(flow)

    return on_target_platform(run, weights, flow)


@jax.jit
def _run_head(hidden: jax.Array, columns: Any) -> jax.Array:
    return on_target_platform(
        lambda compute, x, weight: matmul(x, weight, compute), hidden, columns
    )
