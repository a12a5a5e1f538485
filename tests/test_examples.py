"""The example plans run, with tiny models in place of the real ones."""

import shutil
from pathlib import Path

import pytest

from tests.fake_hub import serving
from tests.tiny_audit import write_tiny_audit
from tests.tiny_models import sample_text, write_tiny_model

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def example(project):
    def copy(name):
        write_tiny_audit(project.root)
        for seed, path in enumerate(
            ["heldout/first.txt", "heldout.txt", "dev.txt", "test.txt"], 10
        ):
            project.write(path, sample_text(seed, 900))
        shutil.copytree(EXAMPLES / name, project.root, dirs_exist_ok=True)
        return project

    return copy


def test_comparing_downloads(example, tmp_path):
    project = example("compare-downloads")
    project.edit("audit.toml", "model-GGUF", "repo")
    with serving(tmp_path / "cache") as hub:
        hub.files["model-F16.gguf"] = (project / "reference.gguf").read_bytes()
        for kind in ("Q4_K_M", "Q5_K_M"):
            project("quantize", "reference.gguf", "--type", kind, "-o", "made.gguf")
            hub.files[f"model-{kind}.gguf"] = (project / "made.gguf").read_bytes()
        found = project.apart("run", "--json", env=hub.env).json["divergence"]["dev"]["candidates"]
    best = {"q4": "Q4_K_M", "q5": "Q5_K_M"}[min(found, key=lambda each: each["mean_kld"])["name"]]
    assert (project / "out/best.gguf").read_bytes() == hub.files[f"model-{best}.gguf"]
    assert "best (calibration unknown)" in project.read("out/audit.report.md")


def test_healing_two_bit_experts(example):
    project = example("heal-q2-experts")
    write_tiny_model(project / "moe.gguf", "granitemoe")
    project.edit(
        "audit.toml",
        'base = "hf://ibm-granite/granite-3.1-1b-a400m-instruct"',
        'reference = "moe.gguf"',
    )
    project.edit("audit.toml", '[stages.reference]\nkind = "convert"\nsource = "base"', "")
    project("run")
    assert project.verdicts()["full-beats-scales"]["outcome"] == "passed"


def test_a_matched_pair_of_arms(example):
    project = example("matched-arms")
    project("freeze")
    project("run")
    stages = project("run", "scales.toml", "--json").json["stages"]
    ran = [stage["name"] for stage in stages if stage["action"] == "ran"]
    assert ran == ["healed/tensors", "healed", "quality/score/healed", "quality"]
    assert (project / "out-scales/healed.gguf").read_bytes() != (
        project / "out/healed.gguf"
    ).read_bytes()


def test_a_release_gate(example, tmp_path):
    project = example("release-gate")
    project.edit("audit.toml", "model-GGUF", "repo")
    with serving(tmp_path / "cache") as hub:
        project.apart("run", env=hub.env)
        hub.files["q4.gguf"] = (project / "out/q4.gguf").read_bytes()
        project("keygen", "me")
        project("receipt", "-o", "receipt.json", "--sign", "me.key")
        options = ["--key", "me.pub", "--plan", "audit.toml", "--artifacts", "hf://owner/repo@main"]
        project.apart("verify", "receipt.json", *options, env=hub.env)
