"""Fuzzes the GGUF header reader: `python -m fuzz.gguf_header -max_total_time=600`.

Any bytes must be refused with BadInput, or give a header that keeps the reader's promises and that
can be described, decoded and written again.
"""

import struct
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import atheris

from fuzz.harness import fuzz, write_anew

with atheris.instrument_imports(include=["quantledger"]):
    from quantledger.errors import BadInput
    from quantledger.formats.gguf_data import dequantize
    from quantledger.formats.gguf_header import Header, read_shards
    from quantledger.formats.gguf_layout import lay_out
    from quantledger.formats.gguf_metadata import encode_value
    from quantledger.formats.gguf_summary import brief, summarize
    from quantledger.formats.gguf_values import count_not_finite
    from quantledger.formats.vocabulary import vocabulary

import numpy as np

from tests.gguf_files import write_gguf


def seeds(path: Path) -> list[bytes]:
    values = {
        "general.architecture": "llama",
        "llama.block_count": 1,
        "tokenizer.ggml.tokens": ["a", "é"],
        "tokenizer.ggml.scores": [0.5, 1.0],
        "flag": True,
    }
    metadata = {key: encode_value(value) for key, value in values.items()}
    split = {"split.no": encode_value(1), "split.count": encode_value(2)}
    nested = {"deep": struct.pack("<IIQIQB", 9, 9, 1, 0, 1, 7)}
    tensors = [
        ("output.weight", (32, 2), 2, bytes(36)),
        ("norm.weight", (4,), 0, bytes(16)),
        ("q2", (64,), 42, bytes(18)),
        ("new", (3,), 99, bytes(8)),
    ]
    files = [(tensors, metadata, 32), (tensors[:1], split, 8), ([], nested, 32)]
    return [write_gguf(path, *arguments).read_bytes() for arguments in files]


def check(path: Path, data: bytes) -> None:
    write_anew(path, data)
    try:
        (header,) = read_shards(path)
    except BadInput:
        return
    tensors = sorted(header.tensors.values(), key=lambda tensor: (tensor.offset, tensor.size))
    assert all(one.offset + one.size <= other.offset for one, other in pairwise(tensors))
    for tensor in tensors:
        assert header.data_offset <= tensor.offset <= len(data) - tensor.size
        assert tensor.offset % header.alignment == 0
        count_not_finite(tensor)
        with suppress(BadInput), np.errstate(all="ignore"):
            assert dequantize(tensor).shape == tensor.shape[::-1]
    summarize([header]).model_dump_json()
    assert all(brief(header.metadata, key) for key in dict(header.metadata))
    with suppress(BadInput):
        assert all(isinstance(token, str) for token in vocabulary(path))
    if header.alignment <= 4096:
        _check_rewritten(path, header)


def _check_rewritten(path: Path, header: Header) -> None:
    layout = lay_out(header.metadata.encoded, list(header.tensors.values()), header.alignment)
    write_anew(path, layout.header.ljust(layout.size, b"\0"))
    (again,) = read_shards(path)
    assert again.metadata.encoded == header.metadata.encoded
    assert [tensor.offset for tensor in again.tensors.values()] == layout.offsets


if __name__ == "__main__":
    fuzz(check, seeds)
