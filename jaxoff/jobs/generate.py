"""Text from a model, one walk a token, with a KV cache that waits off the device like the weights."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.checks import check_integer, check_number, check_seed
from jaxoff.core.config import Offload
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener, Progress, ignore
from jaxoff.core.parallel import Parallel
from jaxoff.data.inputs import check_fits, check_token_ids
from jaxoff.data.records import token_ids
from jaxoff.data.samples import pad_rows
from jaxoff.data.tokenizing import Encoder
from jaxoff.models.params import Params, checked_leaves, decoder_start, special_tokens
from jaxoff.models.parts.layers import Cache, Flow, matmul_dtype
from jaxoff.parallel import hosts
from jaxoff.parallel.choice import parallel_for
from jaxoff.parallel.moves import fetch_whole
from jaxoff.runtime.footprint import Footprint
from jaxoff.runtime.store import Store
from jaxoff.runtime.tiers import Placement
from jaxoff.runtime.walk import Chain, Head, groups_of
from jaxoff.runtime.workspace import Workspace


def generate(
    params: Params,
    prompt: Any,
    *,
    max_new_tokens: int = 32,
    temperature: float = 0.0,
    seed: int = 0,
    offload: Offload | None = None,
    parallel: Parallel | None = None,
    on_event: Listener | None = None,
) -> Any:
    """What the model writes after `prompt`, without the prompt. It stops at an end-of-text token.

    Args:
        prompt: a string, or a list of chat messages, gives a string. A list of strings gives a list.
            Token ids give token ids; in a batch, rows that end early repeat their last token.
        temperature: 0 is greedy.
    """
    check_integer("max_new_tokens", max_new_tokens, 1)
    check_number("temperature", temperature)
    check_seed(seed)
    leaves, encoder, notify = checked_leaves(params), Encoder(params), on_event or ignore
    rows, is_text, is_batch = _prompt_rows(prompt, encoder)
    if not params.architecture.encoder:
        rows = [row if len(row) else [first_token(params)] for row in rows]
    for row in rows:
        check_token_ids(token_ids(row, "The prompt"), params.architecture, "The prompt")

    endings = special_tokens(params, "eos_token_id")
    longest = max(map(len, rows))
    parallel = parallel_for(params, parallel, notify)
    hosts.check_same_arrays((rows, max_new_tokens, temperature, seed), "prompt or setting")
    footprint = Footprint(params.architecture, leaves, len(rows), longest + max_new_tokens, matmul_dtype(), parallel)
    workspace = Workspace(footprint.generation(longest), offload, notify)
    writer = Writer(params, workspace.placement)

    def write(store: Store) -> np.ndarray:
        columns: list[np.ndarray] = []
        for tokens in writer.write(rows, max_new_tokens, temperature, jax.random.key(seed), store):
            columns.append(np.where(np.isin(columns[-1], endings), columns[-1], tokens) if columns else tokens)
            notify(Progress("Generating", len(columns), max_new_tokens))
            if np.isin(columns[-1], endings).all():
                break
        return np.stack(columns, axis=1)

    results: Any = workspace.run(write)
    if is_text:
        results = [
            _continuation(encoder.tokenizer, [] if params.architecture.encoder else row, new[~np.isin(new, endings)])
            for row, new in zip(rows, results, strict=True)
        ]
    return results if is_batch else results[0]


def first_token(params: Params) -> int:
    """What a document starts with. Models without a BOS saw documents joined by their EOS."""
    return (*special_tokens(params, "bos_token_id"), *special_tokens(params, "eos_token_id"), 0)[0]


class Writer:
    def __init__(self, params: Params, placement: Placement) -> None:
        self._params, self._architecture = params, params.architecture
        stacks = self._architecture.encoder, self._architecture.decoder
        self._encoder, self._decoder = (
            Chain(params, placement, groups_of(stack, placement.blocks_per_group)) for stack in stacks
        )
        self._head = Head(params, placement)

    def write(
        self, prompts: Sequence[Sequence[int]], count: int, temperature: float, key: jax.Array, store: Store
    ) -> Iterator[np.ndarray]:
        """The next token of every row, `count` times. The caches wait in stores like `store`."""
        tokens, mask = pad_rows(prompts, left=True)
        context: Flow = {}
        if self._architecture.encoder:
            start = np.full((len(tokens), 1), decoder_start(self._params), np.int32)
            batch = {"input_ids": tokens, "attention_mask": mask, "decoder_input_ids": start}
            (context,) = self._encoder(self._architecture.first_flow(batch))
            tokens, mask = start, np.ones(start.shape, bool)
        # The last token that is written is never read.
        check_fits(self._architecture, mask.shape[1] + count - 1, "The prompt with max_new_tokens")

        positions = np.maximum(mask.cumsum(axis=1, dtype=np.int32) - 1, 0)
        offset, mask = 0, np.pad(mask, ((0, 0), (0, count)))
        caches: Iterable[Cache] = [{} for _ in self._decoder.stages]
        for step in range(count):
            new = {"tokens": tokens, "positions": positions, "mask": mask.copy(), "offset": np.int32(offset)}
            flow, updated = context | new, store.empty_like()
            for visit, old in zip(self._decoder, caches, strict=True):
                flow, cache = jax.block_until_ready(visit.run_with_cache(flow, old))
                updated.append(cache)
            caches = updated
            logits = self._head(flow["hidden"][:, -1])
            offset += tokens.shape[1]
            tokens = fetch_whole(_choose(logits, temperature, key, step))[:, None]
            positions, mask[:, offset] = positions[:, -1:] + 1, True
            yield tokens[:, 0]


def _choose(logits: jax.Array, temperature: float, key: jax.Array, step: int) -> jax.Array:
    if temperature == 0:
        return jnp.argmax(logits, axis=-1)
    return _sample(logits / temperature, jax.random.fold_in(key, step))


@jax.jit
def _sample(logits: jax.Array, key: jax.Array) -> jax.Array:
    # One random number a row. jax.random.categorical draws one for every token of the vocabulary.
    cumulative = jnp.cumsum(jax.nn.softmax(logits), axis=-1)
    threshold = jax.random.uniform(key, (len(logits), 1)) * cumulative[:, -1:]
    return jnp.argmax(cumulative > threshold, axis=-1)


def _prompt_rows(prompt: Any, encoder: Encoder) -> tuple[list[Any], bool, bool]:
    """The rows of token ids, whether the prompt was text, and whether it was a batch."""
    if isinstance(prompt, str):
        return [encoder.prompt(prompt)], True, False
    if not hasattr(prompt, "__len__") or isinstance(prompt, Mapping) or not len(prompt):
        raise JaxoffError(f"The prompt is {prompt!r}; expected text, chat messages or token ids.")
    if isinstance(prompt[0], Mapping):
        return [encoder.chat(prompt, add_generation_prompt=True)], True, False
    if all(isinstance(text, str) for text in prompt):
        return [encoder.prompt(text) for text in prompt], True, True
    if np.ndim(prompt[0]) == 0:
        return [token_ids(prompt, "The prompt")], False, False
    return [np.asarray(row) for row in prompt], False, True


def _continuation(tokenizer: Any, prompt: Sequence[int], new: np.ndarray) -> str:
    """Decoded together with the prompt, since some tokenizers drop the space that a text starts with."""
    before = tokenizer.decode(list(prompt), skip_special_tokens=True)
    whole = tokenizer.decode([*prompt, *new.tolist()], skip_special_tokens=True)
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new, skip_special_tokens=True)
