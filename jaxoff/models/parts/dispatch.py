"""Sending tokens to their experts: each expert's tokens are sorted out, and pass it in tiles of one
size.

The loop runs once for each tile that holds a token, so its cost follows the active weights.
`jax.lax.ragged_dot` has the same meaning, but on a CPU it multiplies every token by every expert,
and it takes no packed weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

State = TypeVar("State")
_LARGEST_TILE = 256
_TILE_STEP = 16
_SPARE = 1.2  # of an even share of the tokens, so that most experts need one tile


class Tile(NamedTuple):
    expert: jax.Array  # []
    tokens: jax.Array  # [size]. Those that fill up an expert's last tile are out of range.

    def of_expert(self, stacked: Any) -> Any:
        """From arrays with a leading axis of experts."""
        return jax.tree.map(
            lambda each: jax.lax.dynamic_index_in_dim(each, self.expert, keepdims=False), stacked
        )

    def of_tokens(self, rows: Any) -> Any:
        """From arrays with a leading axis of tokens. Zeros fill up the tile."""
        return jax.tree.map(lambda each: each.at[self.tokens].get(mode="fill", fill_value=0), rows)

    def update_expert(self, stacked: Any, own: Any) -> Any:
        return jax.tree.map(
            lambda each, new: jax.lax.dynamic_update_index_in_dim(each, new, self.expert, 0),
            stacked,
            own,
        )

    def add_to_tokens(self, total: jax.Array, rows: jax.Array) -> jax.Array:
        return total.at[self.tokens].add(rows, mode="drop")


def tile_size(tokens: int, active_share: float) -> int:
    return min(
        _TILE_STEP * (int(_SPARE * tokens * active_share) // _TILE_STEP + 1), _LARGEST_TILE, tokens
    )


def fold_tiles(
    step: Callable[[State, Tile], State], state: State, sent: jax.Array, size: int
) -> State:
    """`sent` is [experts, tokens], and true where the expert gets the token.

    The experts come in order.
    """
    ranks = jnp.cumsum(sent, axis=1, dtype=jnp.int32)  # a counting sort
    tiles = -(-ranks[:, -1] // size)
    ends = jnp.cumsum(tiles)

    def visit(index: jax.Array, state: State) -> State:
        expert = (ends <= index).sum()
        places = (index - ends[expert] + tiles[expert]) * size + jnp.arange(size)
        return step(state, Tile(expert, (ranks[expert] <= places[:, None]).sum(axis=1)))

    return jax.lax.fori_loop(0, ends[-1], visit, state)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def add_expert_outputs(
    function: Callable[..., jax.Array],
    size: int,
    total: jax.Array,
    stacked: Any,
    rows: Any,
    gates: jax.Array,
) -> jax.Array:
    """Adds `function(an expert's weights, its tokens' rows, their gates)` to those rows of `total`.

    `gates` is [experts, tokens], and 0 where the expert does not get the token.
    """

    def step(total: jax.Array, tile: Tile) -> jax.Array:
        return tile.add_to_tokens(total, function(*_operands_of(tile, stacked, rows, gates)))

    return fold_tiles(step, total, gates != 0, size)


def _operands_of(
    tile: Tile, stacked: Any, rows: Any, gates: jax.Array
) -> tuple[Any, Any, jax.Array]:
    return tile.of_expert(stacked), tile.of_tokens(rows), tile.of_tokens(tile.of_expert(gates))


def _pull_back(
    function: Callable[..., jax.Array], size: int, operands: Any, cotangent: jax.Array
) -> Any:
    """JAX cannot reverse a loop of unknown length.

    This one runs each tile again, and so keeps no activations.
    """

    def zeros(leaf: jax.Array) -> jax.Array | None:
        return jnp.zeros(leaf.shape) if jnp.issubdtype(leaf.dtype, jnp.floating) else None

    def step(sums: Any, tile: Tile) -> Any:
        to_stacked, to_rows, to_gates = sums
        _, pull_back = jax.vjp(function, *_operands_of(tile, *operands))
        own, rows, gates = pull_back(tile.of_tokens(cotangent))
        own = _map_floats(jnp.add, tile.of_expert(to_stacked), own)
        to_gates = to_gates.at[tile.expert, tile.tokens].add(gates, mode="drop")
        return (
            tile.update_expert(to_stacked, own),
            _map_floats(tile.add_to_tokens, to_rows, rows),
            to_gates,
        )

    sums = fold_tiles(step, jax.tree.map(zeros, operands), operands[2] != 0, size)
    return (
        cotangent,
        *_map_floats(lambda total, operand: total.astype(operand.dtype), sums, operands),
    )


def _map_floats(function: Callable[..., jax.Array], sums: Any, other: Any) -> Any:
    """`sums` has None for integers, such as packed codes."""
    return jax.tree.map(
        lambda total, leaf: None if total is None else function(total, leaf),
        sums,
        other,
        is_leaf=lambda x: x is None,
    )


add_expert_outputs.defvjp(
    lambda *arguments: (add_expert_outputs(*arguments), arguments[3:]), _pull_back
)
