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
    """Every number is -1 for a process that is gone."""

    def __init__(self, pid: int) -> None:
        # The name, in brackets, may itself hold spaces and brackets.
        fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split() or [b"-1"] * 22
        self.parent = int(fields[1])
        self.forked = bool(int(fields[6]) & PF_FORKNOEXEC)
        self.faults = int(fields[7])
        self.started = int(fields[19])
        self.activity = fields[7], fields[9], fields[21]
        """Faults and resident pages. While these stand still, so does its memory."""


class Sharing:
    """Forked workers and users of shared memory each show the same pages as their own.

    The kernel walks every page to tell their true shares, so we ask only when it matters.
    """

    def __init__(self) -> None:
        self._pids: set[int] = set()
        self._excess = 0
        self._trusted_up_to = 0.0
        self._trusted_until = 0.0

    def counted_twice(self, shown: dict[int, int], own: int, limit: int) -> int:
        """`shown` is what each sharer adds to `own`, the plain sum over the tree."""
        if len(shown) < 2:
            return 0
        began = time.monotonic()
        grown = own - self._excess > min(limit, self._trusted_up_to)
        if grown or shown.keys() != self._pids or began > self._trusted_until:
            shares = {
                pid: total(read(f"/proc/{pid}/smaps_rollup"), b"Pss_Anon:", b"Pss_Shmem:") << 10
                for pid in shown
            }
            # One that has left meanwhile has passed its share on to those read after it.
            stayed = [pid for pid in shown if total(read(f"/proc/{pid}/status"), b"RssAnon:")]
            self._excess = sum(shown.values()) - sum(shares[pid] or shown[pid] for pid in stayed)
            self._pids = set(shown)
            self._trusted_up_to = 1.1 * (own - self._excess)
            self._trusted_until = began + 300 * (time.monotonic() - began)
        return self._excess


class Tree(Processes):
    def __init__(self, mark: str) -> None:
        self._prctl = ctypes.CDLL(None).prctl
        self._prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        self._huge_faults_before = huge_faults()
        self._members: dict[int, int] = {}  # pid -> start time
        self._strangers: set[int] = set()
        self._newest_pid = b""
        self._scanned_at = time.monotonic()
        self._sharing = Sharing()
        self._activity: dict[int, object] = {}
        self._memory = Memory()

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
        stats = {pid: stat for pid in list(self._members) if (stat := self._member(pid))}
        activity: dict[int, object] = {pid: stat.activity for pid, stat in stats.items()}
        if activity != self._activity:
            self._activity, self._memory = activity, self._add_up(stats, limit)
        return self._memory

    def _add_up(self, stats: dict[int, Stat], limit: int) -> Memory:
        memory, shown, sharers = Memory(), {}, set()
        for pid, stat in stats.items():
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
            if private:
                shown[pid] = private + shared
            if stat.forked or shared:
                sharers.add(pid)
            if copied:
                sharers.add(stat.parent)
        twice = self._sharing.counted_twice(
            {pid: shown[pid] for pid in sharers & shown.keys()}, memory.own, limit
        )
        memory.own = memory.pinned = max(memory.own - twice, 0)
        memory.resident = max(memory.resident - twice, 0)
        return memory

    def unseen_peak(self, seen: Memory) -> Memory:
        """What the kernel's high-water mark says of a peak that fell between two readings."""
        peak = Memory()
        peak.resident = self._reaper.max_rss << 10
        # The mark includes mapped files. Own memory arrives a page to a fault, and files many.
        huge = huge_faults() - self._huge_faults_before
        faulted_in = self._reaper.faults * PAGE_BYTES + huge * HUGE_PAGE_BYTES
        peak.own = min(peak.resident - seen.mapped, faulted_in)
        peak.mapped = peak.resident - max(peak.own, seen.own)
        return peak

    def kill(self) -> list[int]:
        if not self._reaper.reap():
            return []
        self._scan()
        for pid in list(self._members):
            try:
                if self._member(pid):
                    os.kill(pid, SIGKILL)
            except (ProcessLookupError, PermissionError):
                continue
        if not self._members:
            # A child exists all the same: it forked and moved on, or took over a stranger's pid.
            self._strangers.clear()
        return list(self._members) or [self._reaper.child]

    def _scan(self) -> None:
        """Class each new process by its parent. If that has just died, the next scan will tell."""
        listed = {int(name) for name in os.listdir("/proc") if name.isdigit()}  # noqa: PTH208
        self._strangers &= listed
        new = {pid: Stat(pid) for pid in listed - self._strangers - self._members.keys()}
        for pid, stat in sorted(new.items(), key=lambda item: (item[1].started, item[0])):
            if stat.parent == os.getpid() or self._member(stat.parent):
                self._members[pid] = stat.started
            elif stat.parent == 0 or stat.parent in self._strangers:
                self._strangers.add(pid)

    def _member(self, pid: int) -> Stat | None:
        """None unless the pid is still the process that joined the tree."""
        if pid in self._members:
            if (stat := Stat(pid)).started == self._members[pid]:
                return stat
            del self._members[pid]
        return None


def huge_faults() -> int:
    return total(read("/proc/vmstat"), b"thp_fault_alloc ")
