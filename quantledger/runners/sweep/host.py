"""Puts the machine in a known state: which cores are whose, and what the page cache holds."""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

PLENTY_OF_CORES = 8
_MS_INVALIDATE = 2


@dataclass(frozen=True)
class Placement:
    threads: int
    client_cpu: int | None = None
    engine_cpus: frozenset[int] = frozenset()

    @classmethod
    def choose(cls, threads: int, cores: Mapping[int, str]) -> "Placement":
        """`cores` gives each usable CPU's physical core. The client takes a whole one."""
        count = len(set(cores.values()))
        if count < PLENTY_OF_CORES:
            return cls(threads)
        client = max(cores)
        rest = frozenset(cpu for cpu, core in cores.items() if core != cores[client])
        return cls(min(threads, count - 1), client, rest)

    @contextmanager
    def as_engine(self) -> Iterator[None]:
        """Servers and threads that start meanwhile inherit this."""
        with _confined(self.engine_cpus):
            yield

    @contextmanager
    def as_client(self) -> Iterator[None]:
        with _confined(frozenset(() if self.client_cpu is None else [self.client_cpu])):
            yield


def usable_cores() -> dict[int, str]:
    """Empty where a process cannot be pinned, as on macOS."""
    if sys.platform != "linux":
        return {}
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    paths = {cpu: Path(siblings.format(cpu)) for cpu in os.sched_getaffinity(0)}
    return {cpu: path.read_text() for cpu, path in paths.items() if path.exists()}


@contextmanager
def _confined(cpus: frozenset[int]) -> Iterator[None]:
    if sys.platform != "linux" or not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def warm(paths: Iterable[Path]) -> None:
    buffer = bytearray(1 << 22)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(paths: Iterable[Path]) -> None:
    """Pages that another program has mapped stay."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # only clean pages can be dropped
            if sys.platform == "linux":
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            elif path.stat().st_size:
                _invalidate(file.fileno())


def _invalidate(descriptor: int) -> None:
    """macOS has no fadvise, but drops the pages of a shared map that is invalidated."""
    import numpy as np

    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as pages:
        address = ctypes.c_void_p(np.frombuffer(pages, np.uint8).ctypes.data)
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.msync(address, ctypes.c_size_t(len(pages)), _MS_INVALIDATE):
            raise OSError(ctypes.get_errno(), "The page cache cannot be emptied")
