import subprocess
import sys

import llama_cpp
import numpy as np
import pytest
from pydantic import ValidationError

from quantledger.errors import BadInput
from quantledger.formats.ggml_types import type_name
from quantledger.formats.gguf_data import tensor_bytes
from quantledger.formats.gguf_header import read_header, read_tensors
from quantledger.stages.imatrix import Imatrix
from quantledger.stages.quantize import FILE_TYPES, TENSOR_TYPES, Quantize
from tests.stage_runner import run_step
from tests.stages.test_imatrix import fill, stock_matrix
from tests.stock import tool
from tests.tiny_models import sample_text, write_tiny_model


def prepare(folder, *arguments, **options):
    paths = {name: folder / name for name in ("model", "text", "imatrix")}
    write_tiny_model(paths["model"], *arguments, **options)
    paths["text"].write_text(sample_text(1, 90))
    stage = Imatrix(model="model", calibration="text", ctx=64)
    run_step(stage, paths["imatrix"], model=paths["model"], text=paths["text"])
    return paths


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("wide"), width=256, feed_forward=256, layers=1)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("mixture"), "qwen2moe", width=128, feed_forward=128)


def quantize(paths, output, **config):
    return run_step(Quantize(model="model", **config), output, **paths)


def contents(path):
    return {
        name: (info.type_id, tensor_bytes(info).tobytes())
        for name, info in read_tensors(path).items()
    }


def types(path):
    return {name: type_name(info.type_id) for name, info in read_tensors(path).items()}


def stock_quantize(paths, output, file_type, *options):
    command = [tool("llama-quantize"), *options, paths["model"], output, file_type, "1"]
    subprocess.run(command, check=True, capture_output=True)
    return output


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"type": "Q4_0"}, []),
        ({"type": "Q8_0", "leave_output": True}, ["--leave-output-tensor"]),
        (
            {"type": "Q5_0", "pure": True, "embedding_type": "q8_0", "output_type": "F16"},
            ["--pure", "--token-embedding-type", "q8_0", "--output-tensor-type", "f16"],
        ),
        (
            {"type": "Q4_0", "tensor_types": ["attn_v=q8_0", "ATTN_[qkv]=Q5_0"]},
            ["--tensor-type", "attn_v=q8_0", "--tensor-type", "ATTN_[qkv]=Q5_0"],
        ),
    ],
)
def test_the_tensors_are_those_of_llama_quantize(mixture, tmp_path, config, options):
    quantize(mixture, tmp_path / "ours", **config)
    theirs = stock_quantize(mixture, tmp_path / "theirs", config["type"], *options)
    assert contents(tmp_path / "ours") == contents(theirs)


@pytest.mark.parametrize("file_type", ["Q4_K_M", "Q3_K_L", "IQ4_XS"])
def test_a_mix_gives_each_tensor_the_type_that_llama_quantize_does(wide, tmp_path, file_type):
    quantize(wide, tmp_path / "ours", type=file_type)
    assert types(tmp_path / "ours") == types(stock_quantize(wide, tmp_path / "theirs", file_type))


@pytest.mark.parametrize("source", ["ours", "gguf", "dat"])
def test_either_program_reads_the_others_importance_matrix(mixture, tmp_path, source):
    paths = dict(mixture)
    if source != "ours":
        paths["imatrix"] = stock_matrix(paths["model"], paths["text"], source)
    metrics = quantize(paths, tmp_path / "ours", type="Q4_0", imatrix="imatrix")
    quantize(paths, tmp_path / "plain", type="Q4_0")
    theirs = stock_quantize(paths, tmp_path / "theirs", "Q4_0", "--imatrix", paths["imatrix"])
    assert contents(tmp_path / "ours") == contents(theirs) != contents(tmp_path / "plain")
    assert (metrics.converted, metrics.converted_with_importance) == (22, 20)


def test_the_types_are_those_that_the_engine_has():
    prefixes = ("LLAMA_FTYPE_MOSTLY_", "LLAMA_FTYPE_ALL_")
    theirs = {name.split("_", 3)[3] for name in dir(llama_cpp) if name.startswith(prefixes)}
    assert set(FILE_TYPES) == theirs - {"NVFP4"}  # which it can read, but makes only per tensor


@pytest.mark.parametrize("file_type", FILE_TYPES)
def test_every_type_is_written(mixture, tmp_path, file_type):
    quantize(mixture, tmp_path / "out", type=file_type, imatrix="imatrix", output_type="Q8_0")
    written = read_header(tmp_path / "out").metadata["general.file_type"]
    family = "ALL" if file_type == "F32" else "MOSTLY"
    assert written == getattr(llama_cpp, f"LLAMA_FTYPE_{family}_{file_type}")


@pytest.mark.parametrize("tensor_type", TENSOR_TYPES)
def test_a_tensor_can_be_given_any_type(wide, tmp_path, tensor_type):
    overrides = [f"attn_k={tensor_type}"]
    quantize(wide, tmp_path / "out", type="Q8_0", imatrix="imatrix", tensor_types=overrides)
    assert types(tmp_path / "out")["blk.0.attn_k.weight"] == tensor_type


def test_the_metrics_describe_the_file(wide, tmp_path):
    metrics = quantize(wide, tmp_path / "out", type="q4_k", pure=True)
    matrices, norms = 256 * (2 * 264 + 5 * 256 + 2 * 128), 3 * 256
    assert metrics.tensor_types == {"F32": 3, "Q4_K": 9}
    assert metrics.size == (tmp_path / "out").stat().st_size
    assert metrics.bits_per_weight == (4.5 * matrices + 32 * norms) / (matrices + norms)


def test_the_matrix_can_be_kept_from_some_tensors(mixture, tmp_path):
    quantize(mixture, tmp_path / "plain", type="Q4_0")
    chosen = {"include_weights": "attn_", "exclude_weights": ["blk.1", "attn_output"]}
    quantize(mixture, tmp_path / "some", type="Q4_0", imatrix="imatrix", **chosen)
    changed = dict(contents(tmp_path / "some").items() - contents(tmp_path / "plain").items())
    assert changed.keys() == {f"blk.0.attn_{part}.weight" for part in "qkv"}


def test_spellings_of_one_config_are_equal():
    typed = Quantize(model="m", type=" q4_k", tensor_types="attn_v = q8_0", output_type="q6_k")
    assert typed == Quantize(
        model="m", type="Q4_K_M", tensor_types=["attn_v=Q8_0"], output_type="Q6_K"
    )


def test_calibration_becomes_a_step_of_its_own():
    stage = Quantize(model="m", type="Q4_0", calibration="text", ctx=64, pure=True)
    assert stage.steps("q4", None) == {
        "q4/imatrix": Imatrix(model="m", calibration="text", ctx=64),
        "q4": Quantize(model="m", type="Q4_0", imatrix="q4/imatrix", pure=True),
    }


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"type": "Q4KM"}, "did you mean Q4_K_M"),
        ({"type": "small"}, "choose from F32"),
        ({"tensor_types": "attn_(=Q8_0"}, "not a regular expression"),
        ({"tensor_types": "attn_v"}, "not PATTERN=TYPE"),
        ({"tensor_types": "attn_v=Q4_K_M"}, "did you mean Q4_K"),
        ({"output_type": "Q8_K"}, "not a tensor type"),
        ({"type": "F16", "tensor_types": "attn_v=Q8_0"}, "ignores tensor_types"),
        ({"calibration": "a", "imatrix": "b"}, "not both"),
        ({"leave_output": True, "output_type": "F16"}, "not both"),
        ({"exclude_weights": "attn"}, "need calibration or imatrix"),
    ],
)
def test_a_mistaken_config_is_explained(config, reason):
    with pytest.raises(ValidationError, match=reason):
        Quantize(model="m", **{"type": "Q4_0"} | config)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"type": "IQ2_XXS"}, "without an importance matrix"),
        ({"type": "IQ3_XXS"}, "without an importance matrix"),
        ({"type": "Q2_K_S"}, "without an importance matrix"),
        ({"type": "Q8_0", "tensor_types": "ffn_up=IQ1_S"}, "without an importance matrix"),
        ({"type": "IQ2_XS", "imatrix": "imatrix", "pure": True}, "does not cover it.*output_type"),
        ({"type": "IQ2_M", "imatrix": "imatrix", "exclude_weights": "ffn_up"}, "tensor_types"),
        ({"type": "Q4_0", "imatrix": "imatrix", "include_weights": "atn"}, "covers no chosen"),
        ({"type": "Q4_0", "tensor_types": "atn_v=Q8_0"}, "No matrix .* matches"),
    ],
)
def test_what_the_engine_cannot_do_is_refused_beforehand(wide, tmp_path, config, reason):
    with pytest.raises(BadInput, match=reason):
        quantize(wide, tmp_path / "out", **config)
    assert not (tmp_path / "out").exists()


def test_rows_that_do_not_fill_a_block_are_refused(mixture, tmp_path):
    with pytest.raises(BadInput, match="rows of 128 weights do not fill Q6_K"):
        quantize(mixture, tmp_path / "out", type="Q4_0", embedding_type="Q6_K")


def test_another_models_importance_matrix_is_refused(wide, mixture, tmp_path):
    with pytest.raises(BadInput, match="for another model"):
        quantize(
            wide | {"imatrix": mixture["imatrix"]}, tmp_path / "out", type="Q4_0", imatrix="imatrix"
        )


def test_requantizing_must_be_asked_for(mixture, tmp_path):
    quantize(mixture, tmp_path / "q8", type="Q8_0")
    paths = {"model": tmp_path / "q8"}
    with pytest.raises(BadInput, match="already quantized"):
        Quantize(model="model", type="Q4_0", calibration="text").check(paths)
    metrics = quantize(paths, tmp_path / "q4", type="Q4_0", pure=True, allow_requantize=True)
    assert metrics.tensor_types.keys() == {"F32", "Q4_0"}


def test_a_weight_that_is_not_finite_is_bad_input(tmp_path):
    model = write_tiny_model(tmp_path / "model")
    fill(model, "blk.1.ffn_up.weight", np.nan)
    with pytest.raises(BadInput, match=r"blk\.1\.ffn_up"):
        quantize({"model": model}, tmp_path / "out", type="Q4_0")
    assert not (tmp_path / "out").exists()


def test_importing_the_stages_loads_nothing_heavy():
    code = (
        "import sys, quantledger.stages.quantize, quantledger.stages.demo_text\n"
        "assert not {'numpy', 'gguf', 'llama_cpp'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
