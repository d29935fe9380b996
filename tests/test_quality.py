"""How near a real pretrained model stays to itself. Tiny random models cannot show a worse solver.

The text is Python's language reference. Another seed, other windows or bf16 products move the KL by
up to 5%. The bounds lie 11% to 14% above its mean: lower them when the solve gets better.
"""

from pydoc_data.topics import topics

import numpy as np
import pytest

import jaxoff

pytestmark = [pytest.mark.slow, pytest.mark.download]
LENGTH = 128
# This topic is the same in Python 3.11 to 3.13. The topic "in" repeats a part of it.
EVALUATION = topics["comparisons"]
CALIBRATION = " ".join(text for name, text in topics.items() if name not in ("comparisons", "in"))


@pytest.fixture(scope="module")
def pythia():
    return jaxoff.load("EleutherAI/pythia-31m")


def windows_of(text, tokenizer, count):
    """[count, LENGTH] token ids, spread evenly over the text."""
    ids = tokenizer(" ".join(text.split()), verbose=False).input_ids
    starts = np.linspace(0, len(ids) - LENGTH, count).astype(int)
    return np.array([ids[start : start + LENGTH] for start in starts])


@pytest.mark.parametrize(
    ("settings", "most_kl"),
    [
        pytest.param({"bits": 3, "group_size": 64}, 0.17, id="int3"),
        pytest.param({"grid": "q3_k", "method": "solve"}, 0.106, id="q3_k"),
    ],
)
def test_the_kl_on_other_text_stays_within_its_bound(pythia, settings, most_kl):
    calibration = windows_of(CALIBRATION, pythia.tokenizer, 32)
    evaluation = windows_of(EVALUATION, pythia.tokenizer, 16)
    result = jaxoff.quantize(pythia, jaxoff.Config(data=calibration, **settings))
    assert jaxoff.evaluate(result, evaluation, reference=pythia).kl < most_kl
