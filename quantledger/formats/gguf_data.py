"""A GGUF tensor's bytes and values."""

from math import prod

import gguf
import numpy as np
from numpy.typing import NDArray

from quantledger.errors import BadInput
from quantledger.formats.ggml_types import Q2_0, TYPES, tensor_size, type_name
from quantledger.formats.gguf_header import TensorInfo

_PLAIN = {"F64": "<f8", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}
# The four values that each byte of a Q2_0 block stands for, before scaling.
_Q2_0_LEVELS = ((np.arange(256)[:, None] >> [0, 2, 4, 6] & 3) - 1).astype(np.float32)


def tensor_bytes(info: TensorInfo) -> NDArray[np.uint8]:
    """Flat, read-only and mapped from the file."""
    if not info.size:  # an empty range cannot be mapped
        return np.empty(0, np.uint8)
    return np.asarray(np.memmap(info.path, np.uint8, "r", info.offset, info.size))


def dequantize(info: TensorInfo, rows: slice | None = None) -> NDArray[np.float32]:
    """A new array of the whole tensor, in numpy's order: `info.shape` reversed.

    `rows` picks from the tensor seen as (rows, row length), and the result has those two axes:
    expert `e` of a stack of matrices with `m` rows is `slice(e * m, (e + 1) * m)`.
    """
    unreadable = BadInput(
        f"{info.path}: the values of {info.name!r} cannot be read, "
        f"because its type is {type_name(info.type_id)}"
    )
    if info.type_id not in TYPES:
        raise unreadable
    row_bytes = tensor_size(info.type_id, info.shape[:1])
    packed = tensor_bytes(info).reshape(prod(info.shape[1:]), row_bytes)[rows or slice(None)]
    shape = (len(packed), prod(info.shape[:1])) if rows else info.shape[::-1]
    if not packed.size:
        return np.empty(shape, np.float32)
    try:
        values = _decode(np.ascontiguousarray(packed), info.type_id)
    except (NotImplementedError, ValueError):  # gguf cannot decode the type, or does not know it
        raise unreadable from None
    return np.require(values, np.float32, "W").reshape(shape)


def _decode(packed: NDArray[np.uint8], type_id: int) -> NDArray[np.generic]:
    if type_id == Q2_0:
        blocks = packed.reshape(-1, TYPES[Q2_0].block_bytes)
        values = _Q2_0_LEVELS.take(blocks[:, 2:], axis=0).reshape(len(blocks), -1)
        values *= blocks[:, :2].view("<f2").astype(np.float32)
        return values
    if type_name(type_id) in _PLAIN:
        return packed.view(_PLAIN[type_name(type_id)])
    return gguf.dequantize(packed, gguf.GGMLQuantizationType(type_id))
