import contextlib
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantledger.errors import BadInput
from quantledger.formats.gguf_header import read_header, read_tensors, shard_paths
from quantledger.formats.gguf_metadata import encode_value
from quantledger.formats.vocabulary import TOKENS_KEY, require_same_vocabulary
from tests import stock
from tests.gguf_files import u32, write_gguf
from tests.tiny_models import MERGES, write_tiny_model

FLOATS = ("floats", (16,), 0, bytes(64))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("header") / "model.gguf", "granitemoe")


@pytest.fixture
def shards(model, tmp_path):
    command = [stock.tool("llama-gguf-split"), "--no-tensor-first-split", "--split-max-tensors"]
    subprocess.run([*command, "8", model, tmp_path / "split"], check=True, capture_output=True)
    return sorted(tmp_path.glob("split-*.gguf"))


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def assert_agrees_with_gguf(path):
    header, oracle = read_header(path), gguf.GGUFReader(path)
    assert dict(header.metadata) == {
        key: field.contents() for key, field in oracle.fields.items() if not key.startswith("GGUF.")
    }
    assert [(t.name, t.shape, t.type_id, t.offset, t.size) for t in header.tensors.values()] == [
        (t.name, tuple(t.shape), t.tensor_type, t.data_offset, t.n_bytes) for t in oracle.tensors
    ]


def test_a_model_reads_as_gguf_reads_it(model):
    assert_agrees_with_gguf(model)


@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_every_value_type_and_other_alignments_read_as_gguf_reads_them(tmp_path, alignment):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_custom_alignment(alignment)
    for bits in (8, 16, 32, 64):
        getattr(writer, f"add_uint{bits}")(f"u{bits}", 2**bits - 1)
        getattr(writer, f"add_int{bits}")(f"i{bits}", -(2 ** (bits - 1)))
    writer.add_float32("f32", 0.1)
    writer.add_float64("f64", 0.1)
    writer.add_bool("flag", True)
    writer.add_array("words", ["", "日本語", "a b"])
    writer.add_array("numbers", [1.5, -2.0])
    writer.add_tensor("a", np.ones((3, 5), np.float16))
    writer.add_tensor("b", np.ones(7, np.float32))
    finish(writer)
    assert_agrees_with_gguf(tmp_path / "a.gguf")


def test_encoded_values_read_back_in_gguf(tmp_path):
    values = {"a": True, "b": 7, "c": 0.5, "d": "é", "e": [-1, 2], "f": [0.25], "g": ["x", ""]}
    encoded = {key: encode_value(value) for key, value in values.items()}
    fields = gguf.GGUFReader(write_gguf(tmp_path / "a.gguf", [FLOATS], encoded)).fields
    assert {key: fields[key].contents() for key in values} == values


def test_reading_imports_neither_numpy_nor_gguf():
    code = (
        "import sys, quantledger.stages.transplant, quantledger.stages.convert;"
        "sys.exit(bool({'numpy', 'gguf'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_files_that_are_no_gguf_are_named(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("hello")
    causes = {"missing": "No such file", "empty": "is empty", "text": "not a GGUF", "": "directory"}
    for name, cause in causes.items():
        with pytest.raises(BadInput, match=f"{name} .*{cause}"):
            read_header(tmp_path / name)


def test_a_file_cut_anywhere_is_truncated(tmp_path):
    tensors = [FLOATS, ("last", (32,), 1, bytes(64))]
    path = write_gguf(tmp_path / "a.gguf", tensors, {"words": encode_value(["ab", "c"])})
    whole = path.read_bytes()
    for length in range(4, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(BadInput, match="is truncated"):
            read_header(path)


@given(position=st.integers(0, 200), value=st.integers(0, 255))
def test_a_damaged_header_is_refused_or_stays_inside_the_file(tmp_path_factory, position, value):
    metadata = {"words": encode_value(["ab", "c"]), "split.count": u32(1)}
    path = tmp_path_factory.getbasetemp() / "damaged.gguf"
    data = bytearray(
        write_gguf(path, [FLOATS, ("b", (32, 1), 2, bytes(18))], metadata).read_bytes()
    )
    data[position] = value
    path.write_bytes(data)
    with contextlib.suppress(BadInput):
        header = read_header(path)
        assert len(dict(header.metadata)) <= 2
        assert all(info.offset + info.size <= len(data) for info in header.tensors.values())


def test_big_endian_is_refused_by_name(tmp_path):
    finish(gguf.GGUFWriter(tmp_path / "a.gguf", "llama", endianess=gguf.GGUFEndian.BIG))
    with pytest.raises(BadInput, match="big-endian"):
        read_header(tmp_path / "a.gguf")


def test_an_unknown_type_reaches_to_the_next_tensor(tmp_path):
    tensors = [("new", (100,), 999, bytes(96)), FLOATS, ("last", (9,), 999, bytes(32))]
    sizes = [info.size for info in read_tensors(write_gguf(tmp_path / "a.gguf", tensors)).values()]
    assert sizes == [96, 64, 32]


@pytest.mark.parametrize("after", [[], [FLOATS]])
def test_type_42_in_the_older_packing_is_refused(tmp_path, after):
    path = write_gguf(tmp_path / "a.gguf", [("old", (128, 64), 42, bytes(34 * 64)), *after])
    with pytest.raises(BadInput, match="older packing of 128"):
        read_header(path)


def nested(depth):
    return struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * (depth - 1) + struct.pack("<IQ", 4, 0)


def test_nested_arrays_are_read_up_to_the_limit(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", metadata={"deep": nested(4)})
    assert read_header(path).metadata["deep"] == [[[[]]]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tensors": [FLOATS, ("b", (8,), 0, bytes(32))], "offsets": [0, 32]}, "'b' overlap"),
        ({"tensors": [FLOATS, FLOATS]}, "appears twice"),
        ({"tensors": [FLOATS], "offsets": [4]}, "not aligned"),
        ({"tensors": [("b", (40,), 2, bytes(36))]}, "do not fill Q4_0 blocks"),
        ({"tensors": [("b", (1,) * 5, 0, bytes(4))]}, "5 dimensions"),
        ({"tensors": [("b", (0, 2**63), 0, b"")]}, "weights for 'b', over"),
        ({"metadata": {"": u32(1)}}, "key is empty"),
        ({"metadata": {"general.alignment": struct.pack("<IQ", 10, 32)}}, "uint64, not uint32"),
        ({"metadata": {"split.no": u32(2), "split.count": u32(2)}}, "shard 3 of 2"),
        ({"metadata": {"split.count": encode_value("x")}}, "not a whole number"),
        ({"alignment": 24}, "not a power of two"),
        ({"metadata": {"general.alignment": encode_value("x")}}, "type string, not uint32"),
        ({"metadata": {"k": struct.pack("<I", 77)}}, "unknown type 77"),
        ({"metadata": {"k": nested(5)}}, "nested arrays, over the limit of 4"),
        ({"metadata": {"k": struct.pack("<IIQ", 9, 8, 2**60)}}, "items in arrays, over"),
        ({"metadata": {"k" * 70_000: u32(1)}}, "bytes in a name, over"),
    ],
)
def test_an_unsound_header_is_refused(tmp_path, arguments, message):
    with pytest.raises(BadInput, match=message):
        read_header(write_gguf(tmp_path / "a.gguf", **arguments))


@pytest.mark.parametrize(
    ("fields", "message"),
    [((3, 2**50, 0), "tensors, over"), ((3, 0, 2**50), "keys, over"), ((4, 0, 0), "version 4")],
)
def test_counts_and_versions_past_the_limits_are_refused(tmp_path, fields, message):
    (tmp_path / "a.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", *fields))
    with pytest.raises(BadInput, match=message):
        read_header(tmp_path / "a.gguf")


def test_a_split_model_whose_first_shard_has_no_tensors_is_read_whole(model, shards):
    assert not read_header(shards[0]).tensors
    assert shard_paths(shards[0]) == shards
    assert list(read_tensors(shards[0])) == list(read_tensors(model))


def test_a_later_shard_or_a_merged_file_stands_alone(shards, tmp_path):
    merged = tmp_path / "merged.gguf"
    command = [stock.tool("llama-gguf-split"), "--merge", shards[0], merged]
    subprocess.run(command, check=True, capture_output=True)
    assert shard_paths(merged) == [merged]
    assert shard_paths(shards[1]) == [shards[1]]


def test_a_missing_shard_is_named(shards):
    shards[2].unlink()
    with pytest.raises(BadInput, match=f"{shards[2].name} is missing"):
        read_tensors(shards[0])


@pytest.mark.parametrize("first", [0, 1])
def test_swapped_shards_are_refused(shards, tmp_path, first):
    held = shards[first].rename(tmp_path / "held")
    shards[2].rename(shards[first])
    held.rename(shards[2])
    with pytest.raises(BadInput, match=f"named as shard {first + 1} .*but is shard 3"):
        shard_paths(shards[0])


def test_a_renamed_first_shard_is_refused(shards, tmp_path):
    with pytest.raises(BadInput, match="its name ends in -00001-of-"):
        shard_paths(shards[0].rename(tmp_path / "model.gguf"))


def test_a_shard_of_another_split_is_refused(shards):
    write_gguf(shards[1], [FLOATS], {"split.no": u32(1), "split.count": u32(len(shards))})
    with pytest.raises(BadInput, match="not from one split"):
        read_tensors(shards[0])


def test_vocabularies_must_match(model, tmp_path):
    require_same_vocabulary(model, write_tiny_model(tmp_path / "same.gguf", seed=1))
    others = {
        "tokens against": write_tiny_model(tmp_path / "short.gguf", merges=MERGES[:2]),
        "'on' against 'xy'": write_tiny_model(tmp_path / "b.gguf", merges=(*MERGES[:-1], "x y")),
        "not array of string": write_gguf(tmp_path / "c.gguf", [], {TOKENS_KEY: u32(1)}),
        "has no vocabulary": write_gguf(tmp_path / "none.gguf"),
    }
    for message, other in others.items():
        with pytest.raises(BadInput, match=f"{other.name} .*{message}"):
            require_same_vocabulary(model, other)
