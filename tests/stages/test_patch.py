import hashlib
import json
import tempfile
from pathlib import Path

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantledger.errors import BadInput, Refused
from quantledger.formats.gguf_metadata import encode_value
from quantledger.ledger import hashing
from quantledger.stages.patch_apply import PatchApply
from quantledger.stages.patch_export import PatchExport
from tests.gguf_files import write_gguf
from tests.model_files import split
from tests.stage_runner import run_step
from tests.tiny_models import write_tiny_model


def apply(base, patch, output):
    run_step(PatchApply(base="base", patch="patch"), output, base=base, patch=patch)
    return output.read_bytes()


def test_a_patch_holds_the_changed_tensors_and_fits_only_its_base(project):
    merges = [f"{a} {b}" for a in "abcdefghijklmnopqrst" for b in "abcdefghijklmnopqrstuvwxyz"]
    base = write_tiny_model(project / "base.gguf", merges=merges)
    other = write_tiny_model(project / "other.gguf", seed=1, merges=merges)
    project("transplant", base, "--from", other, "--tensors", "attn_k", "-o", "result.gguf")
    assert "2 changed" in project("patch", "export", base, "result.gguf", "-o", "p.gguf").out
    tensors = gguf.GGUFReader(project / "p.gguf").tensors
    assert [t.name for t in tensors] == ["blk.0.attn_k.weight", "blk.1.attn_k.weight"]
    # The vocabulary, of over 10 kB, is taken from the base.
    assert (project / "p.gguf").stat().st_size < sum(t.n_bytes for t in tensors) + 6000

    project("patch", "apply", base, "p.gguf", "-o", "again.gguf")
    assert (project / "again.gguf").read_bytes() == (project / "result.gguf").read_bytes()
    refused = project("patch", "apply", other, "p.gguf", "-o", "no.gguf", status=1)
    assert "made for another base" in refused.err
    assert not (project / "no.gguf").exists()
    assert "not a patch" in project("patch", "apply", base, other, "-o", "no.gguf", status=2).err


def test_an_output_is_recorded_by_its_real_digest_without_being_read_again(project, monkeypatch):
    base, other = write_tiny_model(project / "a.gguf"), write_tiny_model(project / "b.gguf", seed=1)
    read, names = hashing._read, []
    monkeypatch.setattr(hashing, "_read", lambda *a: names.append(a[0].name) or read(*a))
    for *command, name in [
        ("transplant", base, "--from", other, "--tensors", "attn_k", "result.gguf"),
        ("patch", "export", base, "result.gguf", "p.gguf"),
        ("patch", "apply", base, "p.gguf", "again.gguf"),
    ]:
        (output,) = project(*command, "-o", name, "--json").json["outputs"]
        assert output["sha256"] == hashlib.sha256((project / name).read_bytes()).hexdigest()
    assert sorted(name for name in names if name.endswith(".gguf")) == ["a.gguf", "b.gguf"]


def test_shards_are_rebuilt_from_shards_under_any_name(project):
    base = split(write_tiny_model(project / "a.gguf"), project / "a", 11)
    result = split(write_tiny_model(project / "b.gguf", layers=3), project / "b", 11)
    found = project("patch", "export", base, result, "-o", "p.gguf", "--json").json
    assert (found["added"], found["identical"]) == (9, 21)
    for shard in project.root.glob("a-0*"):
        shard.rename(project / f"renamed-{shard.name}")
    arguments = ["patch", "apply", f"renamed-{base.name}", "p.gguf", "-o"]
    assert "must end in -00001-of-00003.gguf" in project(*arguments, "c.gguf", status=2).err
    project(*arguments, "c-00001-of-00003.gguf")
    for name in (f"-0000{number}-of-00003.gguf" for number in (1, 2, 3)):
        assert (project / f"c{name}").read_bytes() == (project / f"b{name}").read_bytes()


FILES = st.tuples(
    st.dictionaries(
        st.sampled_from("abcd"),
        st.tuples(st.sampled_from([24, 999]), st.sampled_from([b"x", b"\0" * 40, b"yz" * 32])),
    ),
    st.dictionaries(st.sampled_from("klm"), st.sampled_from(["", "v" * 300, "v" * 301])),
    st.sampled_from([8, 32, 64]),
    st.sampled_from([b"", b"\0" * 9, b"tail\0"]),
)


@settings(max_examples=60)
@given(FILES, FILES)
def test_any_result_comes_back_bit_for_bit(one, other):
    def write(path, tensors, metadata, alignment, tail):
        table = [(name, (len(data),), kind, data) for name, (kind, data) in tensors.items()]
        write_gguf(path, table, {k: encode_value(v) for k, v in metadata.items()}, alignment)
        path.write_bytes(path.read_bytes() + tail)
        return path

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        base, result = write(folder / "base", *one), write(folder / "result", *other)
        run_step(PatchExport(base="a", result="b"), folder / "patch", a=base, b=result)
        assert apply(base, folder / "patch", folder / "out") == result.read_bytes()


def version_1(folder, piece=("tensor", "t", 3), version=1, data=b"new"):
    """Written as docs/models.md specifies it. Every later release must apply this patch."""
    base = write_gguf(folder / "base.gguf")
    recipe = [[["base", 0, 1, 3], ["bytes", "+/8="], ["zeros", 2], piece]]
    values = {
        "version": version,
        "base": [hashlib.sha256(base.read_bytes()).hexdigest()],
        "result": [hashlib.sha256(b"GUF\xfb\xff\0\0new").hexdigest()],
        "recipe": json.dumps(recipe),
    }
    metadata = {f"quantledger.patch.{key}": encode_value(value) for key, value in values.items()}
    return base, write_gguf(folder / "patch.gguf", [("t", (3,), 24, data)], metadata)


def test_version_1_still_applies(tmp_path):
    assert apply(*version_1(tmp_path), tmp_path / "out") == b"GUF\xfb\xff\0\0new"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"version": 2}, BadInput, "version 2, and this quantledger reads version 1"),
        ({"data": b"now"}, Refused, "does not give the result it names"),
        ({"piece": ["tensor", "t", 4]}, BadInput, "bytes that do not exist"),
        ({"piece": ["base", 1, 0, 1]}, BadInput, "bytes that do not exist"),
        ({"piece": ["base", 0, 30, 3]}, BadInput, "bytes that do not exist"),
        ({"piece": ["bytes", "not base64!"]}, BadInput, "recipe cannot be read"),
        ({"piece": ["zeros", 1 << 40]}, BadInput, "recipe cannot be read"),
    ],
)
def test_a_damaged_or_newer_patch_is_refused(tmp_path, change, error, message):
    with pytest.raises(error, match=message):
        apply(*version_1(tmp_path, **change), tmp_path / "out")
