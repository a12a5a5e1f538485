"""Describes this machine for a record."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path

import psutil

from quantledger import __version__
from quantledger.ledger.redact import Redactor
from quantledger.schemas.environment import Environment, Git, Identity

_PACKAGES = ("gguf", "llama-cpp-python", "llvmlite", "numba", "numpy", "safetensors", "scipy")
_TUNING_PREFIXES = ("OMP_", "OPENBLAS_", "MKL_", "VECLIB_", "NUMBA_", "CUDA_VISIBLE_DEVICES")


def default_threads() -> int:
    """One per physical core that this process may use."""
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(os.sched_getaffinity(0))) if sys.platform == "linux" else cores


def describe_hardware() -> str:
    gib = round(psutil.virtual_memory().total / 2**30)
    return f"{_cpu_name()}, {default_threads()} cores, {gib} GiB"


def capture(
    root: Path, identity: Identity, engine_libraries: Mapping[str, str], threads: int
) -> Environment:
    tuning = {name: text for name, text in os.environ.items() if name.startswith(_TUNING_PREFIXES)}
    return Environment(
        identity=identity,
        os=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu=_cpu_name(),
        cores=os.cpu_count() or 1,
        memory=psutil.virtual_memory().total,
        threads=threads,
        python=platform.python_version(),
        packages=_packages(),
        engine_libraries=dict(engine_libraries),
        variables=Redactor(root).value(tuning),
        git=_git(root),
    )


@cache
def _cpu_name() -> str:
    if sys.platform == "darwin":
        name = _output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"])
    else:
        found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        name = found[1] if found else ""
    return name.strip() or platform.machine()


@cache
def _packages() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    versions = {name: package.version for name, package in found.items() if package}
    return versions | {"quantledger": __version__}


def _git(root: Path) -> Git | None:
    status = ["status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    lines = _output(["git", "--no-optional-locks", "-C", str(root), *status]).splitlines()
    commit = re.fullmatch(r"# branch\.oid (\w+)", lines[0]) if lines else None
    if commit is None:
        return None
    return Git(commit=commit[1], dirty=any(not line.startswith("#") for line in lines))


def _output(argv: list[str]) -> str:
    try:
        return subprocess.run(argv, capture_output=True, text=True, errors="replace").stdout
    except OSError:
        return ""
