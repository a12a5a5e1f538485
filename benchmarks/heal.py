"""Healing against quantizing with an importance matrix: divergence on held-out text, and time.

    python benchmarks/heal.py model-f16.gguf --type Q4_0 IQ4_NL \\
        --calibration prose.txt code.txt --text heldout/

Both get the same calibration windows. `--work` keeps the baselines and their scores between runs.
"""

import argparse
import hashlib
import json
import os
import resource
import tempfile
import time
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

from quantledger.schemas.artifact import Artifact
from quantledger.stages.base import Job
from quantledger.stages.heal import Heal
from quantledger.stages.kld import Kld
from quantledger.stages.quantize import Quantize

HEALING = ("heal-tensors", "transplant")


@dataclass
class Result:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    metrics: dict


def digest(path):
    if path.is_dir():
        return hashlib.sha256("".join(map(digest, sorted(path.iterdir()))).encode()).hexdigest()
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def run_step(step, paths, artifacts, output, threads):
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        metrics = step.run(Job(paths, artifacts, output, Path(scratch), threads, lambda *_: None))
        seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    in_bytes = peak if os.uname().sysname == "Darwin" else peak * 1024
    return Result(seconds, time.process_time(), in_bytes, metrics.model_dump(mode="json"))


class Bench:
    """Runs each step in a new process, so that its time includes its imports and compiling."""

    def __init__(self, folder, threads):
        self.folder, self.threads = folder, threads
        self.paths, self.artifacts = {}, {}

    def calibration(self, name):
        return []

    def add(self, name, path):
        self.paths[name] = path
        self.artifacts[name] = Artifact(path=name, sha256=digest(path), size=path.stat().st_size)
        return name

    def run(self, name, stage):
        return [self._step(*each) for each in stage.steps(name, self).items()]

    def _step(self, name, step):
        inputs = [self.artifacts[link.source].sha256 for link in step.links().values()]
        key = hashlib.sha256(repr((step, step.version, inputs)).encode()).hexdigest()[:16]
        output = self.folder / f"{step.kind}-{key}{step.suffix or ''}"
        record = self.folder / f"{step.kind}-{key}.result"
        if step.kind in HEALING or not record.exists():
            output.unlink(missing_ok=True)
            with get_context("spawn").Pool(1) as pool:
                job = (step, self.paths, self.artifacts, output, self.threads)
                record.write_text(json.dumps(vars(pool.apply(run_step, job))))
        if step.suffix:
            self.add(name, output)
        return Result(**json.loads(record.read_text()))


def compare(bench, options, quant_type, calibration):
    text = {"calibration": calibration, "tokens": options.tokens, "ctx": options.ctx}
    stock = Quantize(model="reference", type=quant_type, tensor_types=options.tensor_type, **text)
    quantizing = sum(step.seconds for step in bench.run("baseline", stock))
    heal = Heal(
        model="baseline",
        reference="reference",
        method=options.method,
        tensors=options.tensors,
        **text,
    )
    solving, transplanting = bench.run("healed", heal)
    healing = solving.seconds + transplanting.seconds
    print(
        f"{quant_type}: importance matrix and quantizing {quantizing:.1f} s, "
        f"healing {healing:.1f} s ({healing / quantizing:.2f}x), "
        f"with {solving.cpu_seconds:.0f} s of CPU in the solving step; "
        f"{solving.metrics['replaced']} of {len(solving.metrics['tensors'])} tensors replaced; "
        f"peak {solving.peak_bytes / 2**30:.2f} GiB with the mapped files, "
        f"{solving.metrics['estimated_memory'] / 2**30:.2f} estimated without",
        flush=True,
    )
    kld = Kld(
        reference="reference",
        candidates=["baseline", "healed"],
        text="text",
        windows=options.windows,
        spacing="even",
    )
    baseline, healed = bench.run("kld", kld)[-1].metrics["candidates"]
    rows = {name: (each, healed["domains"][name]) for name, each in baseline["domains"].items()}
    for name, figures in (rows | {"all": (baseline, healed)}).items():
        before, after = (each["mean_kld"] for each in figures)
        print(f"  {name:<16} mean KLD {before:.4f} -> {after:.4f}  {before / after:.2f}x lower")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("reference", type=Path)
    parser.add_argument("--calibration", type=Path, nargs="+", required=True)
    parser.add_argument("--text", type=Path, required=True, help="a file, or one per domain")
    parser.add_argument("--type", nargs="+", default=["Q4_0"])
    parser.add_argument("--tensor-type", nargs="+", default=[], metavar="PATTERN=TYPE")
    parser.add_argument("--tensors", nargs="+", default=[".*"])
    parser.add_argument("--method", default="full")
    parser.add_argument("--tokens", type=int, default=Heal.model_fields["tokens"].default)
    parser.add_argument("--ctx", type=int, default=Heal.model_fields["ctx"].default)
    parser.add_argument("--windows", type=int, default=48, help="of held-out text, 512 tokens each")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--work", type=Path)
    options = parser.parse_args()
    os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")

    with tempfile.TemporaryDirectory() as temporary:
        folder = options.work or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        bench = Bench(folder, options.threads)
        bench.add("reference", options.reference)
        bench.add("text", options.text)
        texts = [bench.add(f"calibration{n}", path) for n, path in enumerate(options.calibration)]
        for quant_type in options.type:
            compare(bench, options, quant_type, texts)


if __name__ == "__main__":
    main()
