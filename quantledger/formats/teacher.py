"""Distillation data: a manifest of splits, and safetensors shards of top-k log-probabilities."""

from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError
from safetensors import SafetensorError, safe_open

from quantledger.errors import BadInput
from quantledger.formats.strict_json import read_json
from quantledger.schemas.artifact import RelativePath
from quantledger.schemas.base import ByName, Many, Sha256, bare_digest
from quantledger.schemas.explain import explain

TOP, RESIDUAL = "top_lp", "resid"
_VALUES_AT_ONCE = 1 << 20
_DENIALS = ("", "false", "no", "0", "none", "null")


class Shard(BaseModel):
    file: RelativePath = Field(validation_alias=AliasChoices("file", "path"))
    sha256: Annotated[Sha256, BeforeValidator(bare_digest)]


def _files(split: object) -> object:
    return split.get("files", split) if isinstance(split, dict) else split


class Manifest(BaseModel):
    splits: ByName[Annotated[Many[Shard], BeforeValidator(_files)]]


def read_teacher_manifest(path: Path) -> tuple[Manifest, list[bool]]:
    """With what each of its synthetic flags says."""
    document = read_json(path)
    try:
        return Manifest.model_validate(document), list(synthetic_flags(document))
    except ValidationError as error:
        raise BadInput(f"{path} is not a manifest of splits: {explain(error, Manifest)}") from None


def synthetic_flags(value: Any) -> Iterator[bool]:
    """Of every key, at any depth, that has the word in it. Anything but a denial counts."""
    if isinstance(value, list):
        for item in value:
            yield from synthetic_flags(item)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if "synthetic" in key.lower() and item is not None:
                yield bool(item) and str(item).strip().lower() not in _DENIALS
            yield from synthetic_flags(item)


class ShardFile:
    """`top_lp` is (..., k), and `resid` has one value for each of its rows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with safe_open(path, "numpy") as file:
                self.metadata: dict[str, str] = file.metadata() or {}
                top, residual = (self._shape(file, name) for name in (TOP, RESIDUAL))
        except SafetensorError as error:
            raise BadInput(f"{path} is not a whole safetensors file: {error}") from None
        if len(top) < 2 or not top[-1] or residual not in (top[:-1], [*top[:-1], 1]):
            raise BadInput(
                f"{path}: {TOP} has the shape {top} and {RESIDUAL} has {residual}, "
                "not [..., k] and [...]"
            )
        self._top = top

    def _shape(self, file: Any, name: str) -> list[int]:
        if name not in file.keys():  # noqa: SIM118, as it is no mapping
            raise BadInput(f"{self.path} holds no tensor {name}")
        tensor = file.get_slice(name)
        if tensor.get_dtype() not in ("F16", "F32", "F64"):
            raise BadInput(f"{self.path}: {name} is {tensor.get_dtype()}, not F16, F32 or F64")
        return list(tensor.get_shape())

    def rows(self) -> Iterator[tuple[NDArray[np.float64], NDArray[np.float64]]]:
        """As (rows, k) and (rows,), a few at a time."""
        length, each = self._top[0], prod(self._top[1:])
        at_once = max(_VALUES_AT_ONCE // max(each, 1), 1)
        for start in range(0, length if each else 0, at_once):
            part = slice(start, min(start + at_once, length))
            # Mapped anew each time, so that pages which have been read do not stay resident.
            with safe_open(self.path, "numpy") as file:
                top, residual = (file.get_slice(name)[part] for name in (TOP, RESIDUAL))
            yield (
                top.reshape(-1, self._top[-1]).astype(np.float64),
                residual.ravel().astype(np.float64),
            )
