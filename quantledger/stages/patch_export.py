"""patch-export: the small file from which `patch-apply` rebuilds a result out of its base."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from quantledger.formats.gguf_diff import diff_tensors
from quantledger.formats.gguf_header import joined, read_model, read_shards
from quantledger.formats.patch import write_patch
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Model
from quantledger.stages.base import Job, Stage
from quantledger.stages.model_files import shard_digests


class PatchExportMetrics(Model):
    changed: int
    added: int
    removed: int
    identical: int
    size: int
    result_size: int


class PatchExport(Stage):
    kind = "patch-export"
    version = 1
    suffix = ".gguf"

    base: Annotated[str, Relation.WEIGHTS]
    result: Annotated[str, Relation.WEIGHTS]

    def check(self, paths: Mapping[str, Path]) -> None:
        for name in paths.keys() & {self.base, self.result}:
            read_model(paths[name])

    def run(self, job: Job) -> PatchExportMetrics:
        digests = shard_digests(job, self.base) | shard_digests(job, self.result)
        base, result = (read_shards(job.paths[name]) for name in (self.base, self.result))
        diff = diff_tensors(joined(base).tensors, joined(result).tensors, job.threads, job.progress)
        job.hashed(job.output, write_patch(job.output, base, result, digests, diff, job.threads))
        return PatchExportMetrics(
            changed=len(diff.changed),
            added=len(diff.added),
            removed=len(diff.removed),
            identical=len(diff.identical),
            size=job.output.stat().st_size,
            result_size=sum(shard.path.stat().st_size for shard in result),
        )


KIND = PatchExport
