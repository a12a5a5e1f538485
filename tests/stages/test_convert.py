import json
import sys

import gguf
import numpy as np
import pytest

from quantledger.errors import BadInput, StageFailed
from quantledger.formats.gguf_header import read_header
from quantledger.runners.engine import Model, Tokenizer
from quantledger.schemas.artifact import Artifact, Member
from quantledger.schemas.engine import EngineSettings
from quantledger.stages.base import Job
from quantledger.stages.conversion import weights as weights_module
from quantledger.stages.conversion.byte_pairs import LLAMA3_PATTERN
from quantledger.stages.convert import Convert
from tests.stage_runner import run_step
from tests.tiny_checkpoints import (
    GRANITE,
    LLAMA,
    WORDS,
    edit_json,
    forward,
    write_checkpoint,
    write_json,
    write_safetensors,
    write_sentencepiece,
)
from tests.tiny_models import write_tiny_model

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 48,
}
SPLIT = {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": LLAMA3_PATTERN}}
BOS, TEXT = {"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def weights(source):
    return write_checkpoint(source)


def convert(source, **config):
    output = source.with_name("out.gguf")
    run_step(Convert(source="source", **config), output, source=source)
    return output


def refusal(source, **config):
    with pytest.raises(BadInput) as caught:
        convert(source, **config)
    assert not source.with_name("out.gguf").exists()
    return str(caught.value)


def metadata(source):
    return read_header(convert(source)).metadata


def steps(*pretokenizers):
    return {"type": "Sequence", "pretokenizers": pretokenizers}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": True, "num_key_value_heads": 4},
        {"architectures": ["MistralForCausalLM"], "head_dim": 32, "sliding_window": None},
        {"attention_bias": True, "mlp_bias": True},
        {"rope_scaling": LLAMA3_ROPE},
        {"rope_theta": None, "rope_parameters": LLAMA3_ROPE | {"rope_theta": 90}},
        {"rope_scaling": {"type": "linear", "factor": 4}},
        GRANITE,
        GRANITE | {"attention_bias": True, "head_dim": 32, "rope_scaling": LLAMA3_ROPE},
    ],
    ids=lambda changes: "+".join(changes)[:60],
)
def test_the_engine_gives_the_checkpoint_s_logits(source, changes, monkeypatch):
    monkeypatch.setattr(weights_module, "PIECE_VALUES", 1000)
    weights = write_checkpoint(source, **changes)
    tokens = np.random.default_rng(0).integers(0, 256, 40, np.int32)
    with (
        Model(convert(source, type="f32"), EngineSettings(), 1) as model,
        model.context(tokens=64, outputs=64) as context,
    ):
        logits = np.concatenate([chunk.copy() for chunk in context.logits(tokens, 1)])
    # The engine keeps its keys and values in F16.
    np.testing.assert_allclose(logits, forward(LLAMA | changes, weights, tokens[:-1]), atol=0.01)


@pytest.mark.parametrize("stored", ["BF16", "F16", "F32"])
@pytest.mark.parametrize("wanted", ["BF16", "F16", "F32"])
def test_matrices_are_rounded_once_and_norms_are_f32(source, stored, wanted):
    def rounded(values, name):
        kind = gguf.GGMLQuantizationType[name]
        return gguf.dequantize(gguf.quantize(values, kind), kind)

    weights = write_checkpoint(source, stored)
    tensors = {t.name: t for t in gguf.GGUFReader(convert(source, type=wanted)).tensors}
    up, norm = tensors["blk.1.ffn_up.weight"], tensors["output_norm.weight"]
    assert (up.tensor_type.name, norm.tensor_type.name) == (wanted, "F32")
    expected = rounded(rounded(weights[UP], stored), wanted)
    np.testing.assert_array_equal(gguf.dequantize(up.data, up.tensor_type), expected)
    np.testing.assert_array_equal(norm.data, rounded(weights["model.norm.weight"], stored))


def test_shards_a_bom_and_the_folder_s_name_change_nothing(source, weights):
    expected = convert(source).read_bytes()
    source = source.rename(source.with_name("other"))
    (source / "model.safetensors").unlink()
    homes = {name: f"part{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard in set(homes.values()):
        write_safetensors(source / shard, {n: weights[n] for n in weights if homes[n] == shard})
    write_json(source / "model.safetensors.index.json", {"weight_map": homes})
    (source / "config.json").write_text(json.dumps(LLAMA, indent=1), "utf-8-sig", newline="\r\n")
    assert convert(source).read_bytes() == expected
    (source / "part1.safetensors").unlink()
    assert "has no part1.safetensors" in refusal(source)


def test_only_the_recorded_files_are_read(source, weights, tmp_path):
    members = [Member(name=file.name, sha256="0" * 64, size=0) for file in source.iterdir()]
    folder = Artifact(path="source", sha256="0" * 64, size=0, layout="folder", members=members)
    (source / "chat_template.jinja").write_text("unrecorded")
    job = Job({"s": source}, {"s": folder}, tmp_path / "a.gguf", tmp_path, 1, lambda *_: None)
    assert Convert(source="s").run(job).parameters == sum(v.size for v in weights.values())
    assert "tokenizer.chat_template" not in read_header(job.output).metadata


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Qwen3ForCausalLM"]}, "Qwen3ForCausalLM"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"sliding_window": 16}, "sliding_window = 16"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "'yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ({"num_hidden_layers": 1}, "holds 'model.layers.1."),
    ],
)
def test_what_cannot_be_converted_points_to_the_converter(source, weights, changes, message):
    edit_json(source / "config.json", **changes)
    assert message in refusal(source)
    assert "`converter`" in refusal(source)


def test_a_key_can_be_declared_harmless(source, weights):
    edit_json(source / "config.json", trained_by="someone")
    assert "`ignore_config`" in refusal(source)
    assert read_header(convert(source, ignore_config="trained_by")).tensors


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "lacks 'model.layers.2."),
        ({"intermediate_size": 64}, "[96, 64], where config.json calls for [64, 64]"),
        ({"hidden_size": None}, 'config.json: the key "hidden_size" is missing'),
        ({"num_attention_heads": 0}, "num_attention_heads: Input should be greater than 0"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_is_refused(source, weights, changes, message):
    edit_json(source / "config.json", **changes)
    assert message in refusal(source)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "is truncated"),
        ("model.safetensors", lambda data: data[:50], "is truncated"),
        ("model.safetensors", lambda data: b"version https://git-lfs", "Git LFS"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"I32"'), "is I32"),
        ("config.json", lambda data: b"", "is empty"),
        ("config.json", lambda data: b"[" * 100_000, "limit of 100 levels"),
        ("tokenizer.json", lambda data: data[:-5], "valid JSON"),
    ],
)
def test_a_damaged_file_is_named(source, weights, name, damage, message):
    (source / name).write_bytes(damage((source / name).read_bytes()))
    assert name in refusal(source)
    assert message in refusal(source)


@pytest.mark.parametrize("stored", ["BF16", "F32"])
@pytest.mark.parametrize(("value", "message"), [(-1e5, "too large for F16"), (np.nan, "NaN")])
def test_values_that_would_not_be_finite_are_refused(source, weights, stored, value, message):
    weights[UP][5, 5] = value
    write_safetensors(source / "model.safetensors", weights, stored)
    assert message in refusal(source)


def test_a_gguf_needs_no_conversion(source):
    source.mkdir()
    model = write_tiny_model(source / "model.gguf")
    assert "is a GGUF and needs no conversion" in refusal(model)
    assert "need no conversion" in refusal(source)


def test_a_byte_pair_vocabulary_tokenizes_in_the_engine(source, weights):
    keys = metadata(source)
    assert keys["tokenizer.ggml.tokens"][256:261] == ["th", "<s>", "<|end|>", "<think>", "[PAD260]"]
    assert keys["tokenizer.ggml.token_type"][256:261] == [1, 3, 3, 4, 5]
    assert (keys["tokenizer.ggml.pre"], keys["tokenizer.ggml.eos_token_id"]) == ("gpt-2", 258)
    tokenizer = Tokenizer(convert(source))
    assert tokenizer.encode("the<|end|>").tolist() == [256, ord("e"), 258]
    assert tokenizer.bos is None


@pytest.mark.parametrize(("single", "bos"), [([BOS, TEXT], 257), ([TEXT], None)])
def test_llama_3_s_tokenizer_adds_bos_only_if_its_files_say_so(source, weights, single, bos):
    model = json.loads((source / "tokenizer.json").read_text())["model"]
    edit_json(
        source / "tokenizer.json",
        model=model | {"ignore_merges": True},
        pre_tokenizer=steps(SPLIT, WORDS | {"use_regex": False}),
        post_processor={"type": "TemplateProcessing", "single": single},
    )
    assert metadata(source)["tokenizer.ggml.pre"] == "llama-bpe"
    assert Tokenizer(convert(source)).bos == bos


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pre_tokenizer": steps(SPLIT | {"pattern": {"Regex": r"\d"}}, WORDS)}, "guess"),
        ({"pre_tokenizer": WORDS | {"add_prefix_space": True}}, "guess"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, "nor a tokenizer.model"),
        ({"normalizer": {"type": "Lowercase"}}, "no Lowercase normalizer"),
        ({"model": {"type": "Unigram", "vocab": []}}, "not plain byte-level BPE"),
        ({"post_processor": {"type": "RobertaProcessing"}}, "post-processor"),
        ({"model": {"type": "BPE", "vocab": {"a": 300}}}, "301 tokens, but the model has 272"),
    ],
)
def test_a_tokenizer_is_never_guessed(source, weights, changes, message):
    edit_json(source / "tokenizer.json", **changes)
    assert message in refusal(source)


def test_a_sentencepiece_vocabulary_merges_by_score(source, weights):
    (source / "tokenizer.json").unlink()
    write_sentencepiece(source / "tokenizer.model")
    write_json(source / "added_tokens.json", {"<tool>": 265})
    write_json(source / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer = Tokenizer(convert(source))
    assert tokenizer.encode("abc!<tool>").tolist() == [259, 260, 264, 3 + ord("!"), 265]
    assert tokenizer.bos == 1


def test_sentencepiece_models_that_the_engine_would_misread_are_refused(source, weights):
    (source / "tokenizer.json").unlink()
    path = source / "tokenizer.model"
    write_sentencepiece(path, algorithm=1)
    assert "is not BPE" in refusal(source)
    write_sentencepiece(path, squeezes_spaces=1)
    assert "normalizes text" in refusal(source)
    path.write_bytes(path.read_bytes()[:1000])
    assert "not a whole SentencePiece model" in refusal(source)


def test_chat_templates_come_from_files_before_the_config(source, weights):
    listed = [{"name": "default", "template": "a"}, {"name": "tool-use", "template": "b"}]
    edit_json(source / "tokenizer_config.json", chat_template=listed)
    keys = metadata(source)
    assert (keys["tokenizer.chat_template"], keys["tokenizer.chat_template.tool_use"]) == ("a", "b")
    assert keys["tokenizer.chat_templates"] == ["tool_use"]
    (source / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfc\r\nd")
    assert metadata(source)["tokenizer.chat_template"] == "c\nd"


def convert_outside(source, body, python=sys.executable):
    """Runs a stand-in that takes the real script's arguments and imports from beside itself."""
    tool = source.with_name("llama.cpp")
    tool.mkdir()
    (tool / "arguments.py").write_text(
        "import argparse, pathlib\n"
        "parser = argparse.ArgumentParser()\n"
        "for name in ('model', '--outfile', '--outtype'):\n"
        "    parser.add_argument(name, type=pathlib.Path)\n"
        "given = parser.parse_args()\n"
    )
    (tool / "convert_hf_to_gguf.py").write_text(f"from arguments import given\n{body}")
    stage = Convert(source="source", converter="tool", python=python, type="BF16")
    return run_step(stage, source.with_name("out.gguf"), source=source, tool=tool)


def test_an_outside_converter_runs_and_is_left_unchanged(source, weights, tmp_path):
    made = write_tiny_model(source / "made", "qwen2")
    metrics = convert_outside(
        source,
        "assert (given.model.name, given.outtype.name) == ('model', 'bf16')\n"
        "given.outfile.write_bytes((given.model / 'made').read_bytes())",
    )
    assert (metrics.architecture, metrics.converter) == ("qwen2", "outside")
    assert (tmp_path / "out.gguf").read_bytes() == made.read_bytes()
    assert len(list((tmp_path / "llama.cpp").iterdir())) == 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("import torch_is_absent", "exited with status 1"),
        ("given.outfile.write_text('GGUF')", "reported success, but .* is truncated"),
    ],
)
def test_an_outside_converter_s_failure_is_reported(source, weights, tmp_path, body, message):
    with pytest.raises(StageFailed, match=message):
        convert_outside(source, body)
    assert not (tmp_path / "out.gguf").exists()


def test_what_an_outside_converter_says_reaches_the_log(source, weights, capfd):
    with pytest.raises(StageFailed):
        convert_outside(source, "import torch_is_absent")
    assert "No module named 'torch_is_absent'" in capfd.readouterr().err


def test_a_missing_python_is_named(source, weights, tmp_path):
    with pytest.raises(BadInput, match="absent cannot run"):
        convert_outside(source, "", python=str(tmp_path / "absent"))
