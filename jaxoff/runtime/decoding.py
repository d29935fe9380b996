"""Tokens from a model. With weights and KV cache on the device that is one compiled loop, and else one walk a token."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.compute import Compute
from jaxoff.core.errors import JaxoffError
from jaxoff.data.inputs import check_fits
from jaxoff.models.names import Leaves
from jaxoff.models.params import Params, decoder_start
from jaxoff.models.parts.layers import Cache, Flow
from jaxoff.models.stage import Blueprint
from jaxoff.models.tasks import Rows, pad_rows
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.matmul import Weight, gains_by_unpacking
from jaxoff.runtime.tiers import Placement, read_in
from jaxoff.runtime.walk import Chain, Head, Visit, logits_of, run_cached, unpack

if TYPE_CHECKING:
    from jaxoff.runtime.run import Run

_SLOTS = 32  # a cache has a multiple of so many, so that prompts of similar length share the compiled loop
_TOKENS_PER_CALL = 16  # between two calls the caller hears of the progress, and can interrupt


class Sampling(NamedTuple):
    key: jax.Array
    temperature: np.float32 | None  # None is greedy
    endings: np.ndarray  # tokens. A row that has written one repeats it.


class State(NamedTuple):
    flow: Flow  # the next step's tokens, positions, mask and offset
    written: Any  # [rows, slots]
    count: Any  # of the written tokens
    ended: Any  # whether all rows have


def place_decoding(run: "Run", params: Params, rows: int, prompt_length: int, length: int) -> "Run":
    """`length` counts the new tokens too. Weights that each step would unpack are unpacked once, if there is room."""
    footprint = run.footprint(params, rows, _slots_for(length))
    run = run.place(footprint.generation(prompt_length))
    if _is_resident(run.placement):
        try:
            roomier = run.place(replace(run.needs, unpacked=footprint.unpacked_bytes))
        except JaxoffError:
            return run
        return roomier if roomier.placement == run.placement else run
    return run


def decode(
    run: "Run", params: Params, prompts: Rows, count: int, sampling: Sampling, on_count: Callable[[int], None]
) -> np.ndarray:
    """[rows, tokens]: `count` of them, or fewer if every row ends sooner."""
    architecture = params.architecture
    context = architecture.task.start_decoding(
        *pad_rows(prompts, left=True),
        decoder_start(params),
        lambda flow: run.chain(params, architecture.prompt_stages)(flow)[0],
    )
    tokens, mask = context.pop("tokens"), context.pop("mask")
    # The last token that is written is never read.
    check_fits(architecture, mask.shape[1] + count - 1, "The prompt with max_new_tokens")
    chain, head = run.chain(params, architecture.token_stages), run.head(params)

    positions = np.maximum(mask.cumsum(axis=1, dtype=np.int32) - 1, 0)
    mask = np.pad(mask, ((0, 0), (0, _slots_for(mask.shape[1] + count) - mask.shape[1])))
    first = {"tokens": tokens, "positions": positions, "mask": mask, "offset": np.int32(0)}
    state = State(first, np.zeros(mask.shape, np.int32), np.int32(0), np.False_)
    caches: Iterable[Cache] = [{} for _ in chain.stages]
    loop = None
    while state.count < count and not state.ended:
        if state.count and _is_resident(run.placement):  # the prompt has a shape of its own, and always walks
            loop = loop or _resident_loop(chain, head, len(tokens), bool(run.needs.unpacked))
            stop = np.int32(min(state.count + _TOKENS_PER_CALL, count))
            state, caches = loop(context, sampling, stop, state, list(caches))
        else:
            flow, updated = context | state.flow, run.store.empty_like()
            for visit, old in zip(chain, caches, strict=True):
                flow, cache = jax.block_until_ready(visit.run_with_cache(flow, old))
                updated.append(cache)
            state, caches = _advance(state, head(flow["hidden"][:, -1]), sampling), updated
        state = fetch_whole(state)
        on_count(int(state.count))
    return np.array(state.written[:, : state.count])


def _slots_for(length: int) -> int:
    return -(-length // _SLOTS) * _SLOTS


def _is_resident(placement: Placement) -> bool:
    return placement.weights == placement.activations == "device" and placement.parallel.pipeline == 1


def _resident_loop(chain: Chain, head: Head, rows: int, unpacks: bool) -> Callable[..., tuple[State, list[Cache]]]:
    def for_steps(matrix: Weight) -> Weight:
        return (
            unpack(matrix, head.compute.dtype) if unpacks and gains_by_unpacking(matrix, rows, head.compute) else matrix
        )

    def weights_of(visit: Visit) -> Leaves:
        own = {name: for_steps(leaf) if name.endswith(".kernel") else leaf for name, leaf in visit.weights.items()}
        if visit.table is None or visit.stage.token_table is None:
            return own
        return own | read_in(partial(visit.submesh.weights, visit.blueprint), {visit.stage.token_table: visit.table})

    blueprints, weights = zip(*((visit.blueprint, weights_of(visit)) for visit in chain), strict=True)
    return partial(decode_tokens, blueprints, head.compute, head.cap, weights, [for_steps(x.T) for x in head.rows()])


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=9)
def decode_tokens(
    blueprints: Sequence[Blueprint],
    compute: Compute,
    cap: float | None,
    weights: Sequence[Leaves],
    head: Sequence[Weight],
    context: Flow,
    sampling: Sampling,
    stop: jax.Array,
    state: State,
    caches: list[Cache],
) -> tuple[State, list[Cache]]:
    """Until `stop` tokens are written. The blocks are unrolled: a scan would copy each one's weights and cache."""

    def step(carry: tuple[State, list[Cache]]) -> tuple[State, list[Cache]]:
        flow, updated = context | carry[0].flow, []
        for blueprint, own, cache in zip(blueprints, weights, carry[1], strict=True):
            flow, cache = run_cached(blueprint, own, flow, cache)
            updated.append(cache)
        logits = jnp.concatenate([logits_of(flow["hidden"][:, -1], columns, compute, cap) for columns in head], axis=-1)
        return _advance(carry[0], logits, sampling), updated

    return jax.lax.while_loop(lambda carry: (carry[0].count < stop) & ~carry[0].ended, step, (state, caches))


@jax.jit
def _advance(state: State, logits: jax.Array, sampling: Sampling) -> State:
    flow, last = state.flow, state.flow["tokens"][:, -1]
    if sampling.temperature is None:
        chosen = logits.argmax(axis=-1)
    else:
        chosen = _sample(logits / sampling.temperature, jax.random.fold_in(sampling.key, state.count))
    chosen = jnp.where(jnp.isin(last, sampling.endings) & (state.count > 0), last, chosen.astype(jnp.int32))
    offset = flow["offset"] + flow["tokens"].shape[1]
    mask, positions = flow["mask"].at[:, offset].set(True), flow["positions"][:, -1:] + 1
    flow = {"tokens": chosen[:, None], "positions": positions, "mask": mask, "offset": offset}
    ended = jnp.isin(chosen, sampling.endings).all()
    return State(flow, state.written.at[:, state.count].set(chosen), state.count + 1, ended)


def _sample(logits: jax.Array, key: jax.Array) -> jax.Array:
    # One random number a row. jax.random.categorical draws one for every token of the vocabulary.
    cumulative = jnp.cumsum(jax.nn.softmax(logits), axis=-1)
    threshold = jax.random.uniform(key, (len(logits), 1)) * cumulative[:, -1:]
    return jnp.argmax(cumulative > threshold, axis=-1)
