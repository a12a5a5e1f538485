import pytest

from tests.gates.simulator import candidate, failed, figures, labels, passed

NO_INTERVAL = "has no interval to judge it by: there are too few windows, or it never has one."


def usage(swapped_out):
    used = {"wall_seconds": 1, "cpu_seconds": 1, "peak_memory": 1, "limits": {}}
    return used | {"swapped_out": swapped_out}


@pytest.fixture
def sim(sim):
    counts = {"words": 3, "a.b": 4, "rows": [{"x": 5}, {"x": 6}], "flag": True, "void": None}
    sim.run("count", metrics=counts, usage=usage(0))
    sim.run("q4", "quantize", weights="base")
    sim.model("theirs", derived_from=["base"], calibration=["unknown"])
    pools = {"clean": figures(0.5, 0.7), "domain_mean": figures(1, 2)}
    sim.measure(
        "q4",
        "theirs",
        candidates=[
            candidate("q4", domains={"code": figures(0.2, 0.4)}, **pools),
            candidate("theirs", low=0.3, high=0.5, clean=figures()),
        ],
    )
    return sim


@pytest.mark.parametrize(
    ("bounds", "outcome", "rules"),
    [
        ({"min": 3, "max": 3}, "passed", ["least allowed is 3", "most allowed is 3"]),
        ({"min": 3.5, "max": 9}, "failed", ["least allowed is 3.5"]),
        ({"max": 2.5}, "failed", ["most allowed is 2.5"]),
        ({"max": 0}, "failed", ["most allowed is 0"]),
    ],
)
def test_bounds_are_inclusive(sim, bounds, outcome, rules):
    verdict = sim.gate("threshold", metric="count.words", **bounds)
    assert verdict.outcome == outcome
    assert verdict.reasons == [f"count.words is 3; the {rule}." for rule in rules]
    assert verdict.labels == []


@pytest.mark.parametrize(("path", "value"), [("a.b", 4), ("rows.0.x", 5), ("rows.1.x", 6)])
def test_a_path_through_tables_and_lists(sim, path, value):
    passed(sim.gate("threshold", metric=f"count.{path}", min=value, max=value))


def test_a_stage_with_a_dot_in_its_name(sim):
    sim.run("count.v2.1", metrics={"words": 7})
    passed(sim.gate("threshold", metric="count.v2.1.words", min=7))


@pytest.mark.parametrize("path", ["flag", "void", "rows", "rows.2.x", "rows.x.void", "words.void"])
def test_what_is_not_a_number(sim, path):
    (reason,) = failed(sim.gate("threshold", metric=f"count.{path}", min=0))
    assert reason.startswith(f"count.{path} is missing, void or not a number.")


def test_only_a_misspelt_metric_gets_a_hint(sim):
    assert failed(sim.gate("threshold", metric="count.word", min=0)) == [
        'count.word is missing, void or not a number. Did you mean "words"?'
    ]
    sim.run("count.v2", metrics={"void": None})
    assert failed(sim.gate("threshold", metric="count.v2.void", min=0)) == [
        "count.v2.void is missing, void or not a number."
    ]


def test_a_misspelt_stage(sim):
    sim.run("cont/a")
    assert failed(sim.gate("threshold", metric="cont/b.words", min=0)) == [
        '"cont/b.words" is not a stage\'s name, a dot and one of its metrics. Did you mean "count"?'
    ]


def test_a_stale_figure(sim):
    sim.edit("count", version=2)
    assert failed(sim.gate("threshold", metric="count.words", min=0)) == [
        '"count" has no fresh record.'
    ]


@pytest.mark.parametrize(
    ("metric", "key", "value"),
    [
        ("count.words", "candidate", "q4"),
        ("count.words", "domain", "code"),
        ("quality.mean_kld", "level", 1),
        ("quality.mean_kld", "prompt_tokens", 1),
        ("quality.usage.swapped_out", "candidate", "q4"),
        ("quality.clean.mean_kld", "domain", "code"),
    ],
)
def test_a_selector_that_would_be_ignored(sim, metric, key, value):
    verdict = sim.gate("threshold", metric=metric, max=9, **{key: value})
    assert failed(verdict) == [f"{metric} has no `{key}` to select."]


def test_an_imported_figure_is_labelled(sim):
    sim.run("tasks", "evidence", metrics={"accuracy": 1})
    verdict = sim.gate("threshold", metric="tasks.accuracy", min=1)
    assert labels(verdict) == ["tasks: imported, not measured here"]


def test_usage_is_judged_for_every_step_of_a_stage(sim):
    sim.run("count/split/a", usage=usage(4096))
    sim.run("counter", usage=usage(1))
    assert failed(sim.gate("threshold", metric="count.usage.swapped_out", max=0)) == [
        "count/split/a.usage.swapped_out is 4096; the most allowed is 0."
    ]


def test_the_usage_of_one_step(sim):
    sim.run("count/split", usage=usage(4096))
    assert passed(sim.gate("threshold", metric="count/split.usage.swapped_out", min=1)) == [
        "count/split.usage.swapped_out is 4096; the least allowed is 1."
    ]


def test_usage_that_is_misspelt_or_was_not_recorded(sim):
    assert failed(sim.gate("threshold", metric="count.usage.swapped", max=0)) == [
        'count.usage.swapped is missing, void or not a number. Did you mean "swapped_out"?'
    ]
    assert failed(sim.gate("threshold", metric="q4.usage.swapped_out", max=0)) == [
        "q4.usage.swapped_out is missing, void or not a number."
    ]


@pytest.mark.parametrize(
    ("bound", "outcome"),
    [
        ({"max": 0.3}, "passed"),
        ({"max": 0.25}, "failed"),
        ({"min": 0.1}, "passed"),
        ({"min": 0.15}, "failed"),
    ],
)
def test_a_sample_is_judged_by_the_worse_end_of_its_interval(sim, bound, outcome):
    verdict = sim.gate("threshold", metric="quality.mean_kld", candidate="q4", **bound)
    assert verdict.outcome == outcome
    assert verdict.reasons[0].startswith('quality.mean_kld of "q4" is 0.2 [0.1, 0.3]; the')


def test_with_no_candidate_named_every_one_must_pass(sim):
    (reason,) = failed(sim.gate("threshold", metric="quality.mean_kld", max=0.3))
    assert '"theirs" is 0.4 [0.3, 0.5]' in reason


@pytest.mark.parametrize(
    ("path", "keys", "reading"),
    [
        ("mean_kld", {"domain": "code"}, "in code is 0.3 [0.2, 0.4]"),
        ("clean.mean_kld", {}, "is 0.6 [0.5, 0.7]"),
        ("domain_mean.mean_kld", {}, "is 1.5 [1, 2]"),
        ("windows", {}, "is 20"),
        ("tokens", {}, "is 100"),
    ],
)
def test_domains_pools_and_counts(sim, path, keys, reading):
    verdict = sim.gate("threshold", metric=f"quality.{path}", candidate="q4", min=0, **keys)
    assert passed(verdict) == [f'quality.{path} of "q4" {reading}; the least allowed is 0.']


@pytest.mark.parametrize(
    ("path", "keys", "reason"),
    [
        ("mean_kld", {"candidate": "q"}, ' has no candidate "q". Did you mean "q4"?'),
        ("mean_kld", {"domain": "cod"}, ' has no domain "cod". Did you mean "code"?'),
        ("mean_kl", {}, ' is missing, void or not a number. Did you mean "mean_kld"?'),
        ("perplexity", {}, f' of "q4" {NO_INTERVAL}'),
    ],
)
def test_a_sample_that_cannot_be_judged(sim, path, keys, reason):
    verdict = sim.gate("threshold", metric=f"quality.{path}", max=99, **keys)
    assert failed(verdict) == [f"quality.{path}{reason}"]


def test_a_model_of_unknown_calibration_has_no_clean_figure(sim):
    assert failed(sim.gate("threshold", metric="quality.clean.mean_kld", max=9)) == [
        '"theirs" has no quality.clean.mean_kld: its calibration is unknown, or no window was'
        " checked and found clean."
    ]


def test_an_override_shows_only_when_the_gate_would_fail(sim):
    kept = sim.gate("threshold", metric="count.words", max=3, override="known")
    assert (kept.outcome, kept.override) == ("passed", None)
    broken = sim.gate("threshold", metric="count.words", max=2, override="known")
    assert (broken.outcome, broken.override) == ("overridden", "known")
