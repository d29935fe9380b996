"""Which directions of the residual stream matter: those in which the head tells tokens apart."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.filemap import check_unchanged, read_mapped, release
from jaxoff.data.samples import Samples
from jaxoff.models.names import is_scale_name
from jaxoff.models.params import Params, checked_leaves
from jaxoff.models.tasks import IGNORED
from jaxoff.parallel.moves import fetch_whole
from jaxoff.parallel.submesh import Submesh
from jaxoff.quant.matmul import exact_matmul

_MOST_TOKENS = 2**14
_LEAST_SHARE = 0.1  # of the median channel's sensitivity


def measure_head_sensitivity(
    params: Params, samples: Samples, submesh: Submesh
) -> jax.Array | None:
    """[width, width], or None if the model has no head or the matrix is not to be trusted."""
    architecture = params.architecture
    if not architecture.head.predicts_tokens:
        return None
    leaves = checked_leaves(params)
    labels = samples.columns["labels"]
    labels = labels[labels != IGNORED]
    tokens = labels[:: math.ceil(len(labels) / _MOST_TOKENS)]  # as often as the data has them

    head = fetch_whole(leaves[architecture.head.name])
    check_unchanged(head)
    columns = head[tokens].T if architecture.head.tied else head[:, tokens]
    release(head)

    final_norm = architecture.chain.stages[-1].own.values()
    scale = leaves[next(filter(is_scale_name, final_norm))]
    gains = fetch_whole(read_mapped(scale)).astype(np.float32)
    gains += np.float32(architecture.norms.offset)
    sensitivity, is_trusted = head_sensitivity(*submesh.whole((columns, gains)))
    return sensitivity if fetch_whole(is_trusted) else None


@jax.jit
def head_sensitivity(columns: jax.Array, gains: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The Fisher matrix of the last hidden state, if each prediction were the data's frequencies.

    `columns` are the head's, [width, drawn tokens], and `gains` the final norm's. The matrix has a
    mean diagonal of 1. With it comes whether to trust it: not if the norm all but mutes a channel,
    as in some older models. The blocks still read such channels, and the solve would pile its error
    into them.
    """
    columns = columns.astype(jnp.float32) * gains[:, None]
    columns -= columns.mean(axis=1, keepdims=True)
    covariance = exact_matmul(columns, columns.T)
    by_channel = jnp.diag(covariance)
    is_trusted = by_channel.min() > _LEAST_SHARE * jnp.median(by_channel)
    return covariance / (by_channel.mean() + 1e-30), is_trusted
