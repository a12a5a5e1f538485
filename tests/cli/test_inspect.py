import struct

import gguf
import pytest

from quantledger.formats.gguf_header import read_tensors
from quantledger.formats.gguf_metadata import encode_value
from tests.gguf_files import write_gguf
from tests.model_files import relabel, split
from tests.tiny_models import sample_text, write_tiny_model

Q2_0_BLOCK = b"\x00\x3c" + bytes(16)


def outcomes(result):
    return {check["name"]: check["outcome"] for check in result.json["checks"]}


def test_the_summary_agrees_with_gguf_and_with_that_of_the_shards(project):
    model = write_tiny_model(project / "m.gguf", "qwen2moe")
    found = project("inspect", model, "--json", "--tensors", "--check").json
    tensors = gguf.GGUFReader(model).tensors
    assert found["parameters"] == sum(t.n_elements for t in tensors)
    assert found["bits_per_weight"] == 8 * sum(t.n_bytes for t in tensors) / found["parameters"]
    assert found["by_type"]["F32"]["bytes"] == sum(t.n_bytes for t in tensors if not t.tensor_type)
    assert {name: share["tensors"] for name, share in found["by_role"].items()} == {
        "experts": 6, "feed-forward": 6, "attention": 14, "router": 4,
        "norm": 5, "embedding": 1, "output": 1,
    }  # fmt: skip
    assert [t["offset"] for t in found["tensor_list"]] == [t.data_offset for t in tensors]
    assert (found["architecture"], found["experts"], found["vocabulary"]) == ("qwen2moe", 4, 264)
    assert found["story"] is None
    assert not (project / ".quantledger").exists()

    first = split(model, project / "m", 20, "--no-tensor-first-split")
    shards = project("inspect", first, "--json", "--check").json
    assert shards["shards"] == 3
    assert all(shards[key] == found[key] for key in ("by_type", "by_role", "tokenizer_sha256"))
    assert "only shard 2 of 3" in project("inspect", "m-00002-of-00003.gguf").out


def test_the_tokenizer_digest_ignores_the_chat_template_alone(project):
    def digest(**options):
        model = write_tiny_model(project / "m.gguf", **options)
        return project("inspect", model, "--json").json["tokenizer_sha256"]

    assert digest() == digest(chat_template="other", seed=1)
    assert len({digest(), digest(add_bos=True), digest(merges=("x y",))}) == 3


def test_new_and_unknown_types_are_described_and_names_stay_text(project):
    tensors = [("a\x1b[31m", (64, 2), 42, Q2_0_BLOCK * 2), ("b", (7,), 999, b"b" * 32)]
    metadata = {"general.architecture": encode_value("x\x1b[2J"), "k": encode_value(float("nan"))}
    model = write_gguf(project / "m.gguf", tensors, metadata)
    result = project("inspect", model, "--json", "--check", "--metadata")
    assert result.json["by_type"]["Q2_0"]["bits_per_weight"] == 2.25
    assert result.json["by_type"]["TYPE_999"]["bytes"] == 32
    assert result.json["metadata"]["k"] == "NaN"
    assert outcomes(result)["unknown types"] == "unchecked"
    shown = project("inspect", model, "--tensors", "--metadata").out
    assert "\x1b" not in shown
    assert r"a\x1b[31m" in shown


@pytest.mark.parametrize(
    ("offsets", "damage", "check", "message"),
    [
        (None, lambda data: data[:-40], "structure", "truncated"),
        ([0, 32], bytes, "structure", "overlap"),
        ([64, 0], bytes, "offsets", "llama.cpp loads it only from"),
        (None, lambda data: data + b"more", "offsets", "4 bytes that belong to no tensor"),
        (None, lambda data: data[:-46] + b"\x00\x7e" + data[-44:], "values", "infinity in 1 of"),
    ],
)
def test_damage_fails_the_check(project, offsets, damage, check, message):
    tensors = [(name, (64, 2), 42, Q2_0_BLOCK * 2) for name in "ab"]
    model = write_gguf(project / "m.gguf", tensors, offsets=offsets)
    model.write_bytes(damage(model.read_bytes()))
    result = project("inspect", model, "--check", "--json", status=1)
    assert [name for name, outcome in outcomes(result).items() if outcome == "failed"] == [check]
    assert message in project("inspect", model, "--check", status=1).out


def test_what_is_no_gguf_is_bad_input(project):
    project.write("notes.txt", "some text")
    assert "not a GGUF" in project("inspect", "notes.txt", "--check", status=2).err
    assert "gone.gguf" in project("inspect", "gone.gguf", status=2).err


PLAN = """
[inputs]
reference = "f16.gguf"
text = "text.txt"

[stages.q8]
kind = "quantize"
model = "reference"
type = "Q8_0"

[stages.quality]
kind = "kld"
reference = "reference"
candidates = "q8"
text = "text"
ctx = 64
"""


def test_the_story_comes_from_the_ledger_or_a_receipt_and_follows_equivalence(project):
    write_tiny_model(project / "f16.gguf")
    project.write("text.txt", sample_text(2, 60))
    project.plan(PLAN)
    project("run")
    project("receipt", "-o", "receipt.json")
    (mean_kld,) = (r["metrics"]["mean_kld"] for r in project.records() if r["kind"] == "score")

    story = project("inspect", "out/q8.gguf", "--json").json["story"]
    assert [line["path"] for line in story["lineage"]] == ["q8.gguf", "f16.gguf"]
    assert story["lineage"][0]["made_by"]["kind"] == "quantize"
    (measured,) = story["measured"]
    assert (measured["figures"]["mean_kld"], measured["against"]) == (mean_kld, "f16.gguf")
    assert measured["overlaps"] == []
    assert story["not_measured"] == ["speed", "repetition"]
    assert project("inspect", "f16.gguf", "--json").json["story"]["measured"] == []

    upload = relabel(project / "out/q8.gguf", project / "upload.gguf", "--chat-template", "new")
    assert "No record in the ledger mentions" in project("inspect", upload).out
    project("equivalent", upload, "--measured", "out/q8.gguf")
    assert "on the equivalent out/q8.gguf" in project("inspect", upload).out

    with upload.open("r+b") as file:
        file.seek(read_tensors(upload)["output_norm.weight"].offset)
        file.write(struct.pack("<f", 3))
    project("equivalent", upload, "--measured", "out/q8.gguf", status=1)
    assert project("inspect", upload, "--json").json["story"]["measured"] == []

    (project / ".quantledger").rename(project / "elsewhere")
    from_receipt = project("inspect", "out/q8.gguf", "--receipt", "receipt.json", "--json")
    assert from_receipt.json["story"] == story
    assert "No record" in project("inspect", upload, "--receipt", "receipt.json", status=1).err


def test_the_ledger_alone_shows_an_overlap_with_calibration_declared_for_an_ancestor(project):
    write_tiny_model(project / "f16.gguf")
    write_tiny_model(project / "tuned.gguf", seed=1)
    project.write("text.txt", sample_text(2, 60))
    project.plan(PLAN)
    project.edit("audit.toml", 'model = "reference"', 'model = "tuned"')
    tuned = '{ path = "tuned.gguf", derived_from = "reference", calibration = "text" }'
    project.edit("audit.toml", "[inputs]", f"[inputs]\ntuned = {tuned}")
    project("run", status=1)

    def overlaps(*options):
        (found,) = project("inspect", "out/q8.gguf", "--json", *options).json["story"]["measured"]
        return found["overlaps"], found["possible_overlaps"]

    assert overlaps() == ([], ["text.txt"])
    assert "overlaps the calibration text text.txt" in project("inspect", "out/q8.gguf").out
    assert overlaps("--receipt", "out/audit.receipt.json") == (["text.txt"], [])
