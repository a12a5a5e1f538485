"""The example plan, from the command line, where quantledger itself cannot import the engine."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from quantledger.formats.gguf_header import read_header, read_tensors
from quantledger.formats.gguf_metadata import encode_value
from quantledger.stages.quantize import Quantize
from tests.cli_runner import Project
from tests.stage_runner import run_step
from tests.stand_ins.files import install, write_gguf, write_manifest, write_script
from tests.tiny_models import write_tiny_model

EXAMPLE = Path(__file__).parents[3] / "examples" / "strata" / "audit.toml"
QUALITY = {"quality/reference", "quality"} | {
    f"quality/score/{name}{variant}" for name in ("base", "healed") for variant in ("", "@bonus")
}


def set_experts_aside(whole, path):
    header = read_header(whole)
    experts = [tensor for name, tensor in header.tensors.items() if "_exps" in name]
    rest = [tensor for tensor in header.tensors.values() if tensor not in experts]
    write_gguf(path, header.metadata.encoded, rest)
    write_gguf(Path(f"{path}.experts"), {}, experts)


def lay_out_the_job(project, scratch):
    f16 = write_tiny_model(scratch / "f16.gguf", "qwen2moe", width=256, feed_forward=256, layers=1)
    iq3, low = scratch / "iq3.gguf", scratch / "low.gguf"
    run_step(Quantize(model="m", type="IQ3_S", tensor_types="_exps=Q4_0"), iq3, m=f16)
    overrides = ["_exps=Q2_0", "attn_output=Q4_0"]
    requantize = Quantize(model="m", type="Q8_0", tensor_types=overrides, allow_requantize=True)
    run_step(requantize, low, m=iq3)
    damaged = read_tensors(low)["blk.0.attn_output.weight"]
    np.memmap(low, np.uint8, "r+", damaged.offset, damaged.size)[:] = 0
    set_experts_aside(iq3, project / "models/iq3_s.gguf")
    set_experts_aside(low, project / "models/q2_0.gguf")
    write_gguf(project / "models/full-00001-of-00002.gguf", {"split.count": encode_value(2)}, [])
    project.write("models/expert-profile.bin", "0 1 2 3")

    ids = np.random.default_rng(0).integers(256, size=(8, 40))
    write_manifest(project / "data/heldout", ids[:6], 8)
    write_manifest(project / "data/calibration", ids[6:], 8)
    install(project / "bin/strata_window_cli", "strata_window_cli")
    install(project / "bin/heal", "heal")
    write_script(project / "bin/dump_activations", 'cat "$2"/*.txt > "$3"')
    shutil.copy(EXAMPLE, project / "audit.toml")
    project.edit("audit.toml", "runs = 5", "runs = 2\nwarmup = 0")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("strata")
    project = Project(scratch / "job")
    lay_out_the_job(project, scratch)
    (scratch / "llama_cpp.py").write_text("raise ModuleNotFoundError(name='llama_cpp')")
    project.apart("run", env={"PYTHONPATH": str(scratch)})
    return project


@pytest.fixture
def job(finished, project):
    shutil.copytree(finished.root, project.root, dirs_exist_ok=True)
    return project


def stale(project):
    return {cause["stage"] for cause in project.causes("gate")}


def test_the_whole_job_passes_its_gates(job):
    verdicts = job.verdicts()
    assert {each["outcome"] for each in verdicts.values()} == {"passed"}
    assert {"bound", "disjoint", "healing-helps-with-the-bonus", "fast-enough"} <= verdicts.keys()

    records = {record["stage"]: record for record in job.records()}
    assert records["quality/disjoint/calibration"]["metrics"]["calibration_tokens"] == 80
    kld = {each["name"]: each["mean_kld"] for each in records["quality"]["metrics"]["candidates"]}
    assert list(kld) == ["base", "base@bonus", "healed", "healed@bonus"]
    assert len(set(kld.values())) == 4
    assert records["speed"]["environment"]["identity"]["hardware"]
    experts = [
        (job / f"{name}.gguf.experts").read_bytes() for name in ("out/healed", "models/q2_0")
    ]
    assert experts[0] == experts[1]


@pytest.mark.parametrize(
    "name",
    ["bin/strata_window_cli", "models/expert-profile.bin", "models/full-00001-of-00002.gguf"],
)
def test_every_file_that_the_engine_reads_is_in_the_key(job, name):
    with (job / name).open("ab") as file:
        file.write(b"\n")
    assert stale(job) == QUALITY | {"speed"}


def test_the_experts_and_the_environment_are_in_the_key(job, monkeypatch):
    with (job / "out/healed.gguf.experts").open("ab") as file:
        file.write(b"\n")
    assert {"quality/score/healed", "speed"} <= stale(job)
    assert "quality/score/base" not in stale(job)
    monkeypatch.setenv("STRATA_METAL_CACHE", "2")
    changed = {cause["stage"] for cause in job.causes() if cause["name"] == "STRATA_METAL_CACHE"}
    assert "quality/score/base" in changed
