"""`inspect --check` must pass exactly the headers that ggml's own reader loads."""

import ctypes
import struct

import llama_cpp
import pytest

from quantledger.formats.gguf_metadata import encode_value
from quantledger.formats.gguf_soundness import check_soundness
from quantledger.schemas.gates import all_accepted
from tests.gguf_files import u32, write_gguf

FLOATS = ("floats", (16,), 0, bytes(64))
LOADED = {
    "plain": {"tensors": [FLOATS], "metadata": {"a": encode_value(["x"]), "b": encode_value([])}},
    "no tensors": {},
    "no dimensions": {"tensors": [("one", (), 0, bytes(4))]},
    "no weights": {"tensors": [FLOATS, ("none", (32, 0), 2, b"")]},
    "alignment of 4": {"tensors": [FLOATS], "alignment": 4},
    "a bool of 2": {"metadata": {"k": struct.pack("<IB", 7, 2)}},
    "longest name": {"tensors": [("n" * 63, *FLOATS[1:])]},
}
REFUSED = {
    "longer name": {"tensors": [("é" * 32, *FLOATS[1:])]},
    "empty key": {"metadata": {"": u32(1)}},
    "array of arrays": {"metadata": {"k": struct.pack("<IIQIQ", 9, 9, 1, 4, 0)}},
    "empty array of no type": {"metadata": {"k": struct.pack("<IIQ", 9, 13, 0)}},
    "alignment as uint64": {"metadata": {"general.alignment": struct.pack("<IQ", 10, 32)}},
    "alignment of 24": {"alignment": 24},
    "negative dimension": {"tensors": [("b", (0, 2**63), 0, b"")]},
    "five dimensions": {"tensors": [("b", (1,) * 5, 0, bytes(4))]},
    "removed type": {"tensors": [("b", (32,), 31, bytes(18))]},
    "part of a block": {"tensors": [("b", (40,), 2, bytes(36))]},
    "out of order": {"tensors": [FLOATS, ("b", *FLOATS[1:])], "offsets": [64, 0]},
    "name twice": {"tensors": [FLOATS, FLOATS]},
}


class _Options(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


def ggml_loads(path):
    library = llama_cpp.llama_cpp._lib
    load = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, _Options)
    header = load(("gguf_init_from_file", library))(bytes(path), _Options(True, None))
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("gguf_free", library))(header)
    return header is not None


@pytest.mark.parametrize("case", LOADED | REFUSED)
def test_the_check_agrees_with_ggml(tmp_path, case):
    path = write_gguf(tmp_path / "a.gguf", **(LOADED | REFUSED)[case])
    assert all_accepted(check_soundness(path, 1)) == ggml_loads(path) == (case in LOADED)
