"""Times `transplant` against hashing and copying the same model, and times reading its header.

    python benchmarks/transplant.py MODEL.gguf [--tensors REGEX]

The model is its own donor, so the output must equal it. Each time is the best of three.
"""

import argparse
import filecmp
import hashlib
import os
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

from quantledger.formats.gguf_header import read_header
from quantledger.schemas.artifact import Artifact
from quantledger.stages.base import Job
from quantledger.stages.transplant import Transplant


def best_seconds(work, output):
    times = []
    for _ in range(3):
        output.unlink(missing_ok=True)
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def sha256(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--tensors", default="ffn_down")
    arguments = parser.parse_args()
    model = arguments.model
    artifact = Artifact(path=model.name, sha256=sha256(model), size=model.stat().st_size)
    stage = Transplant(base="model", donor="model", tensors=arguments.tensors)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "out.gguf"
        paths, artifacts = {"model": model}, {"model": artifact}
        job = Job(paths, artifacts, output, Path(folder), os.cpu_count(), lambda done, total: None)
        header = best_seconds(lambda: read_header(model), output)
        hashing = best_seconds(lambda: sha256(model), output)
        copying = best_seconds(lambda: shutil.copyfile(model, output), output)
        transplanting = best_seconds(lambda: stage.run(job), output)
        equal = filecmp.cmp(model, output, shallow=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    print(f"{artifact.size / 1e6:,.0f} MB: hash {hashing:.2f} s, copy {copying:.2f} s")
    print(
        f"transplant {transplanting:.2f} s, {transplanting / max(hashing, copying):.2f}x the "
        f"slower of those, in {peak / 1e6:.0f} MB; the output equals the model: {equal}"
    )
    print(f"header {header * 1000:.1f} ms")
    return 0 if equal else 1


if __name__ == "__main__":
    sys.exit(main())
