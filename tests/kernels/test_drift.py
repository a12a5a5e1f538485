import numpy as np
import pytest

from quantledger.kernels.drift import measure_and_fade


def test_the_gap_is_measured_before_it_fades():
    rng = np.random.default_rng(0)
    teacher, student = rng.normal(size=(2, 300, 500)).astype(np.float32)
    shares, fading = rng.uniform(size=(2, 300, 1)).astype(np.float32)
    gap = student - teacher

    measured = measure_and_fade(teacher, student, shares.ravel(), fading.ravel())

    assert measured == pytest.approx([np.square(shares * x).sum() for x in (gap, teacher)], 1e-5)
    assert np.allclose(student - teacher, gap / (1 + fading), atol=1e-5)
