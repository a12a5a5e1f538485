import pytest

from tests.gates.simulator import failed, labels, passed, shared

CLEAN = 'No scored span of 20 windows shares a 16-gram with "wiki".'
UNCHECKED = 'The windows of "score/q4" were not checked against "{}".'
SILENT = (
    'The plan does not say what "{}" was calibrated on. Give it `calibration`: a list of inputs,'
    ' [] for none, or "unknown".'
)


@pytest.fixture
def sim(sim):
    sim.run("q4", "quantize", weights="base", calibration="wiki")
    sim.measure("q4")
    sim.overlap("check", "wiki")
    return sim


def span(start, *, scored):
    return {"start": start, "end": start + 16, "scored": scored, "document": "a.txt", "offset": 7}


def test_checked_windows_that_share_nothing_pass(sim):
    verdict = sim.verdict("disjoint")
    assert passed(verdict) == [CLEAN]
    assert verdict.labels == []


def test_a_model_with_no_calibration_needs_no_check(sim):
    sim.run("q4", "quantize", weights="base")
    del sim.steps["check"]
    assert passed(sim.verdict("disjoint")) == [
        "No scored model has calibration data in its lineage."
    ]


def test_a_measurement_that_scores_no_text_needs_no_check(sim):
    sim.model("silent")
    sim.run("timing", "timing", candidate="silent")
    passed(sim.verdict("disjoint"))


def test_a_check_that_was_left_out(sim):
    del sim.steps["check"]
    assert failed(sim.verdict("disjoint")) == [UNCHECKED.format("wiki")]


def test_a_check_of_other_windows(sim):
    sim.overlap("check", "wiki", windows="other windows")
    assert failed(sim.verdict("disjoint")) == [UNCHECKED.format("wiki")]


def test_a_check_against_nothing(sim):
    sim.run("check", "overlap", windows="windows", metrics=sim.entries["check"].record.metrics)
    assert failed(sim.verdict("disjoint")) == [UNCHECKED.format("wiki")]


@pytest.mark.parametrize(
    ("n", "outcome"), [(0, "failed"), (1, "passed"), (16, "passed"), (17, "failed")]
)
def test_a_check_must_be_at_least_as_strict_as_16_tokens(sim, n, outcome):
    sim.overlap("check", "wiki", n=n)
    assert sim.verdict("disjoint").outcome == outcome


def test_calibration_anywhere_in_the_lineage_must_be_checked(sim):
    sim.model("download", derived_from=["base"], calibration=["theirs"])
    sim.run("imatrix", "imatrix", weights="download", calibration="books")
    sim.run("q4", "quantize", weights="imatrix", calibration="wiki")
    assert failed(sim.verdict("disjoint")) == [UNCHECKED.format(n) for n in ("books", "theirs")]


def test_a_declared_ancestor_does_not_hide_a_recorded_one(sim):
    sim.run("imatrix", "imatrix", weights="base", calibration="books")
    sim.run("q4", weights="imatrix")
    sim.model("q4", derived_from=["base"], calibration=[])
    assert failed(sim.verdict("disjoint")) == [UNCHECKED.format("books")]


def test_the_faults_of_every_candidate_are_given(sim):
    sim.model("a")
    sim.model("b")
    sim.measure("a", "b")
    assert failed(sim.verdict("disjoint")) == [SILENT.format("a"), SILENT.format("b")]


def test_an_ancestor_that_says_nothing_of_its_calibration(sim):
    sim.model("download", derived_from=["base"])
    sim.run("q4", "quantize", weights="download")
    assert failed(sim.verdict("disjoint")) == [SILENT.format("download")]
    sim.model("download", derived_from=["base"], calibration=[])
    passed(sim.verdict("disjoint"))


def test_only_a_reference_may_be_silent(sim):
    sim.run("score/q4", "score", candidate="q4", windows="windows")
    assert failed(sim.verdict("disjoint")) == [SILENT.format("base")]


def test_unknown_calibration_passes_with_a_label_that_descendants_inherit(sim):
    sim.model("download", derived_from=["base"], calibration=["unknown"])
    sim.run("q4", "quantize", weights="download", calibration="wiki")
    sim.score("download")
    verdict = sim.verdict("disjoint")
    caveat = 'Overlap cannot be ruled out for "q4", "download": calibration unknown.'
    assert passed(verdict) == [CLEAN, caveat]
    assert labels(verdict) == ["q4: calibration unknown", "download: calibration unknown"]


def test_a_stale_check(sim):
    sim.file("wiki", "other")
    assert failed(sim.verdict("disjoint")) == ['"check" has no fresh record.']


def test_a_check_that_recorded_something_else(sim):
    sim.record("check", metrics={})
    reason = '"check" did not record the figures that this gate needs.'
    assert failed(sim.verdict("disjoint")) == [reason]


def test_overlap_in_a_scored_span_is_located_and_cannot_be_allowed(sim):
    spans = [span(0, scored=False), span(40, scored=True), span(80, scored=True)]
    sim.overlap("check", "wiki", shared("w#1", scored=True, spans=spans))
    assert failed(sim.gate("disjoint", "disjoint", allow_context="w#1")) == [
        'check: the scored span of window "w#1" overlaps "wiki", tokens 40-56 (token 7 of a.txt).'
    ]


def test_overlap_in_context_fails_unless_that_window_is_allowed(sim):
    in_context = shared("w#1", scored=False, spans=[span(0, scored=False)])
    sim.overlap("check", "wiki", in_context, shared("w#2", scored=False))
    assert failed(sim.gate("disjoint", "disjoint", allow_context="w#2")) == [
        'check: the context of window "w#1" overlaps "wiki", tokens 0-16 (token 7 of a.txt).'
        " A plan can accept that with `allow_context` under [gates.disjoint]."
    ]
    assert passed(sim.gate("disjoint", "disjoint", allow_context=["w#1", "w#2"])) == [
        f"{CLEAN} Context overlaps, as allowed, in: w#1, w#2."
    ]


def test_a_clean_check_does_not_hide_an_earlier_one(sim):
    sim.overlap("check", "wiki", shared("w#1", scored=True))
    sim.overlap("second", "books")
    assert failed(sim.verdict("disjoint")) == [
        'check: the scored span of window "w#1" overlaps "wiki".'
    ]


@pytest.mark.parametrize(("count", "rest"), [(10, []), (12, ["check: 2 more windows overlap."])])
def test_ten_windows_are_named_and_the_rest_counted(sim, count, rest):
    sim.overlap("check", "wiki", *(shared(f"w#{i}", scored=True) for i in range(count)))
    reasons = failed(sim.verdict("disjoint"))
    assert "w#9" in reasons[9]
    assert reasons[10:] == rest


def test_an_override_accepts_overlap_and_keeps_the_reason(sim):
    sim.overlap("check", "wiki", shared("w#1", scored=True))
    verdict = sim.gate("disjoint", "disjoint", override="a study of memorisation")
    assert (verdict.outcome, verdict.override) == ("overridden", "a study of memorisation")
    assert "w#1" in verdict.reasons[0]
