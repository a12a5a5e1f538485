import gguf
import numpy as np
import pytest

from quantledger.errors import BadInput
from quantledger.formats.ggml_types import TYPES, type_id, type_name
from quantledger.formats.gguf_data import dequantize, tensor_bytes
from quantledger.formats.gguf_header import read_header, read_tensors
from quantledger.formats.replacements import BASE_KEY, ReplacementWriter
from tests.gguf_files import write_gguf

VALUES = np.random.default_rng(0).normal(size=(2, 3, 64)).astype(np.float32)


def stored(tmp_path, shape, number, data):
    return read_tensors(write_gguf(tmp_path / "a.gguf", [("t", shape, number, data)]))["t"]


def test_the_types_agree_with_gguf():
    known = {t: (t.name, *gguf.GGML_QUANT_SIZES[t]) for t in gguf.GGMLQuantizationType}
    # gguf still sizes Q8_1 with two 32-bit scales; ggml's are 16-bit.
    del known[gguf.GGMLQuantizationType.Q8_1]
    shared = known.keys() & TYPES.keys()
    assert len(shared) > 30
    assert {number: TYPES[number] for number in shared} == {n: known[n] for n in shared}


def test_type_names():
    assert (type_id("q4_k"), type_name(42), type_name(999)) == (12, "Q2_0", "TYPE_999")
    with pytest.raises(BadInput, match="'Q9' is not a tensor type"):
        type_id("Q9")


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "Q4_0", "Q8_0"])
def test_whole_tensors_and_rows_decode_as_in_gguf(tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    packed = gguf.quantize(VALUES, kind)
    info = stored(tmp_path, (64, 3, 2), kind, packed.tobytes())
    expected = gguf.dequantize(packed, kind)
    np.testing.assert_array_equal(dequantize(info), expected, strict=True)
    np.testing.assert_array_equal(dequantize(info, slice(3, 6)), expected[1], strict=True)
    assert dequantize(info, slice(6, 9)).shape == (0, 64)
    assert dequantize(info).flags.writeable
    assert not tensor_bytes(info).flags.writeable


def test_q2_0_is_two_bits_lowest_first_less_one_times_the_scale(tmp_path):
    blocks = [np.float16(scale).tobytes() + bytes([0b11_10_01_00] * 16) for scale in (0.5, -2)]
    values = dequantize(stored(tmp_path, (64, 2), 42, b"".join(blocks)))
    assert values.tolist() == [[-0.5, 0, 0.5, 1] * 16, [2, 0, -2, -4] * 16]


def test_integers_decode(tmp_path):
    info = stored(tmp_path, (2,), type_id("I32"), np.int32([-3, 7]).tobytes())
    assert dequantize(info).tolist() == [-3, 7]


@pytest.mark.parametrize("number", [999, type_id("Q8_K"), type_id("F8_E4M3")])
def test_a_type_with_no_decoder_is_named(tmp_path, number):
    with pytest.raises(BadInput, match=f"its type is {type_name(number)}"):
        dequantize(stored(tmp_path, (256,), number, bytes(292)))


def test_a_replacement_file_is_a_gguf_bound_to_its_base(tmp_path):
    with ReplacementWriter(tmp_path / "r.gguf", "ab" * 32) as writer:
        writer.add("odd", 1, (3,), np.float16([1, 2, 3]).tobytes())
        writer.add("stack", 0, (64, 3, 2), VALUES)
    odd, stack = gguf.GGUFReader(tmp_path / "r.gguf").tensors
    assert odd.data.tolist() == [1, 2, 3]
    np.testing.assert_array_equal(stack.data, VALUES)
    assert read_header(tmp_path / "r.gguf").metadata[BASE_KEY] == "ab" * 32


def test_a_failed_replacement_file_leaves_nothing(tmp_path):
    with (
        pytest.raises(ValueError, match="takes 18 bytes as Q4_0, not 20"),
        ReplacementWriter(tmp_path / "r.gguf", "ab" * 32) as writer,
    ):
        writer.add("t", 2, (32,), bytes(20))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("shape", [(32, 0), (0, 3), (0,)])
def test_a_tensor_without_weights_is_an_empty_array(tmp_path, shape):
    path = write_gguf(tmp_path / "a.gguf", [("none", shape, 2, b"")], alignment=4096)
    assert dequantize(read_tensors(path)["none"]).shape == shape[::-1]
