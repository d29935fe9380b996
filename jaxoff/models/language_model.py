"""A whole model of a built-in family as one ordinary NNX module."""

import copy
import inspect
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.core.compute import Compute
from jaxoff.core.errors import JaxoffError
from jaxoff.models.forward import pool
from jaxoff.models.modules.block import (
    KEYWORDS,
    SHARED,
    TransformerBlock,
    borrowed_children,
    child_paths,
    with_children,
)
from jaxoff.models.modules.building import add_modules
from jaxoff.models.modules.containers import module_at
from jaxoff.models.params import Params, checked_leaves
from jaxoff.models.parts.layers import Flow, run_deferred, soft_cap
from jaxoff.models.parts.layout import attributes_named, check_layout, record_layout
from jaxoff.models.stage import Stage
from jaxoff.quant.matmul import matmul

_HEAD = "lm_head"


class Output(NamedTuple):
    logits: jax.Array
    hidden_states: tuple[jax.Array, ...]  # each block's input, and then the output of the last norm


class Seq2SeqOutput(NamedTuple):
    logits: jax.Array
    encoder_hidden_states: tuple[jax.Array, ...]
    decoder_hidden_states: tuple[jax.Array, ...]


class TiedHead(nnx.Module):
    """It holds the very variable that the token table does."""

    def __init__(self, embedding: nnx.Variable) -> None:
        self.embedding = embedding
        self.out_features, self.in_features = embedding.get_value().shape

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return run_deferred(_multiply_by_rows, inputs, self.embedding.get_value())


def _multiply_by_rows(compute: Compute, inputs: jax.Array, table: Any) -> jax.Array:
    return matmul(inputs, table.T, compute)


class LanguageModel(nnx.Module):
    """Dense or quantized `Params` on the device, under Hugging Face's names:
    `model.model.layers[0].mlp`.

    Its blocks, MLPs and layers can be called, swapped and wrapped, for instance in `nnx.LoRA`. A
    change that the model could not follow raises an error when it is called.
    `jaxoff.Params(nnx.state(model), config)` is the way back.
    """

    def __init__(self, params: Params) -> None:
        leaves = checked_leaves(params)
        self.architecture = nnx.static(params.architecture)
        add_modules(self, params.architecture, leaves)
        if type(self) is LanguageModel:  # a subclass may have a use for more
            record_layout(self, [_HEAD] if params.architecture.head.predicts_tokens else [])

    def __getattr__(self, name: str) -> Any:
        """A tied head is made when it is asked for.

        As an attribute it would rename the table in `nnx.state`.
        """
        if (
            name != _HEAD
            or "architecture" not in vars(self)
            or not self.architecture.head.predicts_tokens
        ):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        path = self.architecture.embedding.removesuffix(".embedding")
        if not isinstance(table := module_at(self, path), nnx.Embed):
            raise JaxoffError(
                f"The head is tied to {path}, which is now a {type(table).__name__}; expected an "
                "nnx.Embed. To keep the head on the table as it was, run `model.lm_head = "
                "model.lm_head` before the swap."
            )
        return TiedHead(table.embedding)

    def __deepcopy__(self, memo: Any = None) -> "LanguageModel":
        """Flax would also copy the architecture, which never changes, and whose cached views cannot
        be copied.
        """
        graph, state = nnx.split(self)
        return nnx.merge(graph, copy.deepcopy(state))

    def __call__(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        decoder_input_ids: Any = None,
        *,
        output_hidden_states: bool = False,
    ) -> Any:
        """Logits, as `jaxoff.apply` gives them. Each input is [batch, length].

        With `output_hidden_states`, a named tuple of the logits and the hidden states, under
        transformers' names.
        """
        check_layout(self, type(self).__name__)
        architecture = self.architecture
        batch = self._check_inputs(input_ids, attention_mask, decoder_input_ids)
        flow = architecture.chain.task.first_flow(batch)
        mask = batch.get("attention_mask")
        encoder_states: tuple[jax.Array, ...] = ()
        if architecture.chain.prompt_stages:
            flow, encoder_states = self._run_stack(architecture.chain.prompt_stages, flow, mask)
            mask = None  # It is the encoder's, and reaches the decoder beside its memory.
        stages = [
            stage
            for stage in architecture.chain.token_stages
            if stage.name != architecture.torch_class.classifier
        ]
        flow, states = self._run_stack(stages, flow, mask)
        logits = self._run_head(flow["hidden"], batch["input_ids"])
        if not output_hidden_states:
            return logits
        if encoder_states:
            return Seq2SeqOutput(logits, encoder_states, states)
        return Output(logits, states)

    def _check_inputs(
        self, input_ids: Any, attention_mask: Any, decoder_input_ids: Any
    ) -> dict[str, jax.Array]:
        given = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "decoder_input_ids": decoder_input_ids,
        }
        batch = {name: jnp.asarray(value) for name, value in given.items() if value is not None}
        for name, value in batch.items():
            if value.ndim != 2:
                raise JaxoffError(
                    f"{name} has shape {value.shape}; expected [batch, length] for each input."
                )
        if decoder_input_ids is not None and self.architecture.chain.task.continues_prompt:
            raise JaxoffError(f"A {self.architecture.torch_class.name} takes no decoder_input_ids.")
        return batch

    def _run_stack(
        self, stages: Sequence[Stage], flow: Flow, mask: Any
    ) -> tuple[Flow, tuple[jax.Array, ...]]:
        """Run embeddings, blocks and a norm. Returns the flow and the hidden states."""
        embeddings, blocks, (norm,) = (
            list(run) for _, run in groupby(stages, lambda stage: stage.blueprint.is_block)
        )
        for stage in embeddings:
            flow = with_children(stage.blueprint, self._children_of(stage))(flow)
        path = blocks[0].prefix.rpartition(".")[0]
        states = [flow["hidden"]]
        keywords = {"attention_mask": mask} | _block_keywords(blocks, module_at(self, path), flow)
        for index, block in enumerate(module_at(self, path)):
            states.append(_call_block(block, f"{path}.{index}", states[-1], keywords))
        # The stage may scale what its norm gives, and transformers' last hidden state comes before
        # that.
        ((name, module),) = self._children_of(norm).items()
        states[-1] = module(states[-1])
        after_norm = with_children(norm.blueprint, {name: lambda x: x})
        return after_norm(flow | {"hidden": states[-1]}), tuple(states)

    def _children_of(self, stage: Stage) -> dict[str, Any]:
        return {child: module_at(self, path) for child, path in child_paths(stage).items()}

    def _run_head(self, hidden: jax.Array, input_ids: jax.Array) -> jax.Array:
        architecture = self.architecture
        if architecture.head.predicts_tokens:
            return soft_cap(self.lm_head(hidden), architecture.head.logit_cap)
        if architecture.torch_class.classifier:
            hidden = getattr(self, architecture.torch_class.classifier)(hidden)
        return pool(architecture, hidden, input_ids)


def _block_keywords(stages: Sequence[Stage], blocks: Any, flow: Flow) -> dict[str, Any]:
    """What the family's blocks take beside the hidden state and the mask."""
    needs = {entry for stage in stages for entry in stage.blueprint.abstract.needs}
    keywords = {keyword: flow[entry] for entry, keyword in KEYWORDS.items() if entry in needs}
    if needs - KEYWORDS.keys():
        keywords[SHARED] = {}
    for keyword, attribute in borrowed_children(stages[0]).items():
        if len(found := attributes_named(blocks, attribute)) != 1:
            raise JaxoffError(
                f"The blocks of {stages[0].prefix.rpartition('.')[0]} hold {len(found)} modules "
                f"named {attribute}; expected one, which all of them read."
            )
        keywords[keyword] = found[0]
    return keywords


def _call_block(
    block: Callable[..., Any], path: str, hidden: jax.Array, keywords: dict[str, Any]
) -> jax.Array:
    """A module that holds no block, and so has no use for the keywords, need not take them."""
    if not callable(block):
        raise JaxoffError(
            f"{path} is a {type(block).__name__}; expected a module that can be called."
        )
    try:
        inspect.signature(block).bind(hidden, **keywords)
    except TypeError as error:
        inner = nnx.iter_modules(block) if isinstance(block, nnx.Module) else ()
        if any(isinstance(module, TransformerBlock) for _, module in inner):
            raise JaxoffError(
                f"{path} is a {type(block).__name__} that holds a block, but does not take "
                f"{', '.join(keywords)}. Give it `__call__(self, hidden_states, **kwargs)`, and "
                "pass the kwargs on."
            ) from error
        keywords = {}
    output = block(hidden, **keywords)
    if getattr(output, "shape", None) != hidden.shape:
        found = f"a {type(output).__name__}"
        if hasattr(output, "shape"):
            found = f"shape {output.shape}"
        raise JaxoffError(
            f"{path} returned {found}; expected a hidden state of shape {hidden.shape}."
        )
    return output
