import shutil

import pytest

from tests.tiny_audit import write_tiny_audit

PLAN = """
[inputs]
reference = "reference.gguf"
calibration = "calibration.txt"
dev-text = "heldout/first.txt"
test-text = "heldout/second.txt"

[stages.test]
kind = "kld"
reference = "reference"
candidates = "best"
text = "test-text"
ctx = 128

[stages.q]
kind = "quantize"
model = "reference"
calibration = "calibration"
matrix = { type = ["Q4_0", "Q5_0", "Q8_0"] }

[stages.dev]
kind = "kld"
reference = "reference"
candidates = "q"
text = "dev-text"
ctx = 128

[stages.best]
kind = "select"
dev = "dev"
max_size = 100_000
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = write_tiny_audit(tmp_path_factory.mktemp("select"))
    project.plan(PLAN)
    project("run", status=None)
    project.edit("audit.toml", "100_000", str((project / "out/q-Q8_0.gguf").stat().st_size - 1))
    project("run")
    return project


@pytest.fixture
def selected(finished, project):
    shutil.copytree(finished.root, project.root, dirs_exist_ok=True)
    return project


def test_the_best_within_the_limit_is_picked_and_only_then_tested(selected):
    assert (selected / "out/best.gguf").read_bytes() == (selected / "out/q-Q5_0.gguf").read_bytes()
    records = [record for record in selected.records() if record["outcome"] == "succeeded"]
    assert [record["kind"] for record in records].count("imatrix") == 1
    assert [r["stage"] for r in records if r["kind"] == "reference-logits"].count(
        "dev/reference"
    ) == 1
    choice, score = (
        {r["stage"]: r for r in records}[name] for name in ("best/choice", "test/score/best")
    )
    assert score["inputs"]["selection[0]"]["sha256"] == choice["outputs"]["output"]["sha256"]
    selected("verify", "out/audit.receipt.json", "--plan", "audit.toml")


def test_the_receipt_counts_every_scoring_of_the_test_split(selected):
    before = selected.verdicts()["bound"]["labels"]
    assert before == [{"subject": "test-text", "text": "this test split has been scored once"}]
    selected(
        "kld",
        "out/q-Q4_0.gguf",
        "--reference",
        "reference.gguf",
        "--text",
        "heldout/second.txt",
        "--ctx",
        128,
    )
    selected("run")
    assert "scored 2 times" in selected("verify", "out/audit.receipt.json").out


def test_dev_and_test_must_be_disjoint(selected):
    selected.edit("audit.toml", "heldout/second.txt", "heldout/first.txt")
    assert 'overlaps "dev-text"' in selected("run", status=1).out


def test_no_candidate_within_the_limit(selected):
    selected.plan(PLAN.replace("100_000", "10"))
    assert "No candidate is within the limits" in selected("run", status=1).err


def test_compare_needs_no_plan(selected):
    shutil.copy(selected / "out/q-Q4_0.gguf", selected / "padded.gguf")
    with (selected / "padded.gguf").open("ab") as file:
        file.write(bytes(64))
    command = ["compare", "reference.gguf", "out/q-Q8_0.gguf", "padded.gguf", "out/q-Q4_0.gguf"]
    command += ["--text", "heldout", "--ctx", 128, "--workspace", "new"]
    found = selected(*command, "--json").json
    assert found["frontier"] == ["q-Q4_0", "q-Q8_0"]
    assert 8.5 <= found["candidates"][0]["bits_per_weight"] < 9
    assert "q-Q4_0 (calibration unknown)" in selected(*command).out
    selected("verify", "compare.receipt.json", "--artifacts", ".")


def test_any_scoring_of_the_test_text_waits_for_the_choice(project):
    peek = '[stages.peek]\nkind="kld"\nreference="reference"\ncandidates="q"\ntext="test-text"\n'
    project.plan(PLAN.replace("[stages.test]", peek + "[stages.test]"))
    order = [stage["name"] for stage in project("status", "--json", status=1).json["stages"]]
    assert order.index("best/choice") < order.index("peek/score/q-Q4_0")
