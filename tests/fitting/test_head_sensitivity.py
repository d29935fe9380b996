import numpy as np

from jaxoff.fitting.problems.head_sensitivity import head_sensitivity

COLUMNS = np.random.default_rng(0).normal(size=(16, 500)).astype(np.float32)
SCALE = np.linspace(1, 2, 16, dtype=np.float32)


def test_it_is_the_covariance_of_what_the_head_reads():
    expected = np.cov(COLUMNS * SCALE[:, None])
    matrix, trusted = head_sensitivity(COLUMNS, SCALE)
    assert trusted
    np.testing.assert_allclose(matrix, expected / np.diag(expected).mean(), atol=1e-5)


def test_a_head_that_is_blind_to_a_channel_is_not_trusted():
    assert not head_sensitivity(COLUMNS, np.where(np.arange(16) == 3, 0.03 * SCALE, SCALE))[1]
