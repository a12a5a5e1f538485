"""Takes readings, holds them against the limits, and decides when the next is due."""

from __future__ import annotations

import time

from .tree import Memory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .messages import Breach, Ceilings, LimitName
    from .system import Host, Tree

NEAR_SECONDS = 0.06
FAR_SECONDS = 0.2
GROWING_SECONDS = 0.005
GROWTH_BYTES = 2 << 20
# Readings come as often as it takes to see memory that goes this fast reach a limit.
FASTEST_BYTES_PER_SECOND = 16 << 30
HOST_SECONDS = 0.5
SWAP_SECONDS = 1.0
TIMELINE_POINTS = 32

Point = tuple[float, int, int, int]


class Timeline:
    """Spans of equal length that double as the run goes on. Each keeps its worst readings."""

    def __init__(self) -> None:
        self._span = 0.25
        self._points: dict[int, Point] = {}

    def add(self, point: Point) -> None:
        while point[0] >= self._span * TIMELINE_POINTS:
            self._span *= 2
            points, self._points = self._points, {}
            for earlier in points.values():
                self.add(earlier)
        seconds, own, mapped, available = point
        index = int(seconds / self._span)
        old = self._points.get(index, point)
        self._points[index] = seconds, max(own, old[1]), max(mapped, old[2]), min(available, old[3])

    def moments(self) -> list[dict[str, float]]:
        return [
            {"seconds": round(seconds, 3), "memory": own, "mapped": mapped, "available": available}
            for seconds, own, mapped, available in self._points.values()
        ]


class Monitor:
    """Made just before the child starts, so that it knows the machine without it."""

    def __init__(self, host: Host, tree: Tree, ceilings: Ceilings) -> None:
        self._host, self._tree, self._ceilings = host, tree, ceilings
        self._available = self._available_before = host.available()
        self._critical = self._critical_before = host.critical()
        self._swapped, self._swapped_before = 0, host.swapped_out()
        self._host_due, self._swap_due = NEAR_SECONDS, SWAP_SECONDS
        self._peak = Memory()
        self._growing = False
        self._room = 0
        self._timeline = Timeline()
        self._began = time.monotonic()
        self._seconds = 0.0

    def check(self) -> Breach | None:
        self._seconds = time.monotonic() - self._began
        self._read_host()
        memory = self._tree.measure(self._ceilings["max_memory"])
        self._growing = (
            max(memory.own - self._peak.own, memory.mapped - self._peak.mapped) > GROWTH_BYTES
        )
        self._room = min(
            self._ceilings["max_memory"] - memory.own,
            self._available - self._ceilings["min_available"],
        )
        self._raise_peak(memory)
        self._timeline.add((self._seconds, memory.own, memory.mapped, self._available))
        return self._judge(memory)

    def pause(self) -> float:
        """Short at first, for the sake of short-lived children, and while memory is climbing."""
        calm = min(max(self._room / FASTEST_BYTES_PER_SECOND, NEAR_SECONDS), FAR_SECONDS)
        pause = GROWING_SECONDS if self._growing else min(0.002 + self._seconds / 5, calm)
        return max(min(pause, self._ceilings["timeout"] - self._seconds), 0)

    def usage(self, cpu_seconds: float) -> dict[str, object]:
        """Once the tree has ended."""
        self._raise_peak(self._tree.unseen_peak(self._peak))
        return {
            "wall_seconds": round(self._seconds, 6),
            "cpu_seconds": round(cpu_seconds, 6),
            "peak_memory": self._peak.own,
            "peak_mapped": self._peak.mapped,
            "peak_resident": self._peak.resident,
            "swapped_out": self._host.swapped_out() - self._swapped_before,
            "timeline": self._timeline.moments(),
        }

    def _read_host(self) -> None:
        if self._seconds >= self._host_due:
            self._available, self._critical = self._host.available(), self._host.critical()
            room = self._available - self._ceilings["min_available"]
            self._host_due = self._seconds + min(room / FASTEST_BYTES_PER_SECOND, HOST_SECONDS)
        if self._seconds >= self._swap_due:
            self._swapped = self._host.swapped_out() - self._swapped_before
            self._swap_due = self._seconds + SWAP_SECONDS

    def _raise_peak(self, memory: Memory) -> None:
        self._peak.own = max(self._peak.own, memory.own)
        self._peak.mapped = max(self._peak.mapped, memory.mapped)
        self._peak.resident = max(self._peak.resident, memory.resident)

    def _judge(self, memory: Memory) -> Breach | None:
        ceilings = self._ceilings
        floor = ceilings["min_available"]
        short = floor > 0 and (self._available < floor or self._critical)
        readings: list[tuple[LimitName, float, bool]] = [
            ("max_memory", memory.own, memory.own > ceilings["max_memory"]),
            ("min_available", self._available, short),
            ("max_swap_out", self._swapped, self._swapped > ceilings["max_swap_out"]),
            ("timeout", self._seconds, self._seconds >= ceilings["timeout"]),
        ]
        for limit, measured, crossed in readings:
            if crossed:
                of_the_machine = limit in ("min_available", "max_swap_out")
                return {
                    "limit": limit,
                    "measured": measured,
                    "allowed": ceilings[limit],
                    "outside": of_the_machine and self._pressure_is_outside(memory),
                }
        return None

    def _pressure_is_outside(self, memory: Memory) -> bool:
        """There was no room to begin with, or the tree holds less than half of what went."""
        room = self._available_before - self._ceilings["min_available"]
        taken = self._available_before - self._available + self._swapped
        return room < 0 or self._critical_before or memory.pinned < max(room, taken) / 2
