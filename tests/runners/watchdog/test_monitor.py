"""Pressure that a test must not really cause, played by a scripted machine."""

from types import SimpleNamespace

import pytest

from quantledger.runners.watchdog import limits
from quantledger.runners.watchdog.guardian import monitor
from quantledger.runners.watchdog.guardian.tree import Memory
from quantledger.runners.watchdog.limits import GIB, ceilings, explain
from quantledger.schemas.resources import Limits

LIMITS = Limits(max_memory=20 * GIB, min_available=GIB, max_swap_out=2 * GIB)


class Machine:
    """Stands for the host, the tree and the clock."""

    total = 24 * GIB

    def __init__(self):
        self.free, self.swapped, self.alarm, self.own, self.now = 16 * GIB, 50 * GIB, False, 0, 0

    def available(self):
        return self.free

    def swapped_out(self):
        return self.swapped

    def critical(self):
        return self.alarm

    def measure(self, limit):
        memory = Memory()
        memory.own = memory.pinned = memory.resident = self.own
        return memory

    def unseen_peak(self, seen):
        return Memory()


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(monitor, "time", SimpleNamespace(monotonic=lambda: machine.now))
    return machine


def start(machine, given=LIMITS):
    watching = monitor.Monitor(machine, machine, ceilings(given))
    assert watching.check() is None
    return watching


@pytest.mark.parametrize(
    ("own", "free", "swapped", "alarm", "limit", "outside", "words"),
    [
        (15, 0.5, 0, False, "min_available", False, "512.0 MiB, under the limit of 1.0 GiB"),
        (3, 0.5, 0, False, "min_available", True, "came from other programs"),
        (14, 2, 0, True, "min_available", False, "critical memory pressure, with 2.0 GiB"),
        (17, 2, 3, False, "max_swap_out", False, "3.0 GiB, over the limit of 2.0 GiB"),
        (1, 15, 3, False, "max_swap_out", True, "came from other programs"),
    ],
)
def test_pressure_trips_and_is_laid_at_the_right_door(
    machine, own, free, swapped, alarm, limit, outside, words
):
    watching = start(machine)
    machine.now, machine.own, machine.free, machine.alarm = 5, own * GIB, int(free * GIB), alarm
    machine.swapped += swapped * GIB
    trip = explain(watching.check())
    assert (trip.limit, trip.outside) == (limit, outside)
    assert words in trip.reason


def test_swap_outs_under_the_limit_are_recorded(machine):
    watching = start(machine)
    machine.now, machine.swapped = 5, machine.swapped + 4096
    assert watching.check() is None
    assert watching.usage(0)["swapped_out"] == 4096


def test_a_floor_of_zero_turns_the_pressure_check_off(machine):
    machine.free, machine.alarm = 0, True
    assert start(machine, LIMITS.model_copy(update={"min_available": 0})).check() is None


def test_a_days_timeline_is_short_and_keeps_a_spike(machine):
    watching = start(machine)
    for machine.now in range(10, 86_400, 10):
        machine.own, machine.free = (9 * GIB, 7 * GIB) if machine.now == 30_000 else (GIB, 15 * GIB)
        watching.check()
    timeline = watching.usage(0)["timeline"]
    seconds = [moment["seconds"] for moment in timeline]
    assert 16 <= len(timeline) <= 32 and seconds == sorted(seconds) and seconds[-1] == machine.now
    (spike,) = [moment for moment in timeline if moment["memory"] > GIB]
    assert (spike["memory"], spike["available"]) == (9 * GIB, 7 * GIB)
    assert 30_000 <= spike["seconds"] < 30_000 + 86_400 / 16


def test_waiting_ends_when_headroom_returns(machine, monkeypatch):
    def sleep(seconds):
        machine.now += seconds
        machine.free = 8 * GIB if machine.now >= 2 else GIB
        machine.alarm = machine.now < 3

    machine.free = 0
    monkeypatch.setattr(limits, "Host", lambda: machine)
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: machine.now, sleep=sleep))
    assert limits.wait_for_headroom(LIMITS, 60)
    assert machine.now == 3
