import os
import sys

import pytest

from quantledger.errors import BadInput, StageFailed
from quantledger.runners.sweep import host, sensors
from tests.scripted_server import honest
from tests.sweeping import scripted

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can pin a process")


def test_the_client_gets_a_whole_core_only_where_there_are_plenty():
    eight_with_siblings = {cpu: str(cpu % 8) for cpu in range(16)}
    chosen = host.Placement.choose(8, eight_with_siblings)
    assert (chosen.client_cpu, chosen.threads) == (15, 7)
    assert chosen.engine_cpus == set(range(16)) - {7, 15}
    assert host.Placement.choose(4, {cpu: str(cpu % 4) for cpu in range(8)}) == host.Placement(4)


@on_linux
def test_pinning_holds_for_a_run_and_is_then_undone():
    before = os.sched_getaffinity(0)
    with host.Placement(1, max(before)).as_client():
        assert os.sched_getaffinity(0) == {max(before)}
    assert os.sched_getaffinity(0) == before


@on_linux
def test_an_evicted_file_is_read_from_disk_and_a_warm_one_is_not(tmp_path):
    import psutil

    def bytes_from_disk():
        before = psutil.Process().io_counters().read_bytes
        host.warm([path])
        return psutil.Process().io_counters().read_bytes - before

    path = tmp_path / "weights"
    path.write_bytes(os.urandom(1 << 22))
    mounts = [each for each in psutil.disk_partitions(True) if path.is_relative_to(each.mountpoint)]
    if max(mounts, key=lambda each: len(each.mountpoint)).fstype in ("tmpfs", "overlay"):
        pytest.skip("the temporary folder is not directly on a disk")
    host.evict([path])
    assert bytes_from_disk() >= 1 << 22 > bytes_from_disk()


@pytest.fixture
def chip(tmp_path, monkeypatch):
    monkeypatch.setattr(sensors, "HWMON", tmp_path)
    monkeypatch.setattr(sensors, "_EVERY_SECONDS", 0.005)
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "hwmon0").mkdir()
    return tmp_path / "hwmon0"


def test_the_highest_of_each_kind_of_sensor_is_recorded(chip):
    (chip / "temp1_input").write_text("61500\n")
    (chip / "power1_average").write_text("35000000\n")
    tool = chip.parent / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho '48, 212.40'; echo '55, [N/A]'\n")
    tool.chmod(0o755)
    conditions = scripted()[0].conditions
    assert (conditions.peak_celsius, conditions.peak_watts) == (61.5, 212.4)


def test_a_sweep_halts_when_it_gets_too_hot(chip):
    (chip / "temp1_input").write_text("60000\n")

    def heating(request):
        (chip / "temp1_input").write_text("97000\n")
        return honest(request)

    with pytest.raises(StageFailed, match="read 97 celsius, and max_celsius is 90"):
        scripted(heating, max_celsius=90, runs=50)


def test_a_limit_with_no_sensor_is_refused(chip):
    with pytest.raises(BadInput, match="max_watts is set, but"):
        scripted(max_watts=100)
