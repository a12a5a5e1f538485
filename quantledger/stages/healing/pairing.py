"""Checks that a quant was made from its reference, and finds the tensors in which they differ."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantledger.errors import BadInput
from quantledger.formats.ggml_types import TYPES, type_name
from quantledger.formats.gguf_data import dequantize, tensor_bytes
from quantledger.formats.gguf_header import TensorInfo, read_header, read_tensors
from quantledger.formats.vocabulary import require_same_vocabulary
from quantledger.kernels.grids import Floats
from quantledger.kernels.packing import Bytes
from quantledger.runners import engine

SLAB = 1 << 26
"""The most weights in one solve. Only an output head is likely to be cut."""


@dataclass(frozen=True)
class Pair:
    """One tensor as the quant holds it, and as the reference does."""

    quant: TensorInfo
    reference: TensorInfo

    @property
    def name(self) -> str:
        return self.quant.name

    @property
    def type(self) -> str:
        return type_name(self.quant.type_id)

    @property
    def inputs(self) -> int:
        return self.quant.shape[0]

    @property
    def outputs(self) -> int:
        """Of one expert, where there are several."""
        return prod(self.quant.shape[1:2])

    @property
    def experts(self) -> int:
        return prod(self.quant.shape[2:])

    def slabs(self, expert: int) -> list[slice]:
        """One matrix's rows, counted through all the experts, in runs of at most SLAB weights."""
        first, end, step = expert * self.outputs, (expert + 1) * self.outputs, SLAB // self.inputs
        return [slice(start, min(start + step, end)) for start in range(first, end, step)]

    def is_identical(self) -> bool:
        return self.quant.type_id == self.reference.type_id and np.array_equal(
            tensor_bytes(self.quant), tensor_bytes(self.reference)
        )


def packed_rows(tensor: TensorInfo) -> Bytes:
    return tensor_bytes(tensor).reshape(prod(tensor.shape[1:]), -1)


def values(tensor: TensorInfo, rows: slice | NDArray[np.int32]) -> Floats:
    return engine.dequantize(tensor.type_id, packed_rows(tensor)[rows])


def is_quantized(tensor: TensorInfo) -> bool:
    return TYPES[tensor.type_id].block_weights > 1


def pair_tensors(model: Path, reference: Path) -> dict[str, Pair]:
    """Every tensor by name. Reads only headers and vectors, so a mismatch is refused at once."""
    require_same_vocabulary(model, reference)
    ours, theirs = read_tensors(model), read_tensors(reference)
    for path, tensors in ((model, ours), (reference, theirs)):
        for tensor in tensors.values():
            if tensor.type_id not in TYPES:
                raise BadInput(f"{path}: {tensor.name} has the unknown type {tensor.type_id}")
    one, other = (read_header(p).metadata.get("general.architecture") for p in (model, reference))
    difference = f"it is {one}, not {other}" if one != other else _difference(ours, theirs)
    if difference:
        raise BadInput(f"{model} is not a quant of {reference}: {difference}")
    if not any(map(is_quantized, ours.values())):
        raise BadInput(f"{model} has no quantized tensor. Are the model and reference swapped?")
    return {name: Pair(tensor, theirs[name]) for name, tensor in ours.items()}


def _difference(ours: Mapping[str, TensorInfo], theirs: Mapping[str, TensorInfo]) -> str | None:
    if unmatched := ours.keys() ^ theirs.keys():
        return f"only one of them has {min(unmatched)}"
    for name, tensor in ours.items():
        if _squeezed(tensor) != _squeezed(theirs[name]):
            return f"{name} has the shape {tensor.shape}, not {theirs[name].shape}"
    # Quantizing copies norms and biases, and the student stream runs with the reference's.
    for name, tensor in ours.items():
        if len(_squeezed(tensor)) == 1 and not is_quantized(tensor):
            values = dequantize(tensor).ravel(), dequantize(theirs[name]).ravel()
            if not np.allclose(*values, rtol=2**-7, atol=1e-6, equal_nan=True):
                return f"{name}, which quantizing leaves alone, holds other values"
    return None


def _squeezed(tensor: TensorInfo) -> list[int]:
    return [size for size in tensor.shape if size != 1]
