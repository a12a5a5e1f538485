"""Writes the planned tensors, a few megabytes at a time on each thread."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from quantledger.errors import BadInput
from quantledger.formats.ggml_types import BF16, F16, F32, TYPES, type_name
from quantledger.formats.gguf_layout import lay_out
from quantledger.formats.gguf_metadata import Value, encode_value
from quantledger.kernels.recode import look_up
from quantledger.stages.base import Progress
from quantledger.stages.conversion.tensors import Planned, Taken

PIECE_VALUES = 1 << 20
_BITS = {F32: "<u4", F16: "<u2", BF16: "<u2"}
_EXPONENT = {F32: 0x7F80_0000, F16: 0x7C00, BF16: 0x7F80}


class _Piece(NamedTuple):
    source: Taken
    start: int
    length: int
    type_id: int
    offset: int


def write_model(
    path: Path,
    metadata: Mapping[str, Value],
    tensors: Sequence[Planned],
    threads: int,
    progress: Progress,
) -> None:
    layout = lay_out({key: encode_value(value) for key, value in metadata.items()}, tensors)
    pieces: list[_Piece] = []
    with path.open("wb") as file:
        file.write(layout.header)
        file.truncate(layout.size)
        for tensor, offset in zip(tensors, layout.offsets, strict=True):
            if isinstance(tensor.values, Taken):
                pieces += _pieces(tensor.values, tensor.type_id, offset)
            else:
                file.seek(offset)
                file.write(tensor.values.data)
    done, total = 0, sum(piece.length for piece in pieces)
    with ThreadPoolExecutor(threads) as pool:
        for length in pool.map(lambda piece: _write_piece(path, piece), pieces):
            done += length
            progress(done, total)


def _pieces(source: Taken, type_id: int, offset: int) -> Iterator[_Piece]:
    step = source.length if source.rotary_rows else PIECE_VALUES
    for run in source.starts:
        for start in range(0, source.length, step):
            length = min(step, source.length - start)
            yield _Piece(source, run + start, length, type_id, offset)
            offset += length * TYPES[type_id].block_bytes


def _write_piece(path: Path, piece: _Piece) -> int:
    tensor = piece.source.tensor
    position = tensor.offset + piece.start * TYPES[tensor.type_id].block_bytes
    bits = np.fromfile(tensor.path, _BITS[tensor.type_id], piece.length, offset=position)
    if rows := piece.source.rotary_rows:
        bits = bits.reshape(2, rows // 2, -1).swapaxes(0, 1).ravel()
    recoded = _recode(bits, tensor.type_id, piece.type_id)
    if not _all_finite(recoded, piece.type_id):
        if not _all_finite(bits, tensor.type_id):
            raise BadInput(f"{tensor.path}: {tensor.name!r} holds NaN or infinity")
        raise BadInput(
            f"{tensor.path}: {tensor.name!r} holds values too large for "
            f"{type_name(piece.type_id)}; set `type` to {type_name(tensor.type_id)}"
        )
    with path.open("r+b") as file:
        file.seek(piece.offset)
        file.write(recoded.data)
    return piece.length


def _all_finite(bits: NDArray[Any], type_id: int) -> bool:
    return bool((bits & _EXPONENT[type_id]).max() < _EXPONENT[type_id])


def _recode(bits: NDArray[Any], source: int, target: int) -> NDArray[Any]:
    if source == target:
        return bits
    if source == F32:
        return _rounded(bits.view(np.float32), target)
    recoded = np.empty(bits.size, _BITS[target])
    look_up(_table(source, target), bits, recoded)
    return recoded


def _rounded(values: NDArray[np.float32], target: int) -> NDArray[Any]:
    with np.errstate(over="ignore", invalid="ignore"):
        return gguf.quantize(values, gguf.GGMLQuantizationType(target)).view(_BITS[target])


@cache
def _table(source: int, target: int) -> NDArray[Any]:
    every_value = np.arange(1 << 16, dtype="<u2").view(np.uint8)
    return _rounded(gguf.dequantize(every_value, gguf.GGMLQuantizationType(source)), target)
