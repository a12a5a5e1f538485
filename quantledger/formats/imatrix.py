"""Importance matrices, in both formats of llama-imatrix: GGUF, and the older one (.dat)."""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from quantledger.errors import BadInput
from quantledger.formats.files import too_large
from quantledger.formats.gguf_data import dequantize
from quantledger.formats.gguf_header import MAX_TENSORS, is_gguf, mapped, read_header
from quantledger.formats.gguf_metadata import MAX_NAME_BYTES

MAX_BYTES = 8 << 30
_KEYS = gguf.Keys.IMatrix
_SUMS, _COUNTS = ".in_sum2", ".counts"


@dataclass
class Activations:
    """What one weight was multiplied by. A dense weight counts as one expert."""

    squares: NDArray[np.floating]
    """(experts, columns), summed over tokens."""
    counts: NDArray[np.floating]
    """(experts, 1): how many tokens."""

    def importance(self) -> NDArray[np.float32]:
        """The mean squares, flat. All columns of an expert that saw no token count alike."""
        squares, counts = self.squares.astype(np.float32), self.counts.astype(np.float32)
        mean: NDArray[np.float32] = np.ones_like(squares)
        np.divide(squares, counts, out=mean, where=counts > 0)
        return mean.ravel()


@dataclass(frozen=True)
class ImportanceMatrix:
    weights: dict[str, Activations]
    windows: int
    """0 if the file does not say."""


def write_imatrix(path: Path, matrix: ImportanceMatrix, window_length: int) -> None:
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.kv_data[0].clear()  # an importance matrix has no architecture
    writer.add_type(gguf.GGUFType.IMATRIX)
    # llama-quantize requires a name here. File names stay out, so that they change no digest.
    writer.add_array(_KEYS.DATASETS, ["calibration"])
    writer.add_uint32(_KEYS.CHUNK_COUNT, matrix.windows)
    writer.add_uint32(_KEYS.CHUNK_SIZE, window_length)
    for name, seen in sorted(matrix.weights.items()):
        writer.add_tensor(name + _SUMS, seen.squares.astype(np.float32))
        writer.add_tensor(name + _COUNTS, seen.counts.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_imatrix(path: Path) -> ImportanceMatrix:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise too_large(str(path), MAX_BYTES, "an importance matrix")
    try:
        matrix = _read_gguf(path) if is_gguf(path) else _read_dat(path)
    except ValueError:
        raise BadInput(f"{path} is not an importance matrix, or is cut short") from None
    if not matrix.weights:
        raise BadInput(f"{path} is not an importance matrix: it holds no activations")
    for name, seen in matrix.weights.items():
        if not all((np.isfinite(v) & (v >= 0)).all() for v in (seen.squares, seen.counts)):
            raise BadInput(f"{path} holds a negative or non-finite importance for {name}")
    return matrix


def _read_gguf(path: Path) -> ImportanceMatrix:
    header = read_header(path)
    weights = {}
    for key, sums in header.tensors.items():
        if key.endswith(_SUMS):
            name = key.removesuffix(_SUMS)
            if name + _COUNTS not in header.tensors:
                raise BadInput(f"{path} holds sums for {name}, but no counts")
            counts = dequantize(header.tensors[name + _COUNTS]).reshape(-1, 1)
            weights[name] = Activations(dequantize(sums).reshape(len(counts), -1), counts)
    windows = header.metadata.get(_KEYS.CHUNK_COUNT)
    return ImportanceMatrix(weights, windows if isinstance(windows, int) else 0)


def _read_dat(path: Path) -> ImportanceMatrix:
    """A count; for each weight its name, calls, and mean squares times calls; maybe the windows."""
    with mapped(path) as data:

        def take(size: int, most: int = MAX_BYTES) -> bytes:
            if not 0 < size <= min(most, len(data) - data.tell()):
                raise ValueError(size)
            return data.read(size)

        def number() -> int:
            return int.from_bytes(take(4), "little", signed=True)

        weights = {}
        if (count := number()) > MAX_TENSORS:
            raise BadInput(
                f"{path} is not an importance matrix, or has more than the limit of"
                f" {MAX_TENSORS:,} tensors"
            )
        for _ in range(count):
            name, calls = take(number(), MAX_NAME_BYTES).decode(), number()
            squares = np.frombuffer(take(4 * number()), "<f4")
            weights[name] = Activations(squares[None], np.full((1, 1), max(calls, 1), np.float32))
        return ImportanceMatrix(weights, max(number(), 0) if data.tell() < len(data) else 0)
