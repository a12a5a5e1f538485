"""Follows a process tree on Linux.

The guardian is a subreaper: an orphan becomes its child, whatever group or session it has moved
to. So the tree is exactly the guardian's descendants, and it is gone when no child is left.
"""

import ctypes
import os
import time

from .procfs import PAGE_BYTES, read, total
from .tree import SIGKILL, Memory, Processes, Reaper

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
PF_FORKNOEXEC = 0x40
HUGE_PAGE_BYTES = PAGE_BYTES * (PAGE_BYTES // 8)
NEWBORN_FAULTS = 64
RESCAN_SECONDS = 1.0


class Stat:
    def __init__(self, pid: int) -> None:
        # The name, in brackets, may itself hold spaces and brackets.
        fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split() or [b"0"] * 20
        self.parent = int(fields[1])
        self.forked = bool(int(fields[6]) & PF_FORKNOEXEC)
        self.faults = int(fields[7])
        self.started = int(fields[19])


class Tree(Processes):
    def __init__(self, mark: str) -> None:
        self._prctl = ctypes.CDLL(None).prctl
        self._prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        self._huge_faults_before = _huge_faults()
        self._members: dict[int, int] = {}  # pid -> start time
        self._listed: set[str] = set()
        self._newest_pid = b""
        self._scanned_at = time.monotonic()
        self._sharers: set[int] = set()
        self._counted_twice = 0
        self._recount_at = 0.0

    def prepare_child(self) -> None:
        """Between fork and exec. A last resort, should both guardian and quantledger be killed."""
        self._prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(SIGKILL))

    def follow(self, reaper: Reaper) -> None:
        self._reaper = reaper

    def measure(self, limit: int) -> Memory:
        newest_pid, now = read("/proc/loadavg").rpartition(b" ")[2], time.monotonic()
        if newest_pid != self._newest_pid or now > self._scanned_at + RESCAN_SECONDS:
            self._newest_pid, self._scanned_at = newest_pid, now
            self._scan()
        memory, sharers = Memory(), set()
        for pid, started in list(self._members.items()):
            stat = Stat(pid)
            if stat.started != started:
                del self._members[pid]
                continue
            copied = stat.forked and stat.parent in self._members
            if copied and stat.faults < NEWBORN_FAULTS:
                continue  # between vfork and exec, it shows all of its parent's memory
            status = read(f"/proc/{pid}/status")
            shared = total(status, b"RssShmem:") << 10
            private = total(status, b"RssAnon:") << 10
            mapped = total(status, b"RssFile:") << 10
            memory.own += private + shared + (total(status, b"VmSwap:") << 10)
            memory.mapped += mapped
            memory.resident += private + shared + mapped
            if stat.forked or shared:
                sharers.add(pid)
            if copied:
                sharers.add(stat.parent)
        over = memory.own - self._counted_twice > limit
        if sharers != self._sharers or over or now > self._recount_at:
            self._recount(sharers)
        memory.own = memory.pinned = max(memory.own - self._counted_twice, 0)
        memory.resident = max(memory.resident - self._counted_twice, 0)
        return memory

    def unseen_peak(self, seen: Memory) -> Memory:
        """What the kernel's high-water mark says of a peak that fell between two readings."""
        peak = Memory()
        peak.resident = self._reaper.max_rss << 10
        # The mark includes mapped files. Own memory arrives a page to a fault, and files many.
        huge_faults = _huge_faults() - self._huge_faults_before
        faulted_in = self._reaper.faults * PAGE_BYTES + huge_faults * HUGE_PAGE_BYTES
        peak.own = min(peak.resident - seen.mapped, faulted_in)
        peak.mapped = peak.resident - max(peak.own, seen.own)
        return peak

    def kill(self) -> list[int]:
        if not self._reaper.reap():
            return []
        self._listed = set()
        self._scan()
        for pid, started in list(self._members.items()):
            if Stat(pid).started != started:
                del self._members[pid]
                continue
            try:
                os.kill(pid, SIGKILL)
            except (ProcessLookupError, PermissionError):
                continue
        # A child exists, even if it forked and moved on faster than the scan.
        return list(self._members) or [self._reaper.child]

    def _scan(self) -> None:
        """Look at each process once, when it is first listed."""
        listed = set(os.listdir("/proc"))  # noqa: PTH208
        new = {int(name): Stat(int(name)) for name in listed - self._listed if name.isdigit()}
        self._listed = listed
        children: dict[int, list[int]] = {}
        for pid, stat in new.items():
            if stat.parent and str(stat.parent) in listed and new.get(stat.parent, stat).started:
                children.setdefault(stat.parent, []).append(pid)
            elif stat.parent:
                self._listed.discard(str(pid))  # its parent has just died: look again next time
        parents = [os.getpid()]
        parents += [
            pid
            for pid in children.keys() & self._members.keys()
            if Stat(pid).started == self._members[pid]
        ]
        while parents:
            for pid in children.pop(parents.pop(), []):
                self._members[pid] = new[pid].started
                parents.append(pid)

    def _recount(self, sharers: set[int]) -> None:
        """Find the bytes that forked workers and users of shared memory each show as their own."""
        began = time.monotonic()
        self._sharers, self._counted_twice = sharers, 0
        for pid in sharers if len(sharers) > 1 else ():
            rollup = read(f"/proc/{pid}/smaps_rollup")
            if share := total(rollup, b"Pss_Anon:", b"Pss_Shmem:"):
                shown = total(rollup, b"Anonymous:")
                shown += total(read(f"/proc/{pid}/status"), b"RssShmem:")
                self._counted_twice += max(shown - share, 0) << 10
        # The kernel walks every page for this, so it gets a fixed small share of the time.
        self._recount_at = began + 300 * (time.monotonic() - began)


def _huge_faults() -> int:
    return total(read("/proc/vmstat"), b"thp_fault_alloc ")
