"""What the benchmarks share. Each is a `function` stage of bench.toml that returns its figures."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from quantledger.errors import StageFailed
from quantledger.stages.worker import thread_settings

QUANTLEDGER = Path(sys.executable).with_name("quantledger")
_SET_FOR_A_STAGE = {*thread_settings(1), "PYDANTIC_DISABLE_PLUGINS"}
_SECONDS_BETWEEN_SAMPLES = 0.02


def benchmark(measure: Callable[..., dict]) -> Callable[..., dict]:
    """Run it in an empty folder, and write its figures to the stage's output too."""

    def stage(output: Path, **given: object) -> dict:
        # The others are inputs only so that a change to them makes the figures stale.
        used = {name: value for name, value in given.items() if not name.startswith("_")}
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            figures = measure(**used)
        output.write_text(json.dumps(figures, indent=2) + "\n")
        return figures

    return stage


@dataclass(frozen=True)
class Ran:
    seconds: float
    cpu_seconds: float
    printed: str


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def run(*argv: object, status: int = 0, env: dict[str, str] | None = None) -> Ran:
    """A whole command, start-up included, in the environment that a user would give it."""
    ambient = {name: text for name, text in os.environ.items() if name not in _SET_FOR_A_STAGE}
    words = list(map(str, argv))
    start, cpu = time.perf_counter(), _children_cpu()
    done = subprocess.run(
        words, env=ambient | (env or {}), stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    if done.returncode != status:
        ending = done.stdout[-1000:] + done.stderr[-1000:]
        raise StageFailed(f"{' '.join(words)} exited with {done.returncode}:\n{ending}")
    return Ran(seconds, _children_cpu() - cpu, done.stdout)


def run_sampled(*argv: object, status: int = 0) -> dict[str, float]:
    """Its seconds, and the most bytes that all of its processes had resident together."""
    with _sampling() as samples:
        seconds = run(*argv, status=status).seconds
    return {"seconds": seconds, "memory": max(samples, default=0)}


def warm(*paths: Path) -> None:
    """Bring files into the page cache, which the system may have emptied since the last run."""
    chunk = bytearray(1 << 20)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(chunk):
                pass


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@contextmanager
def _sampling() -> Iterator[list[int]]:
    samples: list[int] = []
    ended = threading.Event()

    def sample() -> None:
        while not ended.wait(_SECONDS_BETWEEN_SAMPLES):
            # Finding the processes costs far more than reading them.
            if len(samples) % 5 == 0:
                tree = psutil.Process().children(recursive=True)
            samples.append(sum(map(_resident, tree)))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        ended.set()
        sampler.join()


def _resident(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0
