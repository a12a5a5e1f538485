"""Healing against quantizing with an importance matrix: divergence on held-out text, and time.

    python benchmarks/heal.py --dense smol-f16.gguf --experts granite-f16.gguf \\
        --calibration wikipedia.txt code.txt manuals.txt --text heldout/

Both get the same calibration windows. `--work` keeps the baselines and their scores between runs.
"""

import argparse
import hashlib
import json
import os
import re
import resource
import subprocess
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
from quantledger.stages.sample_text import SampleText
from quantledger.stages.worker import thread_settings

HEALING = ("heal-tensors", "transplant")
COST_LIMIT = 2.5
EXPERTS = "_exps"


@dataclass(frozen=True)
class Case:
    model: str
    type: str
    target: float | None = None
    """How many times lower the mean KLD must be."""
    calibration: str = "mixed"
    """Or "first", the first calibration file alone, or "default", text that the model writes."""
    experts_type: str | None = None
    """Only the experts have this type and are healed, and the target is against method scales."""


CASES = {
    "q4_0": Case("dense", "Q4_0", 3),
    "iq4_nl": Case("dense", "IQ4_NL", 2),
    "narrow": Case("dense", "Q4_0", 1.3, calibration="first"),
    "default-text": Case("dense", "Q4_0", calibration="default"),
    "q4_k_m": Case("experts", "Q4_K_M", 1.6),
    "q3_k_m": Case("experts", "Q3_K_M", 1.6),
    "q2_0": Case("experts", "Q8_0", 2, experts_type="Q2_0"),
}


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
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        job = Job(paths, artifacts, output, scratch, threads, checkpoint=scratch / "checkpoint")
        start = time.perf_counter()
        metrics = step.run(job)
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
        settings = step.model_dump(exclude=set(step.relations()), exclude_defaults=True)
        key = hashlib.sha256(repr((settings, step.version, inputs)).encode()).hexdigest()[:16]
        output = self.folder / f"{step.kind}-{key}{step.suffix or ''}"
        record = self.folder / f"{step.kind}-{key}.result"
        if step.kind in HEALING or not record.exists():
            with get_context("spawn").Pool(1) as pool:
                if output.is_file():
                    output.unlink()
                job = (step, self.paths, self.artifacts, output, self.threads)
                record.write_text(json.dumps(vars(pool.apply(run_step, job))))
        if step.suffix is not None:
            self.add(name, output)
        return Result(**json.loads(record.read_text()))

    def divergence(self, candidate, windows):
        """Mean KLD by domain, and over all of them."""
        kld = Kld(
            reference="reference",
            candidates=[candidate],
            text="text",
            windows=windows,
            spacing="even",
        )
        (found,) = self.run("kld", kld)[-1].metrics["candidates"]
        domains = found["domains"] | {"all": found}
        return {name: each["mean_kld"] for name, each in domains.items()}


def stock_divergence(bench, options, candidate):
    """By file, from llama-perplexity, which scores each file's first windows."""
    texts = sorted(options.text.iterdir()) if options.text.is_dir() else [options.text]
    windows, found = max(2, options.windows // len(texts)), {}
    for text in texts:
        key = f"{bench.artifacts['reference'].sha256[:8]}-{digest(text)[:8]}-{windows}"
        base = bench.folder / f"stock-{key}.kld"
        common = [options.llama_perplexity, "-f", text, "-c", 512, "--chunks", windows]
        common += ["-t", bench.threads, "--kl-divergence-base", base]
        if not base.exists():
            output_of(*common, "-m", bench.paths["reference"])
        printed = output_of(*common, "-m", bench.paths[candidate], "--kl-divergence")
        found[text.stem] = float(re.search(r"Mean +KLD: +(\S+)", printed)[1])
    return found | {"all": sum(found.values()) / len(found)}


def output_of(*argv):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def calibration_of(bench, options, case):
    if case.calibration == "default":
        (sampling,) = bench.run("sampled", SampleText(model="reference"))
        print(f"  sampling the text took {sampling.seconds:.1f} s")
        texts = ["sampled"]
    else:
        files = options.calibration[: 1 if case.calibration == "first" else None]
        texts = [bench.add(f"calibration{n}", path) for n, path in enumerate(files)]
    return {"calibration": texts, "tokens": options.tokens, "ctx": options.ctx}


def quantize(bench, name, quant_type, experts_type, settings):
    overrides = [f"{EXPERTS}={experts_type}"] if experts_type else []
    stage = Quantize(model="reference", type=quant_type, tensor_types=overrides, **settings)
    return bench.run(name, stage)


def heal(bench, name, quantizing, **settings):
    healing = bench.run(name, Heal(model="baseline", reference="reference", **settings))
    for clock in ("seconds", "cpu_seconds"):
        ours, theirs = (sum(getattr(s, clock) for s in steps) for steps in (healing, quantizing))
        print(
            f"  {name}: {ours:.1f} {clock}, against {theirs:.1f} for the importance matrix and "
            f"quantizing: {ours / theirs:.2f}x (limit {COST_LIMIT} for dense models)"
        )
    metrics = healing[0].metrics
    print(
        f"  {metrics['replaced']} of {len(metrics['tensors'])} tensors replaced, on "
        f"{metrics['calibration_tokens']} tokens; peak {healing[0].peak_bytes / 2**30:.2f} GiB "
        f"with the mapped files, {metrics['estimated_memory'] / 2**30:.2f} estimated without"
    )


def show(title, theirs, ours, target=None):
    print(f"  against {title}" + (f" (target {target}x)" if target else ""))
    for domain, before in theirs.items():
        after = ours[domain]
        print(f"    {domain:<12} {before:.4f} -> {after:.4f}  {before / after:.2f}x", flush=True)


def compare(bench, options, case):
    bench.add("reference", getattr(options, case.model))
    text = calibration_of(bench, options, case)
    stock = text | {"embedding_type": options.embedding_type}
    quantizing = quantize(bench, "baseline", case.type, case.experts_type, stock)
    scope = {"tensors": EXPERTS} if case.experts_type else {}
    heal(bench, "healed", quantizing, **text, **scope)
    ours = bench.divergence("healed", options.windows)
    if case.experts_type:
        heal(bench, "scales", quantizing, **text, **scope, method="scales")
        show("method scales", bench.divergence("scales", options.windows), ours, case.target)
        quantize(bench, "larger", case.type, "Q2_K", stock)
        show("Q2_K experts", bench.divergence("larger", options.windows), ours)
        return
    show("the importance matrix", bench.divergence("baseline", options.windows), ours, case.target)
    if options.llama_perplexity:
        stock = (stock_divergence(bench, options, name) for name in ("baseline", "healed"))
        show("the importance matrix, by llama-perplexity", *stock, case.target)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dense", type=Path, help="a reference")
    parser.add_argument("--experts", type=Path, help="a reference that is a mixture of experts")
    parser.add_argument("--calibration", type=Path, nargs="+", required=True)
    parser.add_argument("--text", type=Path, required=True, help="a file, or one per domain")
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--embedding-type", help="such as F16; by default the engine's choice")
    parser.add_argument("--tokens", type=int, default=Heal.model_fields["tokens"].default)
    parser.add_argument("--ctx", type=int, default=Heal.model_fields["ctx"].default)
    parser.add_argument("--windows", type=int, default=48, help="of held-out text, 512 tokens each")
    parser.add_argument("--llama-perplexity", type=Path, help="also score with this program")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--work", type=Path)
    options = parser.parse_args()
    options.case = [name for name in options.case if getattr(options, CASES[name].model)]
    if not options.case:
        parser.error("no case has its model: give --dense or --experts")
    return options


def main():
    options = parse_options()
    os.environ.update(thread_settings(options.threads))
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.work or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        bench = Bench(folder, options.threads)
        bench.add("text", options.text)
        for name in options.case:
            print(f"{name}: {getattr(options, CASES[name].model).name}", flush=True)
            compare(bench, options, CASES[name])


if __name__ == "__main__":
    main()
