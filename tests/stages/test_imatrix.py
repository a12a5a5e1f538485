import subprocess

import gguf
import numpy as np
import pytest
from pydantic import ValidationError

from quantledger.errors import BadInput, StageFailed
from quantledger.formats.gguf_header import read_tensors
from quantledger.formats.imatrix import Activations, ImportanceMatrix, read_imatrix, write_imatrix
from quantledger.runners.engine import Tokenizer
from quantledger.stages.imatrix import Imatrix
from tests.stage_runner import run_step
from tests.stock import tool
from tests.tiny_models import ARCHITECTURES, sample_text, write_tiny_model


def measure(model, text, **config):
    stage = Imatrix(model="model", calibration="text", **{"ctx": 64} | config)
    output = model.with_name("imatrix.gguf")
    return run_step(stage, output, model=model, text=text), read_imatrix(output)


def stock_matrix(model, text, output_format):
    output = model.with_name(f"stock.{output_format}")
    options = ["-c", "64", "-b", "64", "-t", "1", "-fa", "off", "--output-format", output_format]
    command = [tool("llama-imatrix"), "-m", model, "-f", text, "-o", output, *options]
    subprocess.run(command, check=True, capture_output=True)
    return output


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(sample_text(1, 90))
    return path


def fill(model, name, value):
    tensor = next(each for each in gguf.GGUFReader(model, "r+").tensors if each.name == name)
    tensor.data[...] = value


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_token_counts_in_every_layer(tmp_path, text, architecture):
    metrics, matrix = measure(write_tiny_model(tmp_path / "m.gguf", architecture), text, tokens=200)
    assert (metrics.windows, metrics.tokens, metrics.unseen_tensors) == (3, 192, [])
    assert any(name.startswith("blk.1.ffn_down") for name in matrix.weights)
    for name, seen in matrix.weights.items():
        assert seen.counts.sum() == 192 * (2 if "_exps" in name else 1)


@pytest.mark.parametrize(
    ("architecture", "output_format"),
    [("llama", "gguf"), ("qwen2moe", "gguf"), ("qwen2moe", "dat")],
)
def test_it_equals_what_llama_imatrix_writes(tmp_path, text, architecture, output_format):
    model = write_tiny_model(tmp_path / "m.gguf", architecture, add_bos=True)
    theirs = read_imatrix(stock_matrix(model, text, output_format))
    _, ours = measure(model, text)
    assert (
        ours.windows == theirs.windows == (len(Tokenizer(model).encode(text.read_text())) + 1) // 64
    )
    assert ours.weights.keys() == {name for name in theirs.weights if "inp_shexp" not in name}
    for name, seen in ours.weights.items():
        expected = theirs.weights[name].importance()
        assert np.linalg.norm(seen.importance() - expected) < 0.02 * np.linalg.norm(expected), name


def test_the_output_head_is_covered_on_request(tmp_path, text):
    model = write_tiny_model(tmp_path / "m.gguf")
    assert "output.weight" not in measure(model, text)[1].weights
    metrics, matrix = measure(model, text, include_output=True)
    assert matrix.weights["output.weight"].counts.item() == metrics.tokens


def test_unrouted_experts_and_silent_channels_are_reported(tmp_path, text):
    model = write_tiny_model(tmp_path / "m.gguf", "granitemoe")
    fill(model, "blk.0.ffn_gate_inp.weight", 0)  # a tie, so the same two experts always win
    fill(model, "blk.1.attn_norm.weight", np.arange(64) > 0)
    metrics, matrix = measure(model, text)
    assert (metrics.experts, metrics.unrouted_experts, metrics.fewest_expert_tokens) == (24, 6, 0)
    assert metrics.coverage == pytest.approx(28 / 34)
    assert metrics.silent_channels == 3
    assert (matrix.weights["blk.0.ffn_up_exps.weight"].importance() == 1).sum() == 2 * 64


def test_activations_that_are_not_finite_name_the_tensor(tmp_path, text):
    model = write_tiny_model(tmp_path / "m.gguf")
    fill(model, "blk.1.attn_norm.weight", np.nan)
    with pytest.raises(StageFailed, match=r"blk\.1\.attn_q\.weight .* window 1"):
        measure(model, text)
    assert not (tmp_path / "imatrix.gguf").exists()


def test_the_bytes_do_not_depend_on_file_names(tmp_path, text):
    model = write_tiny_model(tmp_path / "m.gguf")
    measure(model, text)
    first = (tmp_path / "imatrix.gguf").read_bytes()
    measure(model.rename(tmp_path / "other.gguf"), text.rename(tmp_path / "other.txt"))
    assert (tmp_path / "imatrix.gguf").read_bytes() == first


def test_fewer_tokens_than_a_window_are_refused():
    with pytest.raises(ValidationError, match="less than one window"):
        Imatrix(model="m", calibration="c", tokens=100)


def test_a_file_that_is_no_importance_matrix_is_bad_input(tmp_path, text):
    model = write_tiny_model(tmp_path / "m.gguf")
    cut, poisoned = tmp_path / "cut.dat", tmp_path / "nan.gguf"
    cut.write_bytes(np.int32([1, 4, 0x61616161, 1, 64, 0]).tobytes())
    seen = Activations(np.full((1, 4), np.nan), np.ones((1, 1)))
    write_imatrix(poisoned, ImportanceMatrix({"w": seen}, 1), 8)
    assert "w.in_sum2" in read_tensors(poisoned)
    reasons = {text: "not an importance", model: "no activations", cut: "cut short"}
    for path, reason in (reasons | {poisoned: "non-finite importance for w"}).items():
        with pytest.raises(BadInput, match=f"{path.name}.*{reason}"):
            read_imatrix(path)
