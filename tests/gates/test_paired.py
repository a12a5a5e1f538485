"""The gates `improves` and `no-regression`, and the figures that they are shown."""

import pytest

from quantledger.gates.audit import NoEvidence
from quantledger.gates.divergence import divergence
from tests.gates.simulator import candidate, comparison, cut, failed, figures, passed, shared

NO_INTERVAL = "has no interval to judge it by: there are too few windows, or it never has one."
HEALED_MINUS_Q4 = 'quality.{}, "healed" minus "q4",'
BETTER = comparison(-0.3, -0.1, ratio=(0.4, 0.6))


@pytest.fixture
def sim(sim):
    sim.run("q4", "quantize", weights="base")
    sim.run("healed", "heal", weights="q4", calibration="wiki")
    return sim


def pair(candidate="healed", baseline="q4", domains=None, clean=None, **metrics):
    names = {"candidate": candidate, "baseline": baseline}
    return names | {"metrics": metrics, "domains": domains or {}, "clean": clean or {}}


def judged(sim, kind, pairs, metric="mean_kld", **keys):
    sim.measure("q4", "healed", pairs=pairs)
    return sim.gate(kind, metric=f"quality.{metric}", candidate="healed", baseline="q4", **keys)


@pytest.mark.parametrize(
    ("metric", "low", "high", "outcome", "side"),
    [
        ("mean_kld", -0.3, -0.1, "passed", "below"),
        ("mean_kld", -0.3, 0, "failed", "below"),
        ("mean_kld", -0.3, 0.1, "failed", "below"),
        ("top1_agreement", 0.1, 0.3, "passed", "above"),
        ("top1_agreement", 0, 0.3, "failed", "above"),
        ("top1_agreement", -0.3, -0.1, "failed", "above"),
    ],
)
def test_all_of_the_interval_must_be_on_the_better_side(sim, metric, low, high, outcome, side):
    verdict = judged(sim, "improves", [pair(**{metric: comparison(low, high)})], metric)
    assert verdict.outcome == outcome
    assert verdict.reasons == [
        f"{HEALED_MINUS_Q4.format(metric)} is {(low + high) / 2:.4g} [{low}, {high}];"
        f" all of the interval must be {side} 0."
    ]


def test_max_ratio_bounds_the_upper_end_of_the_ratio(sim):
    passed(judged(sim, "improves", [pair(mean_kld=BETTER)], max_ratio=0.6))
    assert failed(judged(sim, "improves", [pair(mean_kld=BETTER)], max_ratio=0.55)) == [
        "The ratio is 0.5 [0.4, 0.6]; the most allowed is 0.55."
    ]


@pytest.mark.parametrize(
    ("metric", "compared"),
    [("mean_kld", comparison(-2, -1)), ("top1_agreement", comparison(1, 2, ratio=(0.1, 0.2)))],
)
def test_max_ratio_where_there_is_no_ratio_to_bound(sim, metric, compared):
    verdict = judged(sim, "improves", [pair(**{metric: compared})], metric, max_ratio=1)
    assert failed(verdict) == [f"quality.{metric} has no ratio that `max_ratio` could bound."]


def test_a_difference_with_no_interval(sim):
    verdict = judged(sim, "improves", [pair(mean_kld=BETTER | {"difference_interval": None})])
    assert failed(verdict) == [f"{HEALED_MINUS_Q4.format('mean_kld')} {NO_INTERVAL}"]


def test_only_other_pairs_were_compared(sim):
    others = [pair(*names, mean_kld=BETTER) for names in (("q4", "healed"), ("healed", "q8"))]
    assert failed(judged(sim, "improves", others)) == [
        '"quality" does not compare "healed" with "q4".'
    ]


def test_a_metric_that_is_not_compared(sim):
    assert failed(judged(sim, "improves", [pair(mean_kld=BETTER)], "mean")) == [
        'quality.mean is not compared. Did you mean "mean_kld"?'
    ]


def test_figures_of_an_outside_tool(sim):
    sim.measure("q4", "healed", measured_by="llama-perplexity")
    verdict = sim.gate("improves", metric="quality.mean_kld", candidate="healed", baseline="q4")
    assert failed(verdict) == [
        "llama-perplexity gives no paired interval to judge quality.mean_kld by."
    ]


def test_a_stage_that_compares_nothing(sim):
    verdict = sim.gate("improves", metric="q4.size", candidate="healed", baseline="q4")
    assert failed(verdict) == ['"q4" did not record the figures that this gate needs.']


def by_domain(metric="mean_kld", **intervals):
    domains = {name: {metric: comparison(*ends)} for name, ends in intervals.items()}
    return [pair(domains=domains, **{metric: BETTER})]


def test_a_regression_in_one_domain_beyond_the_margin(sim):
    pairs = by_domain(code=(-0.1, 0.1), wiki=(-0.2, -0.1))
    assert len(passed(judged(sim, "no-regression", pairs, margin=0.1))) == 2
    assert failed(judged(sim, "no-regression", pairs, margin=0.05)) == [
        f"{HEALED_MINUS_Q4.format('mean_kld in code')} is 0 [-0.1, 0.1]; it may be worse by 0.05."
    ]


def test_a_regression_in_a_metric_where_higher_is_better(sim):
    pairs = by_domain("top1_agreement", code=(-0.2, 0))
    failed(judged(sim, "no-regression", pairs, "top1_agreement", margin=0.1))


def test_a_domain_that_lacks_the_metric(sim):
    pairs = [pair(mean_kld=BETTER, domains={"code": {}})]
    assert failed(judged(sim, "no-regression", pairs, margin=1)) == [
        f"{HEALED_MINUS_Q4.format('mean_kld in code')} {NO_INTERVAL}"
    ]


def test_a_comparison_with_no_domain(sim):
    verdict = judged(sim, "no-regression", by_domain(), margin=1)
    assert failed(verdict) == ["There is nothing to judge."]


@pytest.mark.parametrize(
    ("empty", "named"),
    [
        ("abcdefghij", "a, b, c, d, e, f, g, h, i, j"),
        ("abcdefghijk", "a, b, c, d, e, f, g, h, i, j and 1 more"),
    ],
)
def test_domains_that_were_given_no_window(sim, empty, named):
    sim.run("windows", "windows", data="text", metrics=cut({"code": 20} | dict.fromkeys(empty, 0)))
    assert failed(judged(sim, "no-regression", by_domain(code=(-2, -1)), margin=1)) == [
        f"No window was scored in {named}, so a regression there would not show."
    ]


def test_a_domain_whose_windows_were_all_dropped(sim):
    sim.run("all", "windows", data="text", metrics=cut({"code": 20, "wiki": 2}))
    sim.run("windows", "drop-overlap", windows="all", metrics=cut({"code": 20}, ["w#1", "w#2"]))
    sim.measure("q4", "healed")
    found = divergence(sim.audit, "quality")
    assert (found.dropped, found.empty_domains) == (2, ["wiki"])


def test_windows_from_a_command_tell_nothing_of_domains(sim):
    sim.run("windows", data="text")
    sim.measure("q4", "healed")
    found = divergence(sim.audit, "quality")
    assert (found.dropped, found.empty_domains) == (0, [])


def test_a_summary_of_no_known_score_has_no_clean_figure(sim):
    sim.summarise("q4", candidates=[candidate("q4", clean=figures())])
    assert divergence(sim.audit, "quality").candidates[0].clean is None


def test_windows_that_recorded_something_else(sim):
    sim.run("windows", "windows", data="text")
    sim.measure("q4")
    with pytest.raises(NoEvidence, match='"windows" did not record'):
        divergence(sim.audit, "quality")


@pytest.mark.parametrize("calibration", [["unknown"], None])
def test_clean_figures_are_kept_only_where_calibration_is_known(sim, calibration):
    sim.model("theirs", derived_from=["base"], calibration=calibration)
    names = ["q4", "healed@cpu@2", "theirs", "theirs@cpu"]
    pairs = [("healed@cpu@2", "q4"), ("theirs", "q4"), ("q4", "theirs@cpu")]
    sim.measure(
        "q4",
        "healed",
        "theirs",
        candidates=[candidate(name, clean=figures()) for name in names],
        pairs=[pair(*each, clean={"mean_kld": BETTER}) for each in pairs],
    )
    found = divergence(sim.audit, "quality")
    assert [each.name for each in found.candidates if each.clean] == names[:2]
    assert [list(each.clean) for each in found.pairs] == [["mean_kld"], [], []]


def test_a_window_counts_as_overlapping_only_for_the_model_that_saw_it(sim):
    sim.measure("q4", "healed")
    sim.overlap("own", "wiki", shared("seen", scored=True), shared("context", scored=False))
    sim.overlap("other-text", "books", shared("unseen", scored=True))
    sim.overlap("other-windows", "wiki", shared("elsewhere", scored=True), windows="others")
    sim.overlap("stale", "wiki", shared("once", scored=True))
    sim.edit("stale", version=2)
    assert divergence(sim.audit, "quality").overlapping == {"q4": set(), "healed": {"seen"}}
