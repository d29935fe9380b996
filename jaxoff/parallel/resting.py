"""Where a model's leaves lie between walks: each on the first pipeline stage that uses it, split by
the table.
"""

import jax

from jaxoff.core.filemap import check_unchanged, release
from jaxoff.core.parallel import Parallel
from jaxoff.models.chain import StageChain
from jaxoff.models.names import Leaves
from jaxoff.parallel.moves import move_array
from jaxoff.parallel.pipeline import submeshes_by_stage
from jaxoff.parallel.submesh import stored_axes


def shardings_of(chain: StageChain, leaves: Leaves, parallel: Parallel) -> Leaves:
    """A sharding for each array of `leaves`, which may be abstract."""
    by_stage = submeshes_by_stage(chain, parallel)
    submeshes = {
        name: by_stage[stage.name] for stage in chain.stages[::-1] for name in stage.leaves
    }

    def of(name: str) -> object:
        # A head of its own is in no stage.
        submesh = submeshes.get(name, by_stage[chain.stages[-1].name])
        axes = stored_axes(chain.axes[name], leaves[name])
        return jax.tree.map(lambda part: submesh.weight_sharding(axes, part.shape), leaves[name])

    return {name: of(name) for name in leaves}


def distribute_leaves(chain: StageChain, leaves: Leaves, parallel: Parallel) -> Leaves:
    """Of a mapped leaf each device reads its own slice, and the file's pages are let go before the
    next.
    """
    placed = {}
    for name, shardings in shardings_of(chain, leaves, parallel).items():
        check_unchanged(leaves[name])
        placed[name] = jax.block_until_ready(jax.tree.map(move_array, leaves[name], shardings))
        release(leaves[name])
    return placed
