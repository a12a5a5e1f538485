"""Safetensors files with a typed description, written and read some rows at a time."""

import json
import shutil
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from quantledger.errors import BadInput, StageFailed

Description = TypeVar("Description", bound=BaseModel)
Layout = tuple[DTypeLike, tuple[int, ...]]

_DESCRIPTION_KEY = "quantledger"
_TYPE_LETTERS = {"f": "F", "i": "I", "u": "U"}


def require_room(path: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(path.parent).free):
        raise StageFailed(
            f"{path.name} needs {size / 1e6:,.1f} MB, but the disk of {path.parent} "
            f"has {free / 1e6:,.1f} MB free"
        )


class ArrayWriter:
    """Lays out the whole file first, so that a lack of disk space shows before the work is done."""

    def __init__(self, path: Path, description: BaseModel, layouts: Mapping[str, Layout]) -> None:
        table: dict[str, object] = {
            "__metadata__": {_DESCRIPTION_KEY: description.model_dump_json()}
        }
        self._types = {name: np.dtype(dtype) for name, (dtype, _) in layouts.items()}
        self._unwritten: dict[str, range] = {}
        end = 0
        for name, (_, shape) in layouts.items():
            dtype = self._types[name]
            start, end = end, end + prod(shape) * dtype.itemsize
            code = (
                "BOOL" if dtype.kind == "b" else f"{_TYPE_LETTERS[dtype.kind]}{8 * dtype.itemsize}"
            )
            table[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
            self._unwritten[name] = range(start, end)
        header = json.dumps(table).encode()
        header += b" " * (-len(header) % 8)
        self._data_start = 8 + len(header)
        require_room(path, self._data_start + end)
        self._file = path.open("wb")
        self._file.write(len(header).to_bytes(8, "little") + header)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._file.close()
        if error is None and (short := [name for name, room in self._unwritten.items() if room]):
            raise ValueError(f"{', '.join(short)} was not written to its end")

    def append(self, name: str, rows: NDArray[Any]) -> None:
        data, room = np.ascontiguousarray(rows, self._types[name]), self._unwritten[name]
        if data.nbytes > len(room):
            raise ValueError(f"{name} has no room for {data.shape} more")
        self._file.seek(self._data_start + room.start)
        self._file.write(data.data)
        self._unwritten[name] = room[data.nbytes :]


def write_arrays(path: Path, description: BaseModel, arrays: Mapping[str, NDArray[Any]]) -> None:
    layouts = {name: (array.dtype, array.shape) for name, array in arrays.items()}
    with ArrayWriter(path, description, layouts) as writer:
        for name, array in arrays.items():
            writer.append(name, array)


class ArrayFile(Generic[Description]):
    def __init__(self, path: Path, model: type[Description], holds: str) -> None:
        self.path = path
        try:
            with safe_open(path, "numpy") as file:
                self.description = model.model_validate_json(
                    (file.metadata() or {}).get(_DESCRIPTION_KEY, "")
                )
        except (OSError, SafetensorError, ValidationError) as error:
            raise BadInput(f"{path} is not a whole file of {holds}") from error

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        # Mapped anew each time, so that pages which have been read do not stay resident.
        with safe_open(self.path, "numpy") as file:
            values: NDArray[Any] = file.get_slice(name)[rows]
        return values
