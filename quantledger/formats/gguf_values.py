"""Scans of a tensor's values, a few rows at a time: broken scales, and the error of a change."""

from math import isfinite, prod, sqrt
from typing import NamedTuple

import numpy as np

from quantledger.errors import BadInput
from quantledger.formats.ggml_types import TYPES, type_name
from quantledger.formats.gguf_data import dequantize
from quantledger.formats.gguf_header import TensorInfo
from quantledger.formats.spans import BUFFER_BYTES, Span, chunks

_WEIGHTS_AT_ONCE = 1 << 19


class _Floats(NamedTuple):
    """Where a block keeps floats. One is not finite if all the bits of `exponent` are set."""

    offsets: tuple[int, ...]
    word: str = "<u2"
    exponent: int = 0x7C00


_ONE_SCALE = "Q4_0 Q5_0 Q8_0 Q1_0 Q2_0 IQ1_S IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS"
_FLOATS = {
    **dict.fromkeys([*_ONE_SCALE.split(), "F16"], _Floats((0,))),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q8_1", "Q4_K", "Q5_K"], _Floats((0, 2))),
    **dict.fromkeys(["F32", "Q8_K"], _Floats((0,), "<u4", 0x7F80_0000)),
    **dict.fromkeys(["I8", "I16", "I32", "I64", "NVFP4"], _Floats(())),
    "Q2_K": _Floats((80, 82)),
    "Q3_K": _Floats((108,)),
    "Q6_K": _Floats((208,)),
    "TQ1_0": _Floats((52,)),
    "TQ2_0": _Floats((64,)),
    "IQ1_M": _Floats((52,), "<u4", 0x7000_C000),  # its scale is spread over four top nibbles
    "BF16": _Floats((0,), "<u2", 0x7F80),
    "F64": _Floats((0,), "<u8", 0x7FF << 52),
    "MXFP4": _Floats((0,), "u1", 0xFF),
    "F8_E4M3": _Floats((0,), "u1", 0x7F),
}


def count_not_finite(tensor: TensorInfo) -> int | None:
    """Blocks with a NaN or infinite scale, or such plain weights. None for an unknown type."""
    floats = _FLOATS.get(type_name(tensor.type_id))
    if floats is None:
        return None
    stride = TYPES[tensor.type_id].block_bytes
    count = 0
    for chunk in chunks([Span.of(tensor)], BUFFER_BYTES // stride * stride):
        broken = np.zeros(len(chunk) // stride, bool)
        for offset in floats.offsets:
            words = np.ndarray(broken.size, floats.word, chunk, offset, (stride,))
            broken |= words & floats.exponent == floats.exponent
        count += int(np.count_nonzero(broken))
    return count


class NumericError(NamedTuple):
    rms: float
    relative_rms: float | None
    """Over the root mean square of the old values; None if those are all zero."""
    largest: float


def numeric_error(old: TensorInfo, new: TensorInfo) -> NumericError | None:
    """None if the shapes differ, or if either has values that are unreadable or not finite."""
    if old.shape != new.shape or not prod(old.shape):
        return None
    step = max(_WEIGHTS_AT_ONCE // prod(old.shape[:1]), 1)
    errors = energy = largest = 0.0
    for start in range(0, prod(old.shape[1:]), step):
        rows = slice(start, start + step)
        with np.errstate(all="ignore"):
            try:
                before, error = dequantize(old, rows).ravel(), dequantize(new, rows).ravel()
            except BadInput:
                return None
            error -= before
            errors += float(np.einsum("i,i", error, error, dtype=np.float64))
            energy += float(np.einsum("i,i", before, before, dtype=np.float64))
        if not isfinite(errors):
            return None
        largest = max(largest, float(error.max()), -float(error.min()))
    relative = sqrt(errors / energy) if energy else None
    return NumericError(sqrt(errors / prod(old.shape)), relative, largest)
