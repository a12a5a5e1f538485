import hashlib
import json

import pytest

from tests.forgery import statement

PLAN = """
[inputs]
model = "model.bin"
result = "result.json"
other = "other.json"
shape = "schema.json"

[stages.outside]
kind = "evidence"
file = "result"
schema = "shape"
binds = { "/model/sha256" = "model" }
equals = [{ pointer = "/run", file = "other", other = "/id" }]
items = "/items"
item_id = "/id"
expected = ["a", "b"]

[gates.accurate]
kind = "threshold"
metric = "outside.scores.accuracy"
min = 0.5

[gates.covered]
kind = "complete"
evidence = "outside"

[gates.fit]
kind = "release"
evidence = "outside"
"""
RESULT = {
    "model": {"sha256": hashlib.sha256(b"weights").hexdigest()},
    "run": "r1",
    "scores": {"accuracy": 0.75, "What is the private prompt?": 1},
    "items": [{"id": "a", "prompt": "a private prompt", "tokens": [31337]}, {"id": "b"}],
    "synthetic": False,
    "complete": True,
    "verified": True,
    "skipped": [],
    "overridden": False,
}


@pytest.fixture
def audit(project):
    project.plan(PLAN)
    project.write("model.bin", "weights")
    project.write("other.json", '{"id": "r1"}')
    project.write(
        "schema.json", '{"required": ["scores"], "properties": {"run": {"type": "string"}}}'
    )
    project.write("result.json", json.dumps(RESULT))
    return project


def failures(project, **changes):
    project.write("result.json", json.dumps(RESULT | changes))
    gates = project("run", "--json", status=1).json["gates"]
    return {
        gate["gate"]: " ".join(gate["reasons"]) for gate in gates if gate["outcome"] == "failed"
    }


def test_its_numbers_are_labelled_as_imported_and_its_text_stays_out(audit):
    assert "outside: imported, not measured here" in audit("run").out
    assert "| outside.scores.accuracy | 0.75 | imported, not measured here |" in audit.read(
        "out/audit.report.md"
    )
    content = statement(audit / "out/audit.receipt.json")
    assert "private" not in json.dumps(content["predicate"]["records"])
    assert [subject["name"] for subject in content["subject"]] == ["model.bin"]
    audit("verify", "out/audit.receipt.json")
    assert audit("reproduce", "out/audit.receipt.json", "--json").json["reproduced"]


def test_evidence_does_not_follow_a_changed_model(audit):
    audit("run")
    audit.write("model.bin", "other weights")
    audit("gate", status=1)
    assert 'result.json is not about "model"' in audit("run", status=1).err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"run": "r2"}, "/run in ./result.json differs from /id in ./other.json"),
        ({"run": 5}, 'breaks ./schema.json at /run (type: "string")'),
        ({"model": {}}, "no value at /model/sha256"),
    ],
)
def test_a_broken_binding_or_schema(audit, changes, message):
    assert message in failures(audit, **changes)["fresh"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"synthetic": True}, "is synthetic"),
        ({"complete": False}, "is incomplete"),
        ({"verified": False}, "is unverified"),
        ({"verified": "false"}, "does not say whether it is unverified"),
        ({"skipped": 2}, "skipped items"),
        ({"overridden": True}, "passed by override"),
        ({"synthetic": None}, "does not say whether it is synthetic"),
    ],
)
def test_the_release_gate(audit, changes, message):
    found = failures(audit, **changes)
    assert list(found) == ["fit"]
    assert message in found["fit"]


def test_the_complete_gate_names_missing_extra_and_repeated_items(audit):
    reason = failures(audit, items=[{"id": "a"}, {"id": "a"}, {"id": "c"}])["covered"]
    for kind, name in (("missing", "b"), ("extra", "c"), ("repeated", "a")):
        assert f"1 {kind} of 2 expected items: {name}." in reason


@pytest.mark.parametrize("value", [None, "0.9", True, [0.9], 0.25])
def test_a_metric_that_is_void_or_too_low_fails(audit, value):
    assert list(failures(audit, scores={"accuracy": value})) == ["accurate"]


@pytest.mark.parametrize(
    "text", ['{"a": 1, "a": 2}', '{"a": NaN}', '{"a": -Infinity}', '{"a": 1e999}']
)
def test_json_is_read_strictly(audit, text):
    audit.write("result.json", text)
    assert "result.json is not valid JSON" in audit("run", status=2).err


def test_a_schema_cannot_reach_beyond_its_own_file(audit):
    audit.write("schema.json", json.dumps({"$ref": (audit / "other.json").as_uri()}))
    assert "which it does not hold" in audit("run", status=2).err


def test_an_override_is_recorded_shown_and_refused_for_release(audit):
    audit.edit("audit.toml", "min = 0.5", 'min = 0.9\noverride = "known regression"')
    assert failures(audit) == {"fit": 'A gate on "outside" passed by override.'}
    audit.plan(audit.read("audit.toml").partition("[gates.fit]")[0])
    assert "Overridden: known regression" in audit("run").out
    assert "Overridden: known regression" in audit("verify", "out/audit.receipt.json").out
    assert "# Audit passed, with overrides" in audit.read("out/audit.report.md")
    (noted,) = [record for record in audit.records() if record["kind"] == "override"]
    assert noted["config"]["reason"] == "known regression"


def test_the_plan_cannot_contradict_the_evidence(audit):
    audit.edit("audit.toml", 'items = "/items"', 'items = "/items"\nflags = { synthetic = false }')
    assert "the evidence does not" in failures(audit, synthetic=True)["fresh"]


def test_evidence_about_another_file_releases_nothing(audit):
    audit.plan('release = ["other"]\n' + PLAN)
    assert set(failures(audit)) == {"bound", "fit"}


def test_a_prompt_used_as_a_key_stays_out_of_an_error(audit):
    audit.write(
        "schema.json", '{"properties": {"scores": {"additionalProperties": {"maximum": 0.9}}}}'
    )
    assert "at /scores/… " in failures(audit)["fresh"]


def test_a_figure_as_text_and_an_id_as_macos_spells_it(audit):
    audit.edit(
        "audit.toml",
        'expected = ["a", "b"]',
        'expected = ["é"]\nmetrics = { "scores.accuracy" = "/scores/accuracy", run = "/run" }',
    )
    typed = {"scores": {"accuracy": "0.75"}, "items": [{"id": "e\u0301"}]}
    audit.write("result.json", json.dumps(RESULT | typed))
    audit("run")
    metrics = audit.records()[0]["metrics"]
    assert (metrics["scores.accuracy"], metrics["run"]) == (0.75, None)
    assert metrics["$evidence"]["coverage"]["missing"]["count"] == 0
