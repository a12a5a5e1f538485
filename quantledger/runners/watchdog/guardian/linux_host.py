"""How much memory a Linux machine, or the container that we are in, has left."""

import os

from .procfs import PAGE_BYTES, read, total


class Cgroup:
    """One enclosing control group that has a memory limit."""

    def __init__(self, folder: str, limit: int, version: int) -> None:
        self.limit = limit
        self._stat = f"{folder}/memory.stat"
        self._usage = f"{folder}/memory.{'current' if version == 2 else 'usage_in_bytes'}"
        self._prefix = b"" if version == 2 else b"total_"

    def available(self) -> int:
        # Active file pages count too, as in MemAvailable: weights in use are active, and the
        # kernel evicts them before it kills anything.
        names = (self._prefix + b"inactive_file ", self._prefix + b"active_file ")
        used = int(read(self._usage) or 0) - total(read(self._stat), *names)
        return max(self.limit - used, 0)


class Host:
    def __init__(self, root: str = "") -> None:
        self._proc = f"{root}/proc"
        physical = total(read(f"{self._proc}/meminfo"), b"MemTotal:") << 10
        self._cgroups = [group for group in _enclosing_cgroups(root) if group.limit < physical]
        self.total = min([physical, *(group.limit for group in self._cgroups)])

    def available(self) -> int:
        machine = total(read(f"{self._proc}/meminfo"), b"MemAvailable:") << 10
        return min([machine, *(group.available() for group in self._cgroups)])

    def swapped_out(self) -> int:
        """Bytes since the machine started."""
        return total(read(f"{self._proc}/vmstat"), b"pswpout ") * PAGE_BYTES

    def critical(self) -> bool:
        """Linux has no pressure level: available memory says it all."""
        return False


def _enclosing_cgroups(root: str) -> list[Cgroup]:
    paths = {}
    for line in os.fsdecode(read(f"{root}/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = path
        elif "memory" in controllers.split(","):
            paths["cgroup"] = path
    groups = []
    for line in os.fsdecode(read(f"{root}/proc/self/mountinfo")).split("\n"):
        mount, _, filesystem = line.partition(" - ")
        kind = filesystem.partition(" ")[0]
        if kind not in paths or (kind == "cgroup" and "memory" not in filesystem):
            continue
        version, name = (2, "max") if kind == "cgroup2" else (1, "limit_in_bytes")
        # A container's mount may show only the part of the hierarchy from its own group down.
        top, mount_point = mount.split(" ")[3:5]
        steps = [step for step in paths[kind].removeprefix(top).split("/") if step]
        for depth in range(len(steps) + 1):
            folder = "/".join([root + mount_point, *steps[:depth]])
            limit = read(f"{folder}/memory.{name}").strip()
            if limit.isdigit():
                groups.append(Cgroup(folder, int(limit), version))
    return groups
