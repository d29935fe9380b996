"""Tokens from a model, one walk each, with a KV cache that waits off the device like the weights."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.data.inputs import check_fits
from jaxoff.models.params import Params, decoder_start
from jaxoff.models.parts.layers import Cache
from jaxoff.models.tasks import Rows, pad_rows
from jaxoff.parallel.moves import fetch_whole

if TYPE_CHECKING:
    from jaxoff.runtime.run import Run


def decode(
    run: "Run", params: Params, prompts: Rows, count: int, temperature: float, key: jax.Array
) -> Iterator[np.ndarray]:
    """The next token of every row, `count` times."""
    architecture = params.architecture
    context = architecture.task.start_decoding(
        *pad_rows(prompts, left=True),
        decoder_start(params),
        lambda flow: run.chain(params, architecture.prompt_stages)(flow)[0],
    )
    tokens, mask = context["tokens"], context["mask"]
    # The last token that is written is never read.
    check_fits(architecture, mask.shape[1] + count - 1, "The prompt with max_new_tokens")
    chain, head = run.chain(params, architecture.token_stages), run.head(params)

    positions = np.maximum(mask.cumsum(axis=1, dtype=np.int32) - 1, 0)
    offset, mask = 0, np.pad(mask, ((0, 0), (0, count)))
    caches: Iterable[Cache] = [{} for _ in chain.stages]
    for step in range(count):
        new = {"tokens": tokens, "positions": positions, "mask": mask.copy(), "offset": np.int32(offset)}
        flow, updated = context | new, run.store.empty_like()
        for visit, old in zip(chain, caches, strict=True):
            flow, cache = jax.block_until_ready(visit.run_with_cache(flow, old))
            updated.append(cache)
        caches, logits = updated, head(flow["hidden"][:, -1])
        offset += tokens.shape[1]
        chosen = _sample(logits / temperature, jax.random.fold_in(key, step)) if temperature else logits.argmax(axis=-1)
        tokens = fetch_whole(chosen)[:, None]
        positions, mask[:, offset] = positions[:, -1:] + 1, True
        yield tokens[:, 0]


@jax.jit
def _sample(logits: jax.Array, key: jax.Array) -> jax.Array:
    # One random number a row. jax.random.categorical draws one for every token of the vocabulary.
    cumulative = jnp.cumsum(jax.nn.softmax(logits), axis=-1)
    threshold = jax.random.uniform(key, (len(logits), 1)) * cumulative[:, -1:]
    return jnp.argmax(cumulative > threshold, axis=-1)
