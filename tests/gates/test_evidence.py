"""The gates `complete` and `release`."""

import pytest

from quantledger.gates.judge import judge
from tests.gates.simulator import failed, labels, passed

FIT = {
    "synthetic": False,
    "complete": True,
    "verified": True,
    "skipped": False,
    "overridden": False,
}
NONE = {"count": 0, "examples": []}
COVERED = {"expected": 9, "missing": NONE, "extra": NONE, "repeated": NONE}


def evidence(sim, name="tasks", coverage=COVERED, about="q4", **flags):
    metrics = {"accuracy": 0.5, "$evidence": {"flags": FIT | flags, "coverage": coverage}}
    sim.run(name, "evidence", subject=about, metrics=metrics)
    sim.release = ["q4"]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("complete", '"tasks" covers all 9 items, once each.'),
        ("release", '"tasks" is stated to be real, complete and verified.'),
    ],
)
def test_fit_evidence_passes_as_imported(sim, kind, reason):
    evidence(sim)
    verdict = sim.gate(kind, evidence="tasks")
    assert passed(verdict) == [reason]
    assert labels(verdict) == ["tasks: imported, not measured here"]


@pytest.mark.parametrize("kind", ["complete", "release"])
@pytest.mark.parametrize("fault", ["missing", "extra", "repeated"])
def test_items_that_do_not_match_in_any_of_the_stages(sim, kind, fault):
    evidence(sim, "named", COVERED | {fault: {"count": 2, "examples": ["a", "b"]}})
    evidence(sim, "unnamed", COVERED | {fault: {"count": 1, "examples": []}})
    evidence(sim)
    assert failed(sim.gate(kind, evidence=["named", "unnamed", "tasks"])) == [
        f'"named" has 2 {fault} of 9 expected items: a, b.',
        f'"unnamed" has 1 {fault} of 9 expected items.',
    ]


def test_only_complete_needs_a_list_of_items(sim):
    evidence(sim, coverage=None)
    passed(sim.gate("release", evidence="tasks"))
    assert failed(sim.gate("complete", evidence="tasks")) == [
        '"tasks" names no `items` and no `expected` ones.'
    ]


@pytest.mark.parametrize("kind", ["complete", "release"])
@pytest.mark.parametrize(
    ("stage", "reason"),
    [
        ("absent", "has no fresh record"),
        ("count", "is not an evidence stage"),
        ("odd", "did not record the figures that this gate needs"),
    ],
)
def test_what_is_no_evidence(sim, kind, stage, reason):
    sim.run("count", metrics={"words": 3})
    sim.run("odd", metrics={"$evidence": 3})
    assert failed(sim.gate(kind, evidence=stage)) == [f'"{stage}" {reason}.']


@pytest.mark.parametrize(
    ("flag", "unfit"),
    [
        ("synthetic", "is synthetic"),
        ("complete", "is incomplete"),
        ("verified", "is unverified"),
        ("skipped", "skipped items"),
        ("overridden", "passed by override"),
    ],
)
def test_a_flag_that_is_unfit_or_not_stated(sim, flag, unfit):
    evidence(sim, **{flag: not FIT[flag]})
    assert failed(sim.gate("release", evidence="tasks")) == [f'"tasks" {unfit}.']
    evidence(sim, **{flag: None})
    assert failed(sim.gate("release", evidence="tasks")) == [
        f'"tasks" does not say whether it {unfit}. Point `flags.{flag}` at the value that does.'
    ]


def test_evidence_about_a_file_that_is_not_released(sim):
    evidence(sim, about="q8")
    assert failed(sim.gate("release", evidence="tasks")) == [
        '"tasks" is not bound to any release file.'
    ]


@pytest.mark.parametrize(
    "other",
    [
        {"kind": "threshold", "metric": "tasks.accuracy", "min": 1},
        {"kind": "complete", "evidence": "tasks"},
    ],
)
def test_evidence_on_which_another_gate_was_overridden(sim, other):
    evidence(sim, coverage=None)
    assert sim.gate(name="z", override="known", **other).outcome == "overridden"
    assert failed(sim.gate("release", "a", evidence="tasks")) == [
        'A gate on "tasks" passed by override.'
    ]


def test_an_override_on_a_stage_with_a_longer_name_does_not_count(sim):
    evidence(sim)
    evidence(sim, "tasks.hard")
    sim.gate("threshold", "z", metric="tasks.hard.accuracy", min=1, override="known")
    passed(sim.gate("release", evidence="tasks"))


def test_gates_are_judged_by_name_and_release_gates_last(sim):
    evidence(sim)
    sim.gate("release", "a", evidence="tasks")
    sim.gate("complete", "c", evidence="tasks")
    sim.gate("threshold", "b", metric="tasks.accuracy", min=0)
    names = [verdict.gate for verdict in judge(sim.audit)]
    assert names == ["fresh", "bound", "disjoint", "b", "c", "a"]
