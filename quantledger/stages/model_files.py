"""The files of a model: its shards, and side files under its name plus a suffix."""

import shutil
from pathlib import Path, PurePosixPath

from quantledger.errors import BadInput
from quantledger.formats.gguf_header import shard_paths
from quantledger.schemas.artifact import Artifact
from quantledger.stages.base import Job


def shard_digests(job: Job, model: str) -> dict[Path, str]:
    """In order. Unlike the digest of the whole model, they do not depend on its name."""
    path = job.paths[model]
    known = {file.name: file.sha256 for file in job.artifacts[model].files(path.name)}
    shards = shard_paths(path)
    # A plan may give one shard alone as plain data, which is how `equivalent` reads `measured`.
    if any(shard.name not in known for shard in shards):
        raise BadInput(f"{path} is a split model, so it cannot be given with `shards = false`")
    return {shard: known[shard.name] for shard in shards}


def side_digests(model: Artifact) -> dict[str, str]:
    """By suffix."""
    name = PurePosixPath(model.path).name
    return {
        member.name.removeprefix(name): member.sha256
        for member in model.members
        if model.layout == "group" and member.name.startswith(name) and member.name != name
    }


def copy_side_files(job: Job, model: str) -> None:
    for suffix in side_digests(job.artifacts[model]):
        shutil.copyfile(f"{job.paths[model]}{suffix}", f"{job.output}{suffix}")
