"""What users of an accelerator get by default: bf16 products, and cuDNN's attention.

The other tests ask an accelerator for float32, and so reach neither.
"""

import jax
import numpy as np
import pytest

import jaxoff
from jaxoff.models.names import flatten
from jaxoff_torch import from_torch
from tests.tiny import (
    FAMILIES,
    TOKENS,
    WITH_EXPERTS,
    WITHOUT_EXPERTS,
    batch_for,
    inputs_for,
    rounded,
    tiny_model,
    torch_logits,
)

pytestmark = [pytest.mark.slow, pytest.mark.accelerator]
every_family = pytest.mark.parametrize("family", [*FAMILIES, *WITHOUT_EXPERTS, *WITH_EXPERTS])


@pytest.fixture(autouse=True)
def _default_precision():
    with jax.default_matmul_precision(None):
        yield


def distance(actual, expected):
    """By the norm, since bf16 may send one token to another expert."""
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@every_family
@pytest.mark.parametrize("length", [13, 32])
def test_a_padded_batch_gives_pytorchs_logits(family, length):
    model = tiny_model(family, attn_implementation="eager")
    mask = np.arange(length) < np.array([[length], [6]])
    inputs = inputs_for(family) | {
        "input_ids": TOKENS.reshape(2, -1)[:, :length],
        "attention_mask": mask.astype(int),
    }
    real = slice(None) if family == "t5" else mask
    logits = np.asarray(jaxoff.apply(from_torch(model), **inputs))
    assert 1e-4 < distance(logits[real], torch_logits(model, **inputs)[real]) < 0.06


@every_family
def test_the_gradients_are_those_of_float32(folder_of, family):
    params = jaxoff.load(folder_of(family))

    def gradients():
        _, tree = jaxoff.loss_and_grads(params, batch_for(family))
        return np.concatenate([np.ravel(leaf) for leaf in flatten(tree).values()])

    with jax.default_matmul_precision("highest"):
        exact = gradients()
    assert 1e-4 < distance(gradients(), exact) < 0.15


@pytest.mark.parametrize("length", [24, 23])
@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "gemma3_text", "qwen3_5_text", "granitemoe", "deepseek_v3"]
)
def test_the_default_job_without_data_beats_plain_rounding(folder_of, family, length):
    params = jaxoff.load(folder_of(family))
    fitted = jaxoff.quantize(params, jaxoff.Config(bits=3, samples=64, seq_len=length))
    ours, plain = (
        jaxoff.evaluate(model, TOKENS, reference=params).kl
        for model in (fitted, rounded(params, bits=3))
    )
    assert ours < plain
