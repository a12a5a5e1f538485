import numpy as np
import pytest

from quantledger.formats import gguf_values
from quantledger.formats.ggml_types import TYPES, type_id
from quantledger.formats.gguf_data import dequantize
from quantledger.formats.gguf_header import read_tensors
from tests.gguf_files import write_gguf

# gguf cannot decode these, or their finite values can overflow in float32.
BY_HAND = {
    "Q8_1": b"\0\0\0\x7c",
    "Q8_K": b"\0\0\xc0\x7f",
    "Q1_0": b"\0\xfc",
    "F8_E4M3": b"\xff",
    "F64": bytes(6) + b"\xf8\x7f",
    "MXFP4": b"\xff",
}


def tensor_of(path, name, data):
    _, weights, size = TYPES[type_id(name)]
    write_gguf(path, [("t", (weights, len(data) // size), type_id(name), data)])
    return read_tensors(path)["t"]


@pytest.mark.parametrize("name", [each.name for each in TYPES.values() if each.name not in BY_HAND])
def test_the_count_is_of_the_blocks_that_decode_to_nan_or_infinity(tmp_path, monkeypatch, name):
    monkeypatch.setattr(gguf_values, "BUFFER_BYTES", 1000)
    data = np.random.default_rng(0).bytes(1024 * TYPES[type_id(name)].block_bytes)
    tensor = tensor_of(tmp_path / "t.gguf", name, data)
    with np.errstate(all="ignore"):
        broken = (~np.isfinite(dequantize(tensor))).any(axis=1).sum()
    assert gguf_values.count_not_finite(tensor) == broken


@pytest.mark.parametrize("name", BY_HAND)
def test_a_broken_scale_is_found_in_the_other_types(tmp_path, name):
    size = TYPES[type_id(name)].block_bytes
    data = b"\1" * size + BY_HAND[name].ljust(size, b"\0")
    assert gguf_values.count_not_finite(tensor_of(tmp_path / "t.gguf", name, data)) == 1
