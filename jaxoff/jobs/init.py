"""`init`: random weights, each device making only its own slice."""

import os
import re
import zlib
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxoff.core.checks import check_kind, check_seed
from jaxoff.core.parallel import Parallel
from jaxoff.formats.loading import shapes_of
from jaxoff.formats.source import Source
from jaxoff.models.names import nest
from jaxoff.models.params import Params, assemble, checked_leaves
from jaxoff.parallel.resting import shardings_of


def init(model_config: Any, *, seed: int = 0, parallel: Parallel | None = None) -> Params:
    """Random `Params` in the config's dtype. The values depend on `seed`, and not on `parallel`.

    Norms multiply by 1, and biases are 0. Matrices are normal, with a deviation of the config's
    `initializer_range`, or where it has none, of 1 / sqrt(inputs).

    Args:
        model_config: a Hugging Face config, as an object or a dict; or a Hub id or folder that has
            one.
        parallel: shard the weights as they are made. Without it they are all on one device.
    """
    check_seed(seed)
    check_kind("parallel", parallel, Parallel, optional=True)
    shapes = _shapes_from(model_config)
    architecture = shapes.architecture
    abstract = checked_leaves(shapes)
    leaves = {}
    constants = {"scale": 1.0 - architecture.norms.offset, "bias": 0.0}
    shardings = shardings_of(architecture.chain, abstract, parallel or Parallel())
    for name, sharding in shardings.items():
        shape = abstract[name].shape
        kind = name.rpartition(".")[2]
        deviation = (
            architecture.text_config.get("initializer_range")
            or shape[0 if kind == "kernel" else -1] ** -0.5
        )
        constant = constants.get(kind)
        if re.fullmatch(architecture.norms.start_at_one, name):
            constant = 1.0
        make = _maker(shape, abstract[name].dtype, constant, deviation, sharding)
        leaves[name] = make(np.uint32(seed), np.uint32(zlib.crc32(name.encode())))
    return assemble(nest(leaves), architecture, shapes.assets)


def _shapes_from(model_config: Any) -> Params:
    if not isinstance(model_config, str | os.PathLike):
        return shapes_of(model_config)
    found = Source.find(model_config)
    shapes = shapes_of(found.config())
    shapes.assets = found.assets()
    return shapes


@cache
def _maker(
    shape: tuple[int, ...], dtype: Any, constant: float | None, deviation: float, sharding: Sharding
) -> Any:
    def make(seed: jax.Array, leaf: jax.Array) -> jax.Array:
        if constant is not None:
            return jnp.full(shape, constant, dtype)
        # Each value is then a function of its own index, whichever device makes it.
        with jax.threefry_partitionable(True):
            key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), leaf)
            return (deviation * jax.random.normal(key, shape)).astype(dtype)

    return jax.jit(make, out_shardings=sharding)
