import hashlib
import struct
import subprocess

import gguf
import pytest
from pydantic import ValidationError

from quantledger.errors import BadInput, Refused, StageFailed
from quantledger.formats import gguf_copy, spans
from quantledger.formats.gguf_data import tensor_bytes
from quantledger.formats.gguf_header import read_tensors
from quantledger.formats.replacements import ReplacementWriter
from quantledger.schemas.artifact import Artifact, Member
from quantledger.stages.base import Job
from quantledger.stages.transplant import Transplant
from tests import stock
from tests.gguf_files import write_gguf
from tests.model_files import split
from tests.stage_runner import run_step
from tests.tiny_models import write_tiny_model

UP = "blk.0.ffn_up.weight"
Q4_0_UP = bytes(range(18)) * 2 * 128


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("transplant") / "base.gguf")


@pytest.fixture(scope="module")
def donor(base):
    return write_tiny_model(base.with_name("donor.gguf"), seed=1)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def transplant(base, donor, tensors, out):
    stage = Transplant(base="base", donor="donor", tensors=tensors)
    return run_step(stage, out, base=base, donor=donor)


def contents(path):
    return {t.name: (t.tensor_type, t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}


def replacements(path, base):
    with ReplacementWriter(path, hashlib.sha256(base.read_bytes()).hexdigest()) as writer:
        writer.add(UP, 2, (64, 128), Q4_0_UP)
    return path


def tensor_list(*tensors):
    return struct.pack("<I", len(tensors)) + b"".join(
        struct.pack("<I", len(name)) + name.encode() + struct.pack("<II", kind, len(data)) + data
        for name, kind, data in tensors
    )


def run_stock(name, *arguments):
    subprocess.run([stock.tool(name), *arguments], check=True, capture_output=True)


def test_only_the_tensors_in_scope_come_from_the_donor(base, donor, out, monkeypatch):
    monkeypatch.setattr(spans, "BUFFER_BYTES", 1000)
    metrics = transplant(base, donor, ["ffn_up", r"^blk\.1\.attn_q"], out)
    taken = [UP, "blk.1.ffn_up.weight", "blk.1.attn_q.weight"]
    before, theirs = contents(base), contents(donor)
    assert contents(out) == before | {name: theirs[name] for name in taken}
    assert (metrics.replaced, metrics.untouched, metrics.retyped) == (3, len(before) - 3, {})


def test_a_change_of_type_loads_in_llama_cpp_and_can_be_undone(base, tmp_path, out):
    quant, back = tmp_path / "q.gguf", tmp_path / "back.gguf"
    run_stock("llama-quantize", base, quant, "Q8_0")
    assert transplant(base, quant, "attn_k", out).retyped == {"F16 -> Q8_0": 2}
    keys = {name: tensor for name, tensor in contents(quant).items() if "attn_k" in name}
    assert contents(out) == contents(base) | keys
    run_stock("llama-bench", "-m", out, "-p", "4", "-n", "0", "-r", "1", "-t", "1")
    transplant(out, base, "attn_k", back)
    assert back.read_bytes() == base.read_bytes()


def test_a_replacement_file_and_a_tensor_list_give_the_same_model(base, tmp_path, out):
    metrics = transplant(base, replacements(tmp_path / "r.gguf", base), "ffn_up", out)
    assert contents(out) == contents(base) | {UP: (2, Q4_0_UP)}
    assert (metrics.donor, metrics.untouched_in_scope) == ("replacements", 1)
    (tmp_path / "list").write_bytes(tensor_list((UP, 2, Q4_0_UP)))
    assert transplant(base, tmp_path / "list", "ffn_up", tmp_path / "b").donor == "tensor-list"
    assert (tmp_path / "b").read_bytes() == out.read_bytes()


def test_replacements_for_another_base_are_refused(base, donor, tmp_path, out):
    with pytest.raises(Refused, match="made for another base"):
        transplant(base, replacements(tmp_path / "r.gguf", donor), "ffn_up", out)
    assert not out.exists()


def test_a_name_outside_the_scope_is_refused(base, tmp_path, out):
    (tmp_path / "list").write_bytes(tensor_list((UP, 2, Q4_0_UP)))
    for donor in (replacements(tmp_path / "r.gguf", base), tmp_path / "list"):
        with pytest.raises(Refused, match=f"'{UP}', which is outside the scope"):
            transplant(base, donor, "ffn_down", out)


def test_a_shape_mismatch_is_refused_even_at_the_same_size(base, tmp_path, out):
    donor = write_gguf(tmp_path / "d.gguf", [(UP, (128, 64), 1, bytes(2 * 64 * 128))])
    with pytest.raises(BadInput, match=r"shape \[128, 64\] in .* and \[64, 128\]"):
        transplant(base, donor, "ffn_up", out)


def test_an_empty_selection_is_refused(base, donor, tmp_path, out):
    with pytest.raises(BadInput, match=r"no tensor of .*base\.gguf matches"):
        transplant(base, donor, "fnn_up", out)
    with pytest.raises(BadInput, match=r"no tensor of .*d\.gguf matches"):
        transplant(base, write_gguf(tmp_path / "d.gguf"), "ffn_up", out)


def test_a_tensor_that_the_base_lacks_is_refused(base, tmp_path, out):
    with pytest.raises(BadInput, match=r"'blk\.2\.ffn_up\.weight', and .* has no such tensor"):
        transplant(base, write_tiny_model(tmp_path / "d.gguf", layers=3), "ffn_up", out)


@pytest.mark.parametrize("scope", [[], ["ffn_("]])
def test_the_scope_must_be_regular_expressions(scope):
    with pytest.raises(ValidationError, match="tensors"):
        Transplant(base="a", donor="b", tensors=scope)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tensor_list((UP, 2, Q4_0_UP))[:-1], "truncated inside"),
        (tensor_list((UP, 2, Q4_0_UP))[:10], "it is truncated"),
        (tensor_list((UP, 2, Q4_0_UP)) + b"x", "1 bytes follow"),
        (tensor_list((UP, 2, b""), (UP, 2, b"")), "appears twice"),
        (tensor_list((UP, 8, Q4_0_UP)), "as Q8_0 that takes 8,704 bytes, not 4,608"),
        (tensor_list((UP, 12, Q4_0_UP)), "do not fill Q4_K blocks"),
        (tensor_list((UP, 999, Q4_0_UP)), "unknown type 999"),
        (b"some text", "neither a GGUF file nor a whole tensor list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_list_is_refused(base, tmp_path, out, data, message):
    (tmp_path / "list").write_bytes(data)
    with pytest.raises(BadInput, match=message):
        transplant(base, tmp_path / "list", "ffn_up", out)


def test_unknown_types_and_the_alignment_carry_over(tmp_path, out):
    def model(name, middle):
        tensors = [("a", (7,), 999, b"a" * 70), middle, ("c", (7,), 998, b"c" * 64)]
        return write_gguf(tmp_path / name, tensors, alignment=64)

    new = ("b", (40,), 0, b"n" * 160)
    donor = write_gguf(tmp_path / "donor", [new])
    transplant(model("base", ("b", (40,), 1, b"o" * 80)), donor, "b", out)
    assert out.read_bytes() == model("expected", new).read_bytes()
    with pytest.raises(BadInput, match="padding cannot be told from their data"):
        transplant(donor, tmp_path / "base", "b", out)


def test_a_split_donor_works_and_a_later_shard_is_no_base(base, donor, tmp_path, out):
    transplant(base, split(donor, tmp_path / "split", 5), ".", out)
    assert contents(out) == contents(donor)
    with pytest.raises(BadInput, match="is shard 2 of 5; give the first"):
        transplant(tmp_path / "split-00002-of-00005.gguf", base, ".", out)


def test_side_files_follow_the_base(donor, tmp_path, out):
    base = write_tiny_model(tmp_path / "m.gguf")
    (tmp_path / "m.gguf.experts").write_bytes(b"experts")
    (tmp_path / "m.gguf.undeclared").write_bytes(b"other")
    members = [Member(name=name, sha256="0" * 64, size=0) for name in ("m.gguf", "m.gguf.experts")]
    group = Artifact(path="in/m.gguf", sha256="1" * 64, size=0, layout="group", members=members)
    job = Job({"b": base, "d": donor}, {"b": group}, out, tmp_path, 2, lambda done, total: None)
    Transplant(base="b", donor="d", tensors="ffn_up").run(job)
    assert sorted(path.name for path in tmp_path.glob("out*")) == ["out.gguf", "out.gguf.experts"]
    assert (tmp_path / "out.gguf.experts").read_bytes() == b"experts"


def test_one_wrong_bit_in_the_written_file_fails_the_proof(base, donor, out, monkeypatch):
    def write_then_damage(path, offset, content):
        spans.write_at(path, offset, content)
        victim = read_tensors(path)["output_norm.weight"]
        if offset == victim.offset:
            with path.open("r+b") as file:
                file.seek(victim.offset)
                file.write(bytes([tensor_bytes(victim)[0] ^ 1]))

    monkeypatch.setattr(gguf_copy, "write_at", write_then_damage)
    with pytest.raises(StageFailed, match=r"'output_norm\.weight' differs from its source"):
        transplant(base, donor, "ffn_up", out)
    assert not out.exists()
