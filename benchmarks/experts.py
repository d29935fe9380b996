"""What the time of a block with routed experts of 512 x 1,024 follows.

A forward pass of 4,096 tokens should follow the active experts, and not all of them. The fitting
should not follow the number of banks.
"""

import json
import tempfile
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


def model_of(experts: int, **others: int) -> jaxoff.Params:
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_attention_heads": 8,
        "num_hidden_layers": 1,
    }
    return jaxoff.init(
        {"model_type": "mixtral", "vocab_size": 8, "num_local_experts": experts} | sizes | others
    )


def layer_of(experts: int) -> Callable[[], Any]:
    """Its router and its experts, with their weights on the device as a walk has them."""
    params = model_of(experts)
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


def fitting_seconds(banks: int) -> float:
    """Of a block of 32 experts, of which 8 are active. The block before it does the compiling."""
    params = model_of(32, num_experts_per_tok=8, num_hidden_layers=2, vocab_size=4096)
    tokens = np.random.default_rng(0).integers(4096, size=(64, 256))
    with tempfile.TemporaryDirectory() as work:
        offload = jaxoff.Offload(experts_per_group=32 // banks, activations="disk", dir=work)
        result = jaxoff.quantize(params, jaxoff.Config(bits=4, data=tokens, offload=offload))
    return round(result.report.blocks[-1].seconds, 1)


def main() -> None:
    layers = layer_of(8), layer_of(64)
    few, many = (
        np.min([list(map(seconds_of, layers)) for _ in range(ROUNDS)], axis=0).round(3).tolist()
    )
    print(
        json.dumps({"seconds with 8": few, "seconds with 64": many, "ratio": round(many / few, 2)})
    )
    one, sixteen = map(fitting_seconds, (1, 16))
    print(json.dumps({"in 1 bank": one, "in 16": sixteen, "ratio": round(sixteen / one, 2)}))


if __name__ == "__main__":
    main()
