"""Runs one step in this process, for tests of what a stage computes."""

import hashlib
import tempfile
from pathlib import Path

from quantledger.schemas.artifact import Artifact
from quantledger.stages.base import Job


def run_step(stage, output, **paths):
    """Return the stage's metrics. Each keyword gives the path of a name in its config."""
    paths = {name: Path(path) for name, path in paths.items()}
    artifacts = {
        name: Artifact(
            path=path.name,
            sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
            size=path.stat().st_size,
        )
        for name, path in paths.items()
        if path.is_file()
    }
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(paths, artifacts, Path(output), Path(scratch), 2, lambda done, total: None)
        return stage.run(job)
