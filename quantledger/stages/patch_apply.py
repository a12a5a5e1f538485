"""patch-apply: rebuilds a patch's result, bit for bit, from the one base that it was made for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from quantledger.errors import BadInput, Refused
from quantledger.formats.gguf_header import shard_names
from quantledger.formats.patch import read_patch
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Model
from quantledger.stages.base import Job, Stage
from quantledger.stages.model_files import shard_digests


class PatchApplyMetrics(Model):
    tensors: int
    """That came from the patch."""
    shards: int


class PatchApply(Stage):
    kind = "patch-apply"
    version = 1
    suffix = ".gguf"

    base: Annotated[str, Relation.WEIGHTS]
    patch: Annotated[str, Relation.WEIGHTS]

    def check(self, paths: Mapping[str, Path]) -> None:
        if self.patch in paths:
            read_patch(paths[self.patch])

    def run(self, job: Job) -> PatchApplyMetrics:
        patch, base = read_patch(job.paths[self.patch]), shard_digests(job, self.base)
        if list(base.values()) != patch.base:
            lines = [f"    made for  sha256:{digest}" for digest in patch.base]
            lines += [f"    given     sha256:{digest}  {path}" for path, digest in base.items()]
            raise Refused("\n".join([f"{patch.header.path} was made for another base", *lines]))
        count, names = len(patch.result), shard_names(job.output.name)
        if len(names) != count:
            ending = f"-00001-of-{count:05}.gguf"
            rule = f"must end in {ending}" if count > 1 else "cannot be that of a shard"
            raise BadInput(
                f"{patch.header.path} gives {count} file{'s' * (count > 1)}, "
                f"so the name of the output {rule}"
            )
        outputs = [job.output.with_name(name) for name in names]
        patch.apply(list(base), outputs, job.threads, job.progress)
        for output, sha256 in zip(outputs, patch.result, strict=True):
            job.hashed(output, sha256)
        return PatchApplyMetrics(tensors=len(patch.header.tensors), shards=count)


KIND = PatchApply
