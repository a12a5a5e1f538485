"""Resuming, and the default calibration text, through the command line."""

import time

import pytest

from tests.tiny_models import sample_text, write_tiny_model

MODELS = ["heal", "q4.gguf", "--reference", "reference.gguf", "--ctx", 128]
PLAN = """
[inputs]
reference = "reference.gguf"
text = "text.txt"

[stages.q4]
kind = "quantize"
model = "reference"
type = "Q4_0"
calibration = "text"

[stages.healed]
kind = "heal"
model = "q4"
reference = "reference"
"""


@pytest.fixture
def models(project):
    def models(**shape):
        write_tiny_model(project / "reference.gguf", **shape)
        project.write("text.txt", sample_text(0, 3000))
        project("quantize", "reference.gguf", "--type", "Q4_0", "-o", "q4.gguf")
        return project

    return models


def test_a_killed_heal_resumes_to_the_same_bytes(models):
    project = models(layers=12)
    heal = [*MODELS, "--calibration", "text.txt", "-o"]
    project(*heal, "whole.gguf", "--workspace", "elsewhere")

    def saved():
        found = sorted(
            project.root.glob(".quantledger/checkpoints/*/*.npz"), key=lambda p: int(p.stem)
        )
        return {path: path.stat().st_mtime_ns for path in found}

    process = project.start(*heal, "resumed.gguf")
    while len(saved()) < 8:
        assert process.poll() is None
        time.sleep(0.005)
    process.kill()
    process.communicate()
    assert not (project / "resumed.gguf").exists()
    # A second name for each file shows whether it is written again, after the folder is gone.
    finished = dict(list(saved().items())[:7])
    for path in finished:
        (project / path.name).hardlink_to(path)

    project(*heal, "resumed.gguf")

    assert (project / "resumed.gguf").read_bytes() == (project / "whole.gguf").read_bytes()
    assert all((project / path.name).stat().st_mtime_ns == at for path, at in finished.items())
    assert not saved()


def test_with_no_text_the_reference_writes_its_own(models):
    project = models()

    steps = project(*MODELS, "-o", "healed.gguf", "--json").json["steps"]

    assert len(steps["heal/text"]["metrics"]["tokens"]) > 3
    assert steps["heal/tensors"]["metrics"]["calibration_tokens"] == 12_288


def test_work_that_cannot_fit_is_refused_before_any_text_is_written(models):
    project = models()

    refused = project(*MODELS, "-o", "healed.gguf", "--max-memory", "400MiB", status=2)

    assert "Not even one window fits" in refused.err
    assert "heal/text" not in {record["stage"] for record in project.records()}


def test_a_plan_heals_on_the_text_that_it_quantized_on(models):
    project = models()
    project.plan(PLAN)

    project("run")

    records = {record["stage"]: record for record in project.records()}
    assert "healed/text" not in records
    texts = [records[step]["inputs"]["calibration[0]"] for step in ("q4/imatrix", "healed/tensors")]
    assert texts[0]["sha256"] == texts[1]["sha256"]
