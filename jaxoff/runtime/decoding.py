"""Tokens from a model.

With weights and KV cache on the device that is one compiled loop, or a call a block for each token.
Otherwise it is one walk a token.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.data.inputs import check_fits
from jaxoff.models.names import Leaves
from jaxoff.models.params import Params
from jaxoff.models.parts.layers import Cache, Flow
from jaxoff.models.stage import Blueprint
from jaxoff.models.tasks import Rows, pad_rows
from jaxoff.models.text_model import decoder_start
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.matmul import Weight, gains_by_unpacking
from jaxoff.quant.qarray import QArray
from jaxoff.runtime.run import Walk
from jaxoff.runtime.sampling import Sampling, choose_tokens
from jaxoff.runtime.tiers import Placement, read_in
from jaxoff.runtime.walk import Chain, Head, Visit, logits_of, run_cached, unpack

_SLOTS = 32
# Fewer tokens are written a block at a time, sooner than the loop would compile. A CPU's loop saves
# only the dispatch, and takes as long to compile as some thousands of tokens take to dispatch.
LEAST_FOR_LOOP = 48
LEAST_FOR_LOOP_ON_CPU = 4096
TOKENS_PER_CALL = 16  # between two calls the caller hears of the progress, and can interrupt


class State(NamedTuple):
    flow: Flow  # the next step's tokens, positions, mask and offset
    written: Any  # [rows, slots]
    count: Any  # of the written tokens
    ended: Any  # whether all rows have
    prompts: Any = None  # [rows, slots], filled up with -1. Only a repetition penalty needs them.


def decode(
    walk: Walk,
    params: Params,
    prompts: Rows,
    count: int,
    sampling: Sampling,
    watch: Callable[[np.ndarray], bool | None],
    tokens_per_call: int = TOKENS_PER_CALL,
) -> np.ndarray:
    """[rows, tokens]: `count` of them, or fewer if every row ends sooner.

    `watch` sees the tokens so far, at least once in `tokens_per_call`. It ends the work by
    returning True.
    """
    architecture = params.architecture
    context = architecture.chain.task.start_decoding(
        *pad_rows(prompts, left=True),
        decoder_start(params),
        lambda flow: walk.chain(params, architecture.chain.prompt_stages)(flow)[0],
    )
    tokens = context.pop("tokens")
    mask = context.pop("mask")
    # The last token that is written is never read.
    check_fits(architecture.positions, mask.shape[1] + count - 1, "The prompt with max_new_tokens")
    chain = walk.chain(params, architecture.chain.token_stages)
    head = walk.head(params)

    positions = np.maximum(mask.cumsum(axis=1, dtype=np.int32) - 1, 0)
    free_slots = ((0, 0), (0, slots_for(mask.shape[1] + count) - mask.shape[1]))
    first = {
        "tokens": tokens,
        "positions": positions,
        "mask": np.pad(mask, free_slots),
        "offset": np.int32(0),
    }
    state = State(first, np.zeros(first["mask"].shape, np.int32), np.int32(0), np.False_)
    if sampling.repetition_penalty is not None:
        state = state._replace(
            prompts=np.pad(np.where(mask, tokens, -1), free_slots, constant_values=-1)
        )
    caches: Iterable[Cache] = [{} for _ in chain.stages]
    model = None
    least_for_loop = LEAST_FOR_LOOP_ON_CPU if head.compute.on_cpu else LEAST_FOR_LOOP
    while state.count < count and not state.ended:
        # The prompt has a shape of its own, and always walks.
        if state.count and is_resident(walk.placement):
            model = model or Resident.of(chain, head, len(tokens), bool(walk.needs.unpacked))
            if count < least_for_loop:
                state, caches = model.step(context, sampling, state, list(caches))
            else:
                stop = np.int32(min(state.count + tokens_per_call, count))
                state, caches = decode_tokens(model, context, sampling, stop, state, list(caches))
        else:
            flow = context | state.flow
            updated = walk.store.empty_like()
            for visit, old in zip(chain, caches, strict=True):
                flow, cache = jax.block_until_ready(visit.run_with_cache(flow, old))
                updated.append(cache)
            state = _advance(state, head(flow["hidden"][:, -1]), sampling)
            caches = updated
        state = fetch_whole(state)
        if watch(state.written[:, : state.count]):
            break
    return np.array(state.written[:, : state.count])


def slots_for(length: int) -> int:
    return -(-length // _SLOTS) * _SLOTS


def is_resident(placement: Placement) -> bool:
    return (
        placement.weights == placement.activations == "device" and placement.parallel.pipeline == 1
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Resident:
    """A whole model on the device."""

    weights: tuple[Leaves, ...]  # by stage
    head: list[Weight]  # in pieces
    blueprints: tuple[Blueprint, ...] = field(metadata={"static": True})
    cap: float | None = field(metadata={"static": True})

    @classmethod
    def of(cls, chain: Chain, head: Head, rows: int, unpacks: bool) -> "Resident":
        def for_steps(leaf: Any, matrix: Any) -> Weight:
            gains = unpacks and gains_by_unpacking(matrix, rows, head.compute)
            return unpack(leaf, head.compute.dtype) if gains else leaf

        def weights_of(visit: Visit) -> Leaves:
            own = {
                name: for_steps(x, x) if name in visit.blueprint.kernels else x
                for name, x in visit.weights.items()
            }
            if visit.table is None or (table := visit.stage.token_table) is None:
                return own
            return own | read_in(
                partial(visit.submesh.weights, visit.blueprint), {table: visit.table}
            )

        blueprints, weights = zip(
            *((visit.blueprint, weights_of(visit)) for visit in chain), strict=True
        )
        pieces = [
            for_steps(piece, piece.T if isinstance(piece, QArray) else piece)
            for piece in head.rows()
        ]
        return cls(weights, pieces, blueprints, head.cap)

    def step(
        self, context: Flow, sampling: Sampling, state: State, caches: list[Cache]
    ) -> tuple[State, list[Cache]]:
        """The blocks are unrolled: a scan would copy each one's weights and cache."""
        flow = context | state.flow
        updated = []
        compute = self.blueprints[-1].compute
        for blueprint, own, cache in zip(self.blueprints, self.weights, caches, strict=True):
            flow, cache = run_cached(blueprint, own, flow, cache)
            updated.append(cache)
        logits = [logits_of(flow["hidden"][:, -1], piece, compute, self.cap) for piece in self.head]
        return _advance(state, jnp.concatenate(logits, axis=-1), sampling), updated


@partial(jax.jit, donate_argnums=5)
def decode_tokens(
    model: Resident,
    context: Flow,
    sampling: Sampling,
    stop: jax.Array,
    state: State,
    caches: list[Cache],
) -> tuple[State, list[Cache]]:
    """Until `stop` tokens are written."""
    return jax.lax.while_loop(
        lambda carry: (carry[0].count < stop) & ~carry[0].ended,
        lambda carry: model.step(context, sampling, *carry),
        (state, caches),
    )


@jax.jit
def _advance(state: State, logits: jax.Array, sampling: Sampling) -> State:
    flow = state.flow
    last = state.flow["tokens"][:, -1]
    history = jnp.where(jnp.arange(state.written.shape[1]) < state.count, state.written, -1)
    history = history if state.prompts is None else jnp.hstack([state.prompts, history])
    chosen = choose_tokens(logits, history, state.count, sampling)
    chosen = jnp.where(jnp.isin(last, sampling.endings) & (state.count > 0), last, chosen)
    offset = flow["offset"] + flow["tokens"].shape[1]
    mask = flow["mask"].at[:, offset].set(True)
    positions = flow["positions"][:, -1:] + 1
    flow = {"tokens": chosen[:, None], "positions": positions, "mask": mask, "offset": offset}
    ended = jnp.isin(chosen, sampling.endings).all()
    return State(
        flow, state.written.at[:, state.count].set(chosen), state.count + 1, ended, state.prompts
    )
