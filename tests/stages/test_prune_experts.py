import subprocess

import gguf
import numpy as np
import pytest
from pydantic import ValidationError

from quantledger.errors import BadInput
from quantledger.formats.gguf_header import read_header
from quantledger.formats.gguf_metadata import encode_value
from quantledger.formats.imatrix import Activations, ImportanceMatrix, write_imatrix
from quantledger.runners.engine import Model
from quantledger.schemas.engine import EngineSettings
from quantledger.stages.prune_experts import PruneExperts
from tests import stock
from tests.gguf_files import write_gguf
from tests.model_files import split
from tests.stage_runner import run_step
from tests.tiny_models import MIXTURES, sample_text, write_tiny_model

ROUTED = [[5, 40, 0, 30, 5, 20], [50, 0, 45, 0, 0, 5]]


def prune(model, routed=ROUTED, energy=1, **config):
    weights = {
        f"blk.{layer}.ffn_down_exps.weight": Activations(
            np.ones((len(counts), 128)) * np.reshape(energy, (-1, 1)),
            np.array(counts, float)[:, None],
        )
        for layer, counts in enumerate(routed)
    }
    write_imatrix(matrix := model.with_name("imatrix"), ImportanceMatrix(weights, 1), 100)
    stage = PruneExperts(model="model", imatrix="matrix", **config)
    return run_step(stage, model.with_name("pruned.gguf"), model=model, matrix=matrix)


@pytest.fixture
def model(tmp_path):
    return write_tiny_model(tmp_path / "m.gguf", "granitemoe", experts=6)


@pytest.mark.parametrize("architecture", MIXTURES)
def test_the_busiest_experts_are_kept_and_stock_llama_cpp_runs_them(tmp_path, architecture):
    model = write_tiny_model(tmp_path / "m.gguf", architecture, experts=6)
    quant, pruned = tmp_path / "q.gguf", tmp_path / "pruned.gguf"
    quantize = [stock.tool("llama-quantize"), model, quant, "Q8_0"]
    subprocess.run(quantize, check=True, capture_output=True)
    metrics = prune(split(quant, tmp_path / "q"), share=0.9)
    kept = [[1, 3, 5], [0, 2, 5]]
    assert [layer.kept for layer in metrics.layers] == kept
    assert (metrics.least_covered, metrics.mean_covered) == (0.9, 0.95)
    for old, new in zip(*(gguf.GGUFReader(path).tensors for path in (quant, pruned)), strict=True):
        sliced = old.name.endswith(("_exps.weight", "gate_inp.weight"))
        expected = old.data[kept[int(old.name.split(".")[1])]] if sliced else old.data
        assert np.array_equal(new.data, expected), old.name
    bench = [stock.tool("llama-bench"), "-m", pruned, "-p", "8", "-n", "2", "-r", "1", "-t", "1"]
    subprocess.run(bench, check=True, capture_output=True)


def test_dropping_experts_that_are_never_chosen_changes_no_logit(project):
    model = write_tiny_model(project / "m.gguf", "granitemoe", experts=32)
    project.write("text.txt", "abcdefgh")
    settings = ["--calibration", "text.txt", "--set", "ctx=8", "--json"]
    found = project("prune-experts", model, "--share", 1, *settings, "-o", "p.gguf").json
    assert found["kept"] <= 16
    assert read_header(project / "p.gguf").metadata["granitemoe.expert_count"] == found["kept"]

    def logits(path):
        with Model(path, EngineSettings(), 1) as run, run.context(tokens=8, outputs=8) as context:
            return next(context.logits(list(b"abcdefghi"), 1)).copy()

    np.testing.assert_allclose(logits(project / "p.gguf"), logits(model), atol=2e-3)


def test_its_calibration_text_cannot_be_scored(project):
    model = write_tiny_model(project / "m.gguf", "granitemoe", experts=6)
    project.write("text.txt", sample_text(1, 60))
    settings = ["--calibration", "text.txt", "--set", "ctx=64"]
    assert "keeps 3 of 6" in project("prune-experts", model, "--keep", 3, *settings, "-o", "p").out
    scored = project("kld", "p", "--reference", model, "--text", "text.txt", "--ctx", 64, status=1)
    assert 'the scored span of window "text#1" overlaps' in scored.out
    assert "overlaps the calibration text text.txt" in project("inspect", "p").out


def test_a_rarely_used_expert_with_huge_activations_is_kept(model):
    metrics = prune(model, ROUTED[:1], energy=[1, 1, 1, 1, 100, 1], share=0.7)
    first = metrics.layers[0]
    assert (first.kept, first.dominant, first.covered) == ([1, 3, 4], 4, 0.75)


def test_no_fewer_are_kept_than_a_token_uses_and_an_unseen_layer_is_reported(model):
    metrics = prune(model, ROUTED[:1], share=0.1)
    assert [(each.kept, each.covered) for each in metrics.layers] == [([1, 3], 0.7), ([0, 1], None)]


@pytest.mark.parametrize(
    ("routed", "config", "message"),
    [
        (ROUTED, {"keep": 1}, "at least 2 and fewer than 6"),
        (ROUTED, {"keep": 6}, "at least 2 and fewer than 6"),
        ([[1] * 6], {"share": 0.9}, "takes all 6 experts .* keeps 0.8333"),
        ([[9]], {"keep": 3}, "older .dat format"),
        ([[0] * 6], {"keep": 3}, "covers no expert"),
    ],
)
def test_what_cannot_be_met_is_refused(model, routed, config, message):
    with pytest.raises(BadInput, match=message):
        prune(model, routed, **config)


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("blk.0.ffn_up.weight", {}, "not a mixture"),
        ("blk.0.ffn_up_exps.weight", {"x.expert_group_count": 2}, "groups of experts"),
        ("blk.0.ffn_up_exps.weight", {"x.expert_count": 5}, "cannot be sliced"),
    ],
)
def test_other_models_are_refused(tmp_path, name, more, message):
    values = {"general.architecture": "x", "x.expert_count": 6, "x.expert_used_count": 2} | more
    metadata = {key: encode_value(value) for key, value in values.items()}
    with pytest.raises(BadInput, match=message):
        prune(write_gguf(tmp_path / "m", [(name, (1, 6), 24, bytes(6))], metadata), keep=3)


@pytest.mark.parametrize(
    "config", [{"keep": 3}, {"imatrix": "i"}, {"imatrix": "i", "keep": 3, "share": 0.5}]
)
def test_the_config_needs_one_source_and_one_target(config):
    with pytest.raises(ValidationError, match="give one of"):
        PruneExperts(model="m", **config)
