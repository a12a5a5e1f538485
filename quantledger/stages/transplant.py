"""transplant: a copy of a model in which the tensors within a declared scope come from a donor."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from quantledger.errors import BadInput, Refused
from quantledger.formats.ggml_types import TYPES, tensor_size, type_name
from quantledger.formats.gguf_copy import Excerpt, write_proven_copy
from quantledger.formats.gguf_header import (
    Header,
    TensorInfo,
    is_gguf,
    joined,
    read_model,
    read_shards,
)
from quantledger.formats.replacements import BASE_KEY
from quantledger.formats.tensor_list import read_tensor_list
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Model
from quantledger.schemas.patterns import Patterns, matching
from quantledger.stages.base import Job, Stage
from quantledger.stages.model_files import copy_side_files

DonorKind = Literal["model", "replacements", "tensor-list"]


class TransplantMetrics(Model):
    donor: DonorKind
    replaced: int
    replaced_bytes: int
    retyped: dict[str, int]
    """How many tensors changed type, by "OLD -> NEW"."""
    untouched: int
    """Each was read back from the output and has the bytes that it has in the base."""
    untouched_in_scope: int
    """Those of them that the scope covers and the donor lacks."""


class Transplant(Stage):
    kind: ClassVar[str] = "transplant"
    version: ClassVar[int] = 2
    suffix: ClassVar[str | None] = ".gguf"

    base: Annotated[str, Relation.WEIGHTS]
    donor: Annotated[str, Relation.WEIGHTS]
    tensors: Patterns
    """The scope: regular expressions, each searched for anywhere in a tensor's name."""

    def sides_from(self) -> str:
        return self.base

    def check(self, paths: Mapping[str, Path]) -> None:
        if self.base in paths:
            self._read_base(paths[self.base])

    def run(self, job: Job) -> TransplantMetrics:
        base, donor = self._read_base(job.paths[self.base]), job.paths[self.donor]
        kind, offered = _read_donor(donor, base, job.artifacts[self.base].sha256)
        scope = matching(self.tensors, [*base.tensors, *offered])
        if kind != "model" and (outside := [name for name in offered if name not in scope]):
            raise Refused(
                f"{donor} holds {outside[0]!r}, which is outside the scope {self.tensors} "
                f"({len(outside)} of its {len(offered)} tensors are)"
            )
        chosen = {name: tensor for name, tensor in offered.items() if name in scope}
        if not chosen:
            raise BadInput(f"no tensor of {donor} matches the scope {self.tensors}")
        retyped: dict[str, int] = {}
        for name, new in chosen.items():
            old = _counterpart(base, name, donor)
            if new.shape != old.shape:
                raise BadInput(
                    f"{name!r} has the shape {list(new.shape)} in {donor} "
                    f"and {list(old.shape)} in {base.path}"
                )
            if new.type_id != old.type_id:
                change = f"{type_name(old.type_id)} -> {type_name(new.type_id)}"
                retyped[change] = retyped.get(change, 0) + 1

        tensors = [Excerpt.whole(tensor) for tensor in (base.tensors | chosen).values()]
        try:
            sha256 = write_proven_copy(
                job.output,
                base.metadata.encoded,
                tensors,
                job.threads,
                job.progress,
                base.alignment,
            )
        except BaseException:
            job.output.unlink(missing_ok=True)
            raise
        job.hashed(job.output, sha256)
        copy_side_files(job, self.base)

        untouched = [name for name in base.tensors if name not in chosen]
        return TransplantMetrics(
            donor=kind,
            replaced=len(chosen),
            replaced_bytes=sum(tensor.size for tensor in chosen.values()),
            retyped=retyped,
            untouched=len(untouched),
            untouched_in_scope=len(scope.intersection(untouched)),
        )

    def _read_base(self, path: Path) -> Header:
        base = read_model(path)
        if not matching(self.tensors, base.tensors):
            raise BadInput(f"no tensor of {path} matches the scope {self.tensors}")
        return base


def _read_donor(
    path: Path, base: Header, base_sha256: str
) -> tuple[DonorKind, dict[str, TensorInfo]]:
    if not is_gguf(path):
        return "tensor-list", _listed_tensors(path, base)
    shards = read_shards(path)
    tensors = joined(shards).tensors
    if any(shard.alignment > base.alignment for shard in shards) and any(
        tensor.type_id not in TYPES for tensor in tensors.values()
    ):
        raise BadInput(
            f"{path} has tensors of unknown type and a wider alignment than {base.path}, "
            "so their padding cannot be told from their data"
        )
    bound_to = shards[0].metadata.get(BASE_KEY)
    if bound_to is None:
        return "model", tensors
    if bound_to != base_sha256:
        raise Refused(
            f"{path} was made for another base\n"
            f"    made for  sha256:{bound_to}\n"
            f"    given     sha256:{base_sha256}  {base.path}"
        )
    return "replacements", tensors


def _listed_tensors(path: Path, base: Header) -> dict[str, TensorInfo]:
    """The list has no shapes, so each size must be what the base's shape takes in that type."""
    tensors = {}
    for name, (type_id, offset, size) in read_tensor_list(path).items():
        shape = _counterpart(base, name, path).shape
        described = f"{path}: {name!r} cannot have the shape {list(shape)} that the base gives it"
        if type_id not in TYPES:
            raise BadInput(f"{path}: {name!r} has the unknown type {type_id}")
        try:
            expected = tensor_size(type_id, shape)
        except ValueError as error:
            raise BadInput(f"{described}: {error}") from None
        if size != expected:
            raise BadInput(
                f"{described}: as {type_name(type_id)} that takes {expected:,} bytes, not {size:,}"
            )
        tensors[name] = TensorInfo(name, shape, type_id, path, offset, size)
    return tensors


def _counterpart(base: Header, name: str, donor: Path) -> TensorInfo:
    if name not in base.tensors:
        raise BadInput(f"{donor} holds {name!r}, and {base.path} has no such tensor to replace")
    return base.tensors[name]


KIND = Transplant
