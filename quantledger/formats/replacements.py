"""Replacement files: a few tensors in a GGUF that is bound to the digest of the model they fit."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from quantledger.formats.ggml_types import tensor_size, type_name
from quantledger.formats.gguf_header import DEFAULT_ALIGNMENT
from quantledger.formats.gguf_layout import lay_out
from quantledger.formats.gguf_metadata import encode_value

if TYPE_CHECKING:
    from numpy.typing import NDArray

BASE_KEY = "quantledger.base.sha256"


class _Added(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_id: int
    size: int


class ReplacementWriter:
    """The file appears when the `with` block ends, and only if it ends without an error."""

    def __init__(self, path: Path, base_sha256: str) -> None:
        self._path = path
        self._metadata = {
            "general.type": encode_value("replacements"),
            BASE_KEY: encode_value(base_sha256),
        }
        self._added: dict[str, _Added] = {}

    def __enter__(self) -> Self:
        # The header comes first in the file, but is known only after the last tensor.
        self._spool = tempfile.TemporaryFile(dir=self._path.parent)
        return self

    def add(
        self, name: str, type_id: int, shape: Sequence[int], data: "bytes | NDArray[Any]"
    ) -> None:
        """`shape` is in ggml's order, and `data` is the packed tensor, C-contiguous."""
        view = memoryview(data) if isinstance(data, bytes) else data.data
        size, given = tensor_size(type_id, shape), view.nbytes
        if given != size:
            raise ValueError(f"{name} takes {size} bytes as {type_name(type_id)}, not {given}")
        if name in self._added:
            raise ValueError(f"{name} was added twice")
        self._spool.write(view)
        self._spool.write(bytes(-size % DEFAULT_ALIGNMENT))
        self._added[name] = _Added(name, tuple(shape), type_id, size)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._spool:
            if error_type is None:
                self._spool.seek(0)
                with self._path.open("wb") as file:
                    file.write(lay_out(self._metadata, list(self._added.values())).header)
                    shutil.copyfileobj(self._spool, file)
