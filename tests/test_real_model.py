"""One short audit of SmolLM2-135M, from the hub to stock llama.cpp."""

import pydoc_data.topics
import re
import subprocess

import pytest

from quantledger.pipeline.starter import DEMO_MODEL
from tests import stock
from tests.cli_runner import Project

PLAN = f"""
[inputs]
base = "{DEMO_MODEL}"
calibration = "calibration.txt"
heldout = "heldout.txt"

[stages.reference]
kind = "convert"
source = "base"

[stages.q4]
kind = "quantize"
model = "reference"
type = "Q4_0"
calibration = "calibration"
ctx = 128
tokens = 1024

[stages.healed]
kind = "heal"
model = "q4"
reference = "reference"
calibration = "calibration"
ctx = 128
tokens = 1024

[stages.quality]
kind = "kld"
reference = "reference"
candidates = ["q4", "healed"]
text = "heldout"
ctx = 128
windows = 8
drop_overlapping = true

[gates.healing-helps]
kind = "improves"
metric = "quality.mean_kld"
candidate = "healed"
baseline = "q4"
"""


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("smol"))
    project.plan(PLAN)
    project.write("calibration.txt", pydoc_data.topics.topics["types"])
    project.write("heldout.txt", pydoc_data.topics.topics["execmodel"])
    project("run")
    return project


def test_healing_helps_and_keeps_the_size(audit):
    assert audit.verdicts()["healing-helps"]["outcome"] == "passed"
    assert (audit / "out/healed.gguf").stat().st_size == (audit / "out/q4.gguf").stat().st_size
    assert audit.records()[0]["inputs"]["source"]["revision"] == DEMO_MODEL.partition("@")[2]


def test_stock_llama_cpp_runs_the_healed_file(audit):
    argv = [stock.tool("llama-perplexity"), "-m", "out/healed.gguf", "-f", "heldout.txt"]
    ran = subprocess.run(
        [*argv, "-c", "128", "--chunks", "2"], cwd=audit.root, capture_output=True, text=True
    )
    assert float(re.search(r"Final estimate: PPL = ([\d.]+)", ran.stdout + ran.stderr)[1]) < 60
