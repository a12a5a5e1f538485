"""A Hugging Face model folder: its JSON files, and where each safetensors tensor lies."""

from collections.abc import Iterable
from math import prod
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt, RootModel

from quantledger.errors import BadInput
from quantledger.formats.files import read_whole, too_large
from quantledger.formats.ggml_types import BF16, F16, F32, tensor_size
from quantledger.formats.gguf_header import TensorInfo, mapped
from quantledger.formats.strict_json import MAX_BYTES, parse_within_limits
from quantledger.schemas.base import ByName
from quantledger.schemas.explain import validated_file

MAX_DIMENSIONS = 8
_FLOAT_TYPES = {"BF16": BF16, "F16": F16, "F32": F32}
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"

Parsed = TypeVar("Parsed", bound=BaseModel)


class Unsupported(BadInput):
    """The model is sound, but uses something that the built-in converter does not cover."""


class _Index(BaseModel):
    weight_map: ByName[str]


class _Stored(BaseModel):
    dtype: str
    shape: list[NonNegativeInt] = Field(max_length=MAX_DIMENSIONS)
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


class _Table(RootModel[ByName[_Stored]]):
    pass


def _json_object(path: Path, data: bytes) -> dict[str, Any]:
    document = parse_within_limits(data, str(path))
    if not isinstance(document, dict):
        raise BadInput(f"{path} does not hold a JSON object")
    return document


class HubFolder:
    """Gives only the files in `names`, so that nothing is read that was not hashed."""

    def __init__(self, path: Path, names: Iterable[str] | None = None) -> None:
        self.path = path
        if names is None:
            names = (str(file.relative_to(path)) for file in path.rglob("*") if file.is_file())
        self.names = sorted(names)

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def file(self, name: str) -> Path:
        if name not in self:
            raise BadInput(f"{self.path} has no {name}")
        return self.path / name

    def json(self, name: str) -> dict[str, Any]:
        return _json_object(self.file(name), read_whole(self.file(name), MAX_BYTES, "JSON"))

    def parse(self, name: str, model: type[Parsed]) -> Parsed:
        return validated_file(model, self.json(name), self.file(name))

    def tensors(self) -> dict[str, TensorInfo]:
        """Shapes are in ggml's order, as for any TensorInfo."""
        if _SINGLE in self:
            return _read_safetensors(self.file(_SINGLE))
        if _INDEX not in self:
            raise Unsupported(f"{self.path} has neither {_SINGLE} nor {_INDEX}")
        homes = self.parse(_INDEX, _Index).weight_map
        shards = {name: _read_safetensors(self.file(name)) for name in sorted(set(homes.values()))}
        tensors = {}
        for name, shard in homes.items():
            if name not in shards[shard]:
                raise BadInput(f"{self.file(shard)} lacks {name!r}, which {_INDEX} puts there")
            tensors[name] = shards[shard][name]
        for shard, held in shards.items():
            if unlisted := held.keys() - homes.keys():
                raise BadInput(f"{self.file(shard)} holds {min(unlisted)!r}, which {_INDEX} omits")
        return tensors


def _read_safetensors(path: Path) -> dict[str, TensorInfo]:
    # The safetensors package gives no offsets, and reads BF16 only into PyTorch or JAX.
    with mapped(path, MAX_BYTES) as data:
        start, file_size = 8 + int.from_bytes(data[:8], "little"), path.stat().st_size
        if data[8:9] != b"{":
            raise BadInput(f"{path} is not a safetensors file; was it cloned without Git LFS?")
        if start > MAX_BYTES:
            raise too_large(f"The header of {path}", MAX_BYTES, "JSON")
        if start > file_size:
            raise BadInput(f"{path} is truncated: it ends inside its header")
        table = _json_object(path, data[8:start])
    table.pop("__metadata__", None)
    tensors = {}
    for name, stored in validated_file(_Table, table, path).root.items():
        if stored.dtype not in _FLOAT_TYPES:
            raise Unsupported(f"{path}: {name!r} is {stored.dtype}, not BF16, F16 or F32")
        type_id, shape = _FLOAT_TYPES[stored.dtype], tuple(reversed(stored.shape))
        begin, end = stored.data_offsets
        if end - begin != tensor_size(type_id, shape):
            raise BadInput(f"{path}: {name!r} has {end - begin} bytes for {prod(shape)} values")
        if start + end > file_size:
            raise BadInput(f"{path} is truncated: it ends before the end of {name!r}")
        tensors[name] = TensorInfo(name, shape, type_id, path, start + begin, end - begin)
    return tensors
