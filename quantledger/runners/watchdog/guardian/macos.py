"""The macOS probes: `vm_stat`, the pressure level and `proc_pid_rusage`."""

import ctypes
import os
import re
import struct
import subprocess

import psutil

from .marked import MarkedProcesses
from .tree import Memory, Reaper

PRESSURE_CRITICAL = 4
RUSAGE_INFO_V4 = 4
# struct rusage_info_v4 is a 16-byte UUID and 35 counters. We want the 7th, 8th and 29th:
# ri_resident_size, ri_phys_footprint and ri_lifetime_max_phys_footprint.
RUSAGE = struct.Struct("=16x 48x QQ 160x Q 48x")


def parse_swap_outs(vm_stat: str) -> int:
    """In bytes. psutil's `sout` will not do: on macOS it counts page-outs, which are not swap."""
    found = re.search(r"page size of (\d+) bytes.*^Swapouts:\s+(\d+)", vm_stat, re.S | re.M)
    if not found:
        raise ValueError(f"vm_stat gave no page size or no Swapouts: {vm_stat!r}")
    return int(found[1]) * int(found[2])


class Kernel:
    """The calls that exist only on macOS."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)

    def vm_stat(self) -> str:
        return subprocess.check_output(["/usr/bin/vm_stat"], stdin=subprocess.DEVNULL, text=True)

    def pressure_level(self) -> int:
        level = ctypes.c_int(0)
        size = ctypes.c_size_t(ctypes.sizeof(level))
        name = b"kern.memorystatus_vm_pressure_level"
        self._libc.sysctlbyname(
            name, ctypes.byref(level), ctypes.byref(size), None, ctypes.c_size_t(0)
        )
        return level.value

    def rusage(self, pid: int) -> bytes:
        """All zeros if the process is gone."""
        info = ctypes.create_string_buffer(RUSAGE.size)
        self._libc.proc_pid_rusage(pid, RUSAGE_INFO_V4, info)
        return info.raw


class Host:
    def __init__(self) -> None:
        self._kernel = Kernel()
        self.total: int = psutil.virtual_memory().total

    def available(self) -> int:
        return psutil.virtual_memory().available

    def swapped_out(self) -> int:
        """Bytes since the machine started."""
        return parse_swap_outs(self._kernel.vm_stat())

    def critical(self) -> bool:
        return self._kernel.pressure_level() == PRESSURE_CRITICAL


class Tree(MarkedProcesses):
    def __init__(self, mark: str) -> None:
        super().__init__(os.getpid(), mark)
        self._kernel = Kernel()
        self._peak = Memory()

    def prepare_child(self) -> None:
        """macOS has no signal for the death of a parent."""

    def follow(self, reaper: Reaper) -> None:
        self._reaper = reaper

    def measure(self, limit: int) -> Memory:
        pids = {process.pid for process in self.members()}
        if self._reaper.exit_status is None:
            pids.add(self._reaper.child)  # it tells its peak until it is reaped
        memory = Memory()
        for pid in pids:
            resident, footprint, peak = RUSAGE.unpack(self._kernel.rusage(pid))
            # Metal buffers are in the footprint alone, and mapped weights in the resident size.
            memory.own += footprint
            memory.resident += resident
            memory.mapped += max(resident - footprint, 0)
            self._peak.own = max(self._peak.own, peak)
        memory.pinned = memory.own + memory.mapped  # Metal wires mapped weights
        return memory

    def unseen_peak(self, seen: Memory) -> Memory:
        """What the kernel's high-water marks say of a peak that fell between two readings."""
        self._peak.resident = self._reaper.max_rss
        return self._peak

    def kill(self) -> list[int]:
        left = super().kill()
        return left or [self._reaper.child] * self._reaper.reap()
