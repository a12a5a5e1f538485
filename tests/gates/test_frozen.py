"""The gates `frozen` and `matched`."""

import pytest

from quantledger.gates.frozen import drift
from quantledger.schemas.lock import Arm, Lock
from tests.gates.simulator import STARTED, failed, labels, passed, sha256

BEFORE, AFTER = "2026-01-01", "2026-03-01"
PINS = {
    "stages.q4.type": "Q4_0",
    "defaults.stages.q4.seed": 0,
    "inputs.base": f"sha256:{sha256('base')}",
    "code.quantize": 1,
    "environment.variables.GGML_A": "1",
}


def freezing(time=BEFORE, reason=None, after_results=False, changes=()):
    return {"time": time, "reason": reason, "after_results": after_results, "changes": changes}


def lock(*history, commit=None):
    return Lock(format=1, pins=PINS, commit=commit, committed=[], history=history or [freezing()])


@pytest.fixture
def sim(sim):
    sim.run("q4", "quantize", weights="base", identity={"variables": {"GGML_A": "1"}})
    sim.settings = {"stages.q4.type": "Q4_0", "defaults.stages.q4.seed": 0}
    sim.lock = lock()
    return sim


@pytest.mark.parametrize(
    ("commit", "proof"), [(None, ""), ("0123456789abcdef", ", as commit 0123456789ab holds it")]
)
def test_a_plan_that_has_not_moved(sim, commit, proof):
    sim.lock = lock(commit=commit)
    verdict = sim.verdict("frozen")
    assert passed(verdict) == [f"The plan is as it was frozen on {BEFORE}{proof}."]
    assert verdict.labels == []


def test_settings_that_changed_came_or_went(sim):
    sim.settings = {"gates.é.max": "é", "defaults.stages.q4.seed": 0}
    assert failed(sim.verdict("frozen")) == [
        'gates.é.max was not set and is now "é".',
        'stages.q4.type was "Q4_0" and is now not set.',
    ]


def test_a_default_that_changed(sim):
    sim.settings["defaults.stages.q4.seed"] = 1
    assert failed(sim.verdict("frozen")) == ["stages.q4.seed was 0 and is now 1."]


def test_a_default_that_is_written_out_counts_only_if_it_differs(sim):
    sim.settings = {"stages.q4.type": "Q4_0", "stages.q4.seed": 0}
    passed(sim.verdict("frozen"))
    sim.settings["stages.q4.seed"] = 1
    assert failed(sim.verdict("frozen")) == ["stages.q4.seed was 0 and is now 1."]


def test_an_option_that_an_upgrade_added(sim):
    sim.settings["defaults.stages.q4.new"] = 1
    passed(sim.verdict("frozen"))


def test_an_input_with_other_bytes(sim):
    sim.file("base", "other")
    was, now = (f"sha256:{sha256(content)[:16]}…" for content in ("base", "other"))
    assert failed(sim.verdict("frozen")) == [f"inputs.base was {was} and is now {now}."]


def test_an_input_from_another_revision(sim):
    sim.file("base", revision="abc")
    assert failed(sim.verdict("frozen")) == ['inputs.base.revision was not set and is now "abc".']


def test_newer_code(sim):
    sim.edit("q4", version=2)
    assert failed(sim.verdict("frozen")) == ["code.quantize was 1 and is now 2."]


def test_one_step_in_another_environment(sim):
    sim.run("count", identity={"variables": {"GGML_A": "2"}})
    assert failed(sim.verdict("frozen")) == [
        'environment.variables.GGML_A was "1" and is now "1 | 2".'
    ]


def test_the_environment_is_not_compared_until_every_step_has_run(sim):
    del sim.entries["q4"]
    passed(sim.verdict("frozen"))


def test_the_environment_is_compared_unless_told_otherwise():
    assert drift({"environment.hardware": "M1"}, {}) == [
        'environment.hardware was "M1" and is now not set.'
    ]


@pytest.mark.parametrize(
    ("first", "label"),
    [
        (freezing(after_results=True), ["the plan: frozen after results were seen"]),
        (freezing(AFTER), ["the plan: frozen after results were seen"]),
        (freezing(STARTED), []),
    ],
)
def test_a_freeze_after_results_is_labelled(sim, first, label):
    sim.lock = lock(first)
    assert labels(sim.verdict("frozen")) == label


def test_every_amendment_is_labelled(sim):
    late = freezing(AFTER, "a FIX", changes=["a was 1.", "b was 2."])
    sim.lock = lock(freezing(), freezing(reason="a typo"), late)
    verdict = sim.verdict("frozen")
    assert AFTER in passed(verdict)[0]
    assert labels(verdict) == [
        "amendment 1: made before results were seen, because: a typo",
        "amendment 2: made after results were seen, because: a FIX. a was 1. b was 2",
    ]


def arm(*changes, reused=(), history=()):
    return Arm(original="first.toml", changes=changes, lock=lock(*history), reused=reused)


@pytest.mark.parametrize("change", ["stages.q4.type", "stages.q4", "stages.*.type"])
def test_an_arm_may_differ_as_it_declares(sim, change):
    sim.settings["stages.q4.type"] = "Q8_0"
    sim.arm = arm(change, "gates")
    verdict = sim.verdict("matched")
    assert passed(verdict) == [f"All is as in first.toml, except {change}, gates."]
    assert verdict.labels == []


@pytest.mark.parametrize("change", ["stages.q", "stages.Q4", "stages.q4.type.x"])
def test_an_arm_that_differs_in_something_else(sim, change):
    sim.settings["stages.q4.type"] = "Q8_0"
    sim.arm = arm(change)
    assert failed(sim.verdict("matched")) == ['stages.q4.type was "Q4_0" and is now "Q8_0".']


def test_an_arm_carries_the_labels_of_its_original(sim):
    sim.arm = arm("gates", reused=["q4", "q8"], history=[freezing(AFTER)])
    assert labels(sim.verdict("matched")) == [
        "the plan of first.toml: frozen after results were seen",
        "first.toml: the results and timings of q4, q8 are that plan's, not this arm's",
    ]
