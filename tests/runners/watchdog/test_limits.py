import sys

import pytest

from quantledger.runners.watchdog import default_limits, wait_for_headroom
from quantledger.runners.watchdog.guardian.linux_tree import huge_faults
from quantledger.runners.watchdog.limits import GIB, limits_for
from quantledger.schemas.resources import Limits
from tests.watched import MIB, alive, eventually, python, run

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
HOG = "held = b'x' * (200 * MIB); time.sleep(120)"
MAP = """
with open("weights", "rb") as file:
    weights = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
weights[:: mmap.PAGESIZE]
"""


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "weights").write_bytes(b"w" * (150 * MIB))
    yield
    (tmp_path / "weights").unlink()


def test_max_memory_gives_the_reading_and_the_limit(tmp_path):
    watched = run(tmp_path, python(HOG), max_memory=100 * MIB)
    assert (watched.trip.limit, watched.trip.outside) == ("max_memory", False)
    reading = float(watched.trip.reason.split()[2])
    assert 100 <= reading <= watched.usage.peak_memory / MIB + 0.1
    assert "limit of 100.0 MiB" in watched.trip.reason


def test_max_memory_is_for_the_sum_over_the_tree_with_its_daemons(tmp_path):
    code = """
    for _ in range(3):
        if not os.fork():
            os.setsid()
            if not os.fork():
                held = b"x" * (50 * MIB)
                time.sleep(120)
            os._exit(0)
    time.sleep(120)
    """
    assert run(tmp_path, python(code), max_memory=130 * MIB).trip.limit == "max_memory"


def test_limits_hold_while_the_caller_is_blocked(tmp_path):
    stopped = []
    watched = run(
        tmp_path,
        python(f"os.write(1, b'%d' % os.getpid()); {HOG}"),
        lambda stream, pid: stopped.append(eventually(lambda: not alive(pid))),
        max_memory=100 * MIB,
    )
    assert stopped == [True] and watched.trip.limit == "max_memory"


def test_timeout(tmp_path):
    watched = run(tmp_path, ["sleep", "120"], timeout=0.2)
    assert (watched.trip.limit, watched.trip.outside) == ("timeout", False)
    assert "limit of 0.2 s" in watched.trip.reason
    assert watched.usage.wall_seconds >= 0.2


def test_a_machine_short_from_the_start_is_outside_pressure(tmp_path):
    watched = run(tmp_path, ["sleep", "120"], min_available=1 << 50)
    assert (watched.trip.limit, watched.trip.outside) == ("min_available", True)
    assert "limit of 1.0 PiB" in watched.trip.reason


@pytest.mark.usefixtures("weights")
@pytest.mark.parametrize("ending", ["os._exit(0)", "time.sleep(0.3)"])
def test_mapped_weights_are_recorded_and_do_not_trip(tmp_path, ending):
    # The kernel counts huge pages for the whole machine, so wait for a run beside which none came.
    for _ in range(100):
        before = huge_faults()
        watched = run(tmp_path, python(MAP + ending), max_memory=60 * MIB)
        if huge_faults() == before:
            break
    assert (watched.exit_status, watched.trip) == (0, None)
    assert watched.usage.peak_memory < 60 * MIB
    assert watched.usage.peak_resident > 145 * MIB


@linux_only
@pytest.mark.parametrize("memory", ["b'x' * (80 * MIB)", "mmap.mmap(-1, 80 * MIB)"])
def test_pages_that_forked_workers_share_count_once(tmp_path, memory):
    code = f"""
    held = {memory}
    held[:: mmap.PAGESIZE]
    for _ in range(4):
        if not os.fork():
            held[:: mmap.PAGESIZE]
            busy = b"y" * MIB
            time.sleep(0.3)
            os._exit(0)
    for _ in range(4):
        os.wait()
    """
    watched = run(tmp_path, python(code), max_memory=130 * MIB)
    assert (watched.exit_status, watched.trip) == (0, None)
    assert 80 * MIB < watched.usage.peak_memory < 130 * MIB


def test_a_large_process_that_starts_programs_is_not_counted_twice(tmp_path):
    code = """
    held = b"x" * (80 * MIB)
    path = ":".join([f"/missing/{number}" for number in range(2000)] + [os.defpath])
    for _ in range(40):
        subprocess.run(["true"], env={"PATH": path})
    """
    watched = run(tmp_path, python(code), max_memory=130 * MIB)
    assert (watched.exit_status, watched.trip) == (0, None)


def test_peak_of_a_short_lived_child(tmp_path):
    usage = run(tmp_path, python("b'x' * (60 * MIB); os._exit(0)")).usage
    assert 60 * MIB < usage.peak_memory < 80 * MIB


def test_peak_of_a_spike_between_readings(tmp_path):
    code = "time.sleep(0.3); b'x' * (20 * MIB); time.sleep(0.1)"
    assert 20 * MIB < run(tmp_path, python(code)).usage.peak_memory < 40 * MIB


def test_peak_owes_nothing_to_the_callers_size(tmp_path):
    held = b"x" * (100 * MIB)
    assert run(tmp_path, ["true"]).usage.peak_resident < len(held) / 2


@pytest.mark.parametrize("total", [256 * MIB, 2 * GIB, 24 * GIB, 1024 * GIB])
def test_defaults_leave_most_memory_to_the_work_and_some_to_the_system(total):
    limits = limits_for(total, Limits())
    assert 0.8 * total < limits.max_memory < total - 2 * limits.min_available
    assert limits.min_available > 0 and limits.max_swap_out > 0 and limits.timeout is None


def test_given_limits_are_kept_even_when_zero():
    given = Limits(max_memory=5, min_available=0, max_swap_out=0, timeout=1.5)
    assert default_limits(given) == given


def test_waiting_for_headroom_is_bounded():
    assert wait_for_headroom(Limits(min_available=1), 0)
    assert not wait_for_headroom(Limits(min_available=1 << 50), 0.05)
