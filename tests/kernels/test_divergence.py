import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, rel_entr, softmax

from quantledger.kernels.divergence import INVERSE_TEMPERATURES, compare_rows, tempered_losses


def compare(reference, candidate, targets=None, threads=2):
    reference, candidate = np.atleast_2d(reference, candidate)
    targets = np.zeros(len(reference)) if targets is None else np.asarray(targets)
    return compare_rows(reference, candidate, targets.astype(np.int32), threads)


@given(
    seed=st.integers(0, 2**32),
    vocabulary=st.sampled_from([1, 2, 7, 1023, 1024, 1025, 5000]),
    spread=st.sampled_from([1e-3, 1, 10, 50]),
    noise=st.sampled_from([1e-4, 0.1, 10]),
    offset=st.sampled_from([0, -1e4, 1e4]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_matches_scipy(seed, vocabulary, spread, noise, offset, dtype):
    generator = np.random.default_rng(seed)
    reference = generator.normal(offset, spread, (5, vocabulary)).astype(dtype)
    candidate = (reference + generator.normal(0, noise, reference.shape)).astype(dtype)
    targets, rows = generator.integers(vocabulary, size=5), np.arange(5)
    expected = log_softmax(reference.astype(np.float64), axis=1)
    actual = log_softmax(candidate.astype(np.float64), axis=1)

    found = compare(reference, candidate, targets)

    def close(values):
        return pytest.approx(values, rel=1e-11, abs=1e-11)

    assert found["kld"] == close((np.exp(expected) * (expected - actual)).sum(axis=1))
    assert found["reference_loss"] == close(-expected[rows, targets])
    assert found["candidate_loss"] == close(-actual[rows, targets])
    assert found["confidence"] == close(np.exp(actual.max(axis=1)))
    assert (found["reference_top"] == reference.argmax(axis=1)).all()
    assert (found["candidate_top"] == candidate.argmax(axis=1)).all()
    rivals = candidate[rows, reference.argmax(axis=1), None]
    assert (found["rank"] == (candidate > rivals).sum(axis=1)).all()
    assert not compare(reference, reference.copy())["kld"].any()


def test_a_true_token_far_below_the_top_is_not_clamped():
    found = compare(np.float32([0, -40]), np.float32([0, -900]), [1])
    assert found["reference_loss"][0] == pytest.approx(40, rel=1e-15)
    assert found["candidate_loss"][0] == 900


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min])
def test_tokens_that_the_reference_masks_add_nothing(mask):
    reference, candidate = np.float32([[1, mask, 2, mask], [0.5, mask, 1, 3]])
    expected = rel_entr(softmax(np.float64(reference)), softmax(np.float64(candidate))).sum()
    assert compare(reference, candidate)["kld"][0] == pytest.approx(expected, rel=1e-12)


def test_a_token_that_only_the_candidate_masks_gives_infinity():
    assert compare(np.float32([0, -30]), np.float32([0, -np.inf]))["kld"][0] == np.inf


@pytest.mark.parametrize(("where", "value"), [(700, np.nan), (3, np.inf), (slice(None), -np.inf)])
def test_an_unusable_row_gives_nan_and_spares_the_others(where, value):
    good = np.ones((2, 1000), np.float32)
    bad = good.copy()
    bad[1, where] = value
    for found in (compare(good, bad), compare(bad, good)):
        np.testing.assert_array_equal(found["kld"], [0, np.nan])


def test_the_number_of_threads_changes_no_bit():
    reference, candidate = np.random.default_rng(0).standard_normal((2, 5, 3000), np.float32)
    results = {compare(reference, candidate, threads=threads).tobytes() for threads in (1, 2, 7)}
    assert len(results) == 1


def test_tempered_losses_match_scipy():
    logits = np.random.default_rng(0).normal(0, 5, (3, 1500)).astype(np.float32)
    logits[:, 9] = -np.inf
    found = tempered_losses(logits, np.int32([4, 4, 4]), 2)
    scaled = INVERSE_TEMPERATURES[:, None] * logits[:, None, :]
    assert found == pytest.approx(-log_softmax(scaled, axis=2)[:, :, 4], rel=1e-10)


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min, -1e9, -800])
@pytest.mark.parametrize("candidate_masks", [0, 1500, 3000])
def test_a_row_may_start_with_whole_blocks_of_masked_tokens(mask, candidate_masks):
    reference, candidate = np.random.default_rng(0).standard_normal((2, 5000), np.float32)
    reference[:3000] = candidate[:candidate_masks] = mask
    expected = rel_entr(softmax(np.float64(reference)), softmax(np.float64(candidate))).sum()
    assert compare(reference, candidate)["kld"][0] == pytest.approx(expected, rel=1e-11)
    candidate[:3001] = -np.inf
    assert compare(reference, candidate)["kld"][0] == np.inf


def test_maxima_that_rise_in_every_block():
    reference, candidate = np.linspace(-60, 9, 20_000), np.linspace(-5, 30, 20_000)
    expected = rel_entr(softmax(reference), softmax(candidate)).sum()
    assert compare(reference, candidate)["kld"][0] == pytest.approx(expected, rel=1e-11)
