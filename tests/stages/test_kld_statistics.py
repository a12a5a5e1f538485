import numpy as np
import pytest

from quantledger.formats.scores import TokenScores
from quantledger.formats.windows import Window
from quantledger.kernels.bootstrap import interval, resampled_sums
from quantledger.stages.measuring.summary import summarize


def scores(kld, loss=2.0):
    kld = np.ravel(kld).astype(float)
    same, yes = np.ones_like(kld), np.ones(len(kld), bool)
    grid = np.linspace(0.5, 2, 5)
    return TokenScores(kld, 2 * same, loss * same, yes, yes, same / 2, yes, grid, grid)


def windows(rows, **counts):
    return [
        Window(name=f"{domain}#{index}", domain=domain, length=1 + rows, prompt=1)
        for domain, count in counts.items()
        for index in range(count)
    ]


@pytest.mark.parametrize("count", [6, 16])
def test_intervals_cover_the_true_mean_about_95_times_in_100(count):
    samples = np.random.default_rng(1).normal(3, 1, (count, 600))
    means = resampled_sums(samples, [0]) / count
    bounds = np.array([interval(column, count) for column in means.T])
    assert 0.92 < np.mean((bounds[:, 0] < 3) & (bounds[:, 1] > 3)) < 0.98


def test_correlated_tokens_widen_the_interval():
    generator = np.random.default_rng(0)
    kld = generator.uniform(1, 2, (16, 1)) + generator.uniform(0, 0.1, (16, 200))
    (found,) = summarize({"a": scores(kld)}, windows(200, text=16), None, 0).candidates
    half_width = (found.intervals["mean_kld"].high - found.intervals["mean_kld"].low) / 2
    assert half_width == pytest.approx(2.13 * kld.mean(axis=1).std(ddof=1) / 4, rel=0.1)
    assert half_width > 10 * 1.96 * kld.std() / np.sqrt(kld.size)


def test_pairing_resolves_a_gap_that_the_separate_intervals_hide():
    kld = np.random.default_rng(0).uniform(1, 3, 12)
    found = summarize({"a": scores(0.95 * kld), "b": scores(kld)}, windows(1, text=12), None, 0)
    a, b = (candidate.intervals["mean_kld"] for candidate in found.candidates)
    forward, backward = (pair.metrics["mean_kld"] for pair in found.pairs)
    assert b.low < a.high
    assert forward.difference_interval.high < 0 < backward.difference_interval.low
    assert (forward.ratio_interval.low, forward.ratio_interval.high) == pytest.approx((0.95, 0.95))
    assert (forward.windows_won, backward.windows_won) == (12, 0)


def test_equal_candidates_differ_by_exactly_nothing():
    same = scores(np.random.default_rng(0).uniform(size=37))
    found = summarize(dict.fromkeys("abc", same), windows(1, text=37), None, 0)
    assert len(found.pairs) == 6
    for comparison in (each for pair in found.pairs for each in pair.metrics.values()):
        bounds = comparison.difference_interval
        assert (bounds.low, bounds.high, comparison.windows_won) == (0, 0, 0)


def test_pooling_weighs_tokens_and_the_domain_mean_weighs_domains():
    layout = windows(1, small=6) + windows(3, large=6)
    (found,) = summarize({"a": scores([1] * 6 + [5] * 18)}, layout, None, 0).candidates
    assert (found.mean_kld, found.domain_mean.mean_kld) == (4, 3)
    assert (found.domains["small"].mean_kld, found.domains["large"].tokens) == (1, 18)
    assert found.domain_mean.intervals["mean_kld"].low == 3
    assert found.clean is None


def test_too_few_windows_give_no_interval_and_say_so():
    kld = np.arange(11)
    found = summarize({"a": scores(kld), "b": scores(kld + 1)}, windows(1, few=5, more=6), None, 0)
    a, pair = found.candidates[0], found.pairs[0]
    for figures in (a.domains["few"], a.domain_mean):
        assert figures.intervals == {}
        assert "too few windows" in figures.why_no_intervals
    assert a.domains["more"].intervals
    assert pair.domains["few"]["mean_kld"].difference_interval is None
    assert pair.domains["more"]["mean_kld"].difference_interval.high == pytest.approx(-1)


def test_the_seed_alone_decides_the_resamples():
    arguments = {"a": scores(np.random.default_rng(0).uniform(size=20))}, windows(1, text=20), None
    assert summarize(*arguments, 1) == summarize(*arguments, 1) != summarize(*arguments, 2)


@pytest.mark.parametrize("loss", [800, np.inf])
def test_a_perplexity_past_any_number_is_void(loss):
    found = summarize({"a": scores([1] * 6, loss), "b": scores([1] * 6)}, windows(1, t=6), None, 0)
    broken = found.candidates[0]
    assert (broken.mean_kld, broken.perplexity, broken.per_window[0].perplexity) == (1, None, None)
    assert "perplexity" not in broken.intervals
    assert "perplexity" not in found.pairs[0].metrics
    assert broken.confidence.best_temperature is None
