"""Finds a tree's processes where no subreaper gathers them: on macOS, or if the guardian died.

A process belongs to the tree if it is in the guardian's session, if its parent belongs, or if it
inherited the tree's mark in its environment. Members are remembered by pid and start time.
"""

import os
from contextlib import suppress

import psutil

from .tree import Processes


class MarkedProcesses(Processes):
    def __init__(self, guardian: int, mark: str) -> None:
        self._guardian = guardian
        self._mark = mark
        self._born = 0.0
        with suppress(psutil.Error):
            self._born = psutil.Process(guardian).create_time()
        self._listed: set[int] = set()
        self._members: dict[int, psutil.Process] = {}

    def members(self) -> list[psutil.Process]:
        self._members = {pid: known for pid, known in self._members.items() if known.is_running()}
        listed = set(psutil.pids())
        new = []
        for pid in listed - self._listed - {self._guardian}:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                new.append((process.create_time(), pid, process))
        self._listed = listed
        for started, pid, process in sorted(new):  # parents before their children
            with suppress(psutil.Error, OSError):
                if started >= self._born and self._belongs(process):
                    self._members[pid] = process
        return list(self._members.values())

    def kill(self) -> list[int]:
        self._listed = set()
        left = []
        for process in self.members():
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    left.append(process.pid)
                    process.kill()  # psutil compares the start time first
        return left

    def _belongs(self, process: psutil.Process) -> bool:
        return (
            process.ppid() in self._members
            or os.getsid(process.pid) == self._guardian
            or self._mark in process.environ()
        )
