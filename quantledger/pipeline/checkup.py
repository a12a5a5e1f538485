"""What this installation and this machine offer, and how to get what they lack."""

import os
import platform
import shlex
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal

from huggingface_hub.constants import HF_HUB_CACHE

from quantledger import __version__
from quantledger.errors import StageFailed
from quantledger.ledger.environment import describe_hardware
from quantledger.pipeline.machine import ask_engine
from quantledger.reports.text import size
from quantledger.runners.watchdog import default_limits, wait_for_headroom
from quantledger.runners.watchdog.guardian.system import Host
from quantledger.schemas.base import Model
from quantledger.schemas.engine import EngineBuild
from quantledger.schemas.resources import Limits

ROOMY_BYTES = 2 << 30
"""Enough for the demo's download, models and reference logits."""

_PIP = f"{shlex.quote(sys.executable)} -m pip install"
_GET_LLAMA_CPP = "brew install llama.cpp, or: conda install -c conda-forge llama.cpp"
_PROGRAMS = {
    "git": ("to tie records and locks to a commit", "Install git with your package manager."),
    "llama-server": ("to sweep it", _GET_LLAMA_CPP),
    "llama-quantize": ("as an outside engine", _GET_LLAMA_CPP),
    "llama-imatrix": ("as an outside engine", _GET_LLAMA_CPP),
    "llama-perplexity": ("as an outside engine", _GET_LLAMA_CPP),
    "ollama": ("to sweep it", "brew install ollama, or: conda install -c conda-forge ollama"),
}


class Condition(Model):
    name: str
    state: Literal["ok", "lacking", "broken"]
    """What is lacking rules out some work. What is broken makes work fail that should not."""
    found: str
    fix: str | None = None


def examine(folder: Path) -> list[Condition]:
    """`folder` is where the work would be done."""
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    return [
        Condition(name="quantledger", state="ok", found=f"{__version__}, on {system}"),
        Condition(name="hardware", state="ok", found=describe_hardware()),
        *_engine(),
        _memory(),
        _disk("disk", folder, "Work in another folder."),
        _disk("hub cache", Path(HF_HUB_CACHE), "Set HF_HOME to another folder."),
        _cluster(),
        *(_program(name, use, fix) for name, (use, fix) in _PROGRAMS.items()),
    ]


def _version(distribution: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=distribution)), None)


def _engine() -> Iterator[Condition]:
    if _version("llama-cpp-python") is None:
        yield Condition(
            name="engine",
            state="lacking",
            found="Not installed. It is needed to quantize, heal and measure, but not to check.",
            fix=f"{_PIP} 'quantledger[engine]'",
        )
        compiler = os.environ.get("CXX", "c++")
        get = "xcode-select --install" if sys.platform == "darwin" else "Install g++ or clang."
        yield _program(compiler, "to compile the engine", get)
        return
    try:
        build = EngineBuild.model_validate_json(ask_engine())
    except StageFailed as error:
        yield Condition(name="engine", state="broken", found=str(error), fix=_rebuild())
        return
    yield Condition(name="engine", state="ok", found=f"{build.name} {build.version}")
    yield _backend(build)
    yield Condition(name="build flags", state="ok", found=build.build_flags)


def _rebuild() -> str:
    pinned = f"llama-cpp-python=={metadata.version('llama-cpp-python')}"
    return f"{_PIP} --force-reinstall --no-deps --no-cache-dir {pinned}"


def _backend(build: EngineBuild) -> Condition:
    fix = None
    if build.backend == "CPU" and sys.platform == "darwin":
        fix = f"On Apple silicon, with an arm64 Python: {_rebuild()}"
    elif build.backend == "CPU" and shutil.which("nvidia-smi"):
        fix = f"CMAKE_ARGS=-DGGML_CUDA=on {_rebuild()}"
    found = "CPU alone, though there seems to be a GPU." if fix else build.backend
    return Condition(name="back end", state="lacking" if fix else "ok", found=found, fix=fix)


def _memory() -> Condition:
    host, most = Host(), default_limits(Limits()).max_memory or 0
    found = (
        f"{size(host.available())} available of {size(host.total)}."
        f" By default, a stage may hold {size(most)}."
    )
    if wait_for_headroom(Limits(), seconds=0):
        return Condition(name="memory", state="ok", found=found)
    fix = "Close other programs: the watchdog would stop any stage now."
    return Condition(name="memory", state="broken", found=found, fix=fix)


def _disk(name: str, folder: Path, elsewhere: str) -> Condition:
    folder = folder.absolute()
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        found = f"Nothing can be written in {nearest}."
        return Condition(name=name, state="broken", found=found, fix=elsewhere)
    free = shutil.disk_usage(nearest).free
    found = f"{size(free)} free in {folder}"
    if free >= ROOMY_BYTES:
        return Condition(name=name, state="ok", found=found)
    fix = f"Free some space, as with `quantledger gc`. Or: {elsewhere}"
    return Condition(name=name, state="lacking", found=found, fix=fix)


def _cluster() -> Condition:
    if version := _version("distributed"):
        return Condition(name="cluster", state="ok", found=f"Dask distributed {version}")
    return Condition(
        name="cluster",
        state="lacking",
        found="Not installed. It is needed only for `run --cluster`.",
        fix=f"{_PIP} 'quantledger[cluster]'",
    )


def _program(name: str, use: str, fix: str) -> Condition:
    if path := shutil.which(name):
        return Condition(name=name, state="ok", found=path)
    found = f"Not in PATH. It is needed only {use}."
    return Condition(name=name, state="lacking", found=found, fix=fix)
