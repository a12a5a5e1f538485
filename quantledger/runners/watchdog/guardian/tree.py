"""What following a process tree comes to on any platform."""

import os
import time

SIGKILL = 9
# Freeing tens of gigabytes takes seconds; a process stuck in a driver may never go.
PATIENCE_SECONDS = 20.0


class Memory:
    """One reading of a tree, in bytes."""

    def __init__(self) -> None:
        self.own = 0
        self.mapped = 0
        self.resident = 0
        self.pinned = 0
        """As much as the tree may be keeping from other programs."""


class Processes:
    def kill(self) -> list[int]:
        """Send SIGKILL to every member, and return those that were still there."""
        raise NotImplementedError

    def end(self) -> list[int]:
        """Kill until none is left, since one may fork meanwhile. Returns any that will not die."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        pause = 0.001
        while (left := self.kill()) and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(pause * 1.5, 0.05)
        return left


class Reaper:
    """Collects the guardian's dead children, and the kernel's account of what they used."""

    def __init__(self, child: int) -> None:
        self.child = child
        self.exit_status: int | None = None
        self.cpu_seconds = 0.0
        self.max_rss = 0
        self.faults = 0

    def reap(self) -> bool:
        """True if any child is still running."""
        while True:
            try:
                pid, status, used = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self.child and self.exit_status is None:
                self.exit_status = os.waitstatus_to_exitcode(status)
            self.cpu_seconds += used.ru_utime + used.ru_stime
            self.max_rss = max(self.max_rss, used.ru_maxrss)
            self.faults += used.ru_minflt + used.ru_majflt
