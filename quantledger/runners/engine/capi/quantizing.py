"""The engine's quantizers: of rows, and of a whole file."""

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantledger.formats.ggml_types import F32
from quantledger.runners.engine.capi.library import Floats, attempt, bind, listening, llama


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_length", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


_traits = bind("get_type_traits", ctypes.POINTER(_TypeTraits), c_int)
_quantize = bind("quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p)
needs_importance: Callable[[int], bool] = bind("quantize_requires_imatrix", c_bool, c_int)


def quantize_chunk(
    type_id: int, rows: NDArray[Any], importance: NDArray[Any] | None = None
) -> NDArray[np.uint8]:
    """ggml's own quantizer: (..., K) values and K importances to (..., bytes per row)."""
    traits, width = _traits(type_id).contents, rows.shape[-1]
    name = traits.name.decode()
    if not traits.block_length or width % traits.block_length:
        raise ValueError(f"rows of {width} are not whole blocks of {name}")
    if type_id != F32 and not traits.to_float:
        raise ValueError(f"{name} is not a type for weights")
    if importance is None and needs_importance(type_id):
        raise ValueError(f"{name} needs an importance for each column")
    values = np.ascontiguousarray(rows, np.float32)
    weights = None if importance is None else np.array(importance, np.float32).reshape(width)
    packed = np.zeros(
        (*rows.shape[:-1], width // traits.block_length * traits.block_bytes), np.uint8
    )
    columns = None if weights is None else weights.ctypes.data
    count = values.size // width
    _quantize(type_id, values.ctypes.data, packed.ctypes.data, 0, count, width, columns)
    return packed


def dequantize(type_id: int, packed: NDArray[np.uint8]) -> Floats:
    """ggml's own dequantizer: (..., bytes per row) to (..., K)."""
    traits, raw = _traits(type_id).contents, np.ascontiguousarray(packed).view(np.uint8)
    if type_id == F32:
        return raw.view(np.float32).copy()
    if not traits.to_float or raw.shape[-1] % traits.block_bytes:
        raise ValueError(f"{raw.shape[-1]} bytes are not a row of {traits.name.decode()} weights")
    width = raw.shape[-1] // traits.block_bytes * traits.block_length
    values = np.empty((*raw.shape[:-1], width), np.float32)
    traits.to_float(raw.ctypes.data, values.ctypes.data, values.size)
    return values


def quantize_model(
    source: Path,
    target: Path | None,
    file_type: str,
    *,
    options: Mapping[str, int | bool],
    overrides: Sequence[tuple[str, int]],
    importance: Mapping[str, Floats],
    counts: Mapping[str, int],
    listener: Callable[[str], None],
) -> None:
    """llama_model_quantize; without a target, a dry run. `listener` is given its log.

    `options` are fields of llama_model_quantize_params, and `counts` is integer metadata to add.
    """
    params = llama.llama_model_quantize_default_params()
    family = "ALL" if file_type == "F32" else "MOSTLY"
    params.ftype = getattr(llama, f"LLAMA_FTYPE_{family}_{file_type}")
    params.dry_run = target is None
    for field, value in options.items():
        setattr(params, field, value)

    def terminated(struct: Any, rows: Sequence[tuple[object, ...]]) -> Any:
        return (struct * (len(rows) + 1))(*rows) if rows else None

    columns = {name: np.array(values, np.float32).ravel() for name, values in importance.items()}
    params.imatrix = terminated(
        llama.llama_model_imatrix_data,
        [(name.encode(), np.ctypeslib.as_ctypes(v), v.size) for name, v in columns.items()],
    )
    params.tt_overrides = terminated(
        llama.llama_model_tensor_override, [(text.encode(), to) for text, to in overrides]
    )
    params.kv_overrides = terminated(
        llama.llama_model_kv_override,
        [(llama.LLAMA_KV_OVERRIDE_TYPE_INT, key.encode(), (n,)) for key, n in counts.items()],
    )
    paths = os.fsencode(source), os.fsencode(target or "")
    with listening(listener):
        attempt(
            llama.llama_model_quantize, *paths, ctypes.byref(params), ok=lambda status: status == 0
        )
