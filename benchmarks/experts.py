"""Whether a layer's time follows its active experts, or all of them: 4,096 tokens, 2 experts each
of 512 x 1,024.
"""

import json
import time
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax
import numpy as np

import jaxoff
from jaxoff.models.names import flatten
from jaxoff.parallel.submesh import submeshes_of
from jaxoff.runtime.walk import run_stage

TOKENS = 4096
WIDTH = 1024
INNER = 512
ROUNDS = 7


def layer_of(experts: int) -> Callable[[], Any]:
    """Its router and its experts, with their weights on the device as a walk has them."""
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_attention_heads": 8,
        "num_hidden_layers": 1,
    }
    params = jaxoff.init(
        {"model_type": "mixtral", "vocab_size": 8, "num_local_experts": experts} | sizes
    )
    submesh = submeshes_of(jaxoff.Parallel())[0]
    pieces = params.chain.blocks[0].in_banks(experts)[1:]
    steps = [
        partial(
            run_stage,
            each.blueprint,
            submesh.weights(each.blueprint, each.weights(flatten(params))),
        )
        for each in pieces
    ]
    flow = submesh.batch(
        {"hidden": np.random.default_rng(0).standard_normal((1, TOKENS, WIDTH), np.float32)}
    )
    return lambda: jax.block_until_ready(reduce(lambda flow, step: step(flow), steps, flow))


def seconds_of(layer: Callable[[], Any]) -> float:
    started = time.perf_counter()
    layer()
    return time.perf_counter() - started


def main() -> None:
    layers = layer_of(8), layer_of(64)
    few, many = (
        np.min([list(map(seconds_of, layers)) for _ in range(ROUNDS)], axis=0).round(3).tolist()
    )
    print(
        json.dumps({"seconds with 8": few, "seconds with 64": many, "ratio": round(many / few, 2)})
    )


if __name__ == "__main__":
    main()
