"""The platform probes, on sample files and sample output."""

import mmap
import os
import struct
import subprocess
from types import SimpleNamespace

import pytest

from quantledger.runners.watchdog.guardian import linux_host, macos
from quantledger.runners.watchdog.limits import GIB
from tests.watched import ESCAPEES, alive, python

PROC = {
    "proc/meminfo": f"MemTotal: {64 << 20} kB\nMemFree: 9 kB\nMemAvailable:   {40 << 20} kB\n",
    "proc/vmstat": "zswpout 7\npswpin 5\npswpout 300\n",
}
V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"

VM_STAT = """\
Mach Virtual Memory Statistics: (page size of 16384 bytes)
Pages free:                               12040.
Pages active:                            480211.
Pages inactive:                          471930.
Pages wired down:                        170322.
"Translation faults":                 912345678.
Pages occupied by compressor:            390117.
Pageins:                               20456789.
Pageouts:                                345678.
Swapins:                                   1200.
Swapouts:                                  4500.
"""


def linux(root, files):
    for name, text in {**PROC, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}")
    return linux_host.Host(str(root))


def test_linux_without_a_container(tmp_path):
    host = linux(tmp_path, {})
    assert (host.total, host.available()) == (64 * GIB, 40 * GIB)
    assert host.swapped_out() == 300 * mmap.PAGESIZE


def test_the_tightest_enclosing_cgroup_counts(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/box/job\n",
        "proc/self/mountinfo": V2_MOUNT,
        "sys/fs/cgroup/pod/memory.max": 16 * GIB,
        "sys/fs/cgroup/pod/memory.current": 15 * GIB,
        "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {2 * GIB}\nactive_file 0\n",
        "sys/fs/cgroup/pod/box/memory.max": 8 * GIB,
        "sys/fs/cgroup/pod/box/memory.current": GIB,
        "sys/fs/cgroup/pod/box/job/memory.max": "max\n",
    }
    host = linux(tmp_path, files)
    assert (host.total, host.available()) == (8 * GIB, 3 * GIB)


def test_a_container_full_of_mapped_weights_has_memory_available(tmp_path):
    files = {
        "proc/self/cgroup": "0::/\n",
        "proc/self/mountinfo": V2_MOUNT,
        "sys/fs/cgroup/memory.max": 4 * GIB,
        "sys/fs/cgroup/memory.current": 4 * GIB,
        "sys/fs/cgroup/memory.stat": f"anon {GIB}\ninactive_file 0\nactive_file {3 * GIB}\n",
    }
    assert linux(tmp_path, files).available() == 3 * GIB


@pytest.mark.parametrize(
    ("limit", "expected"), [(2 * GIB, (2 * GIB, GIB + 5)), (2**63 - 4096, (64 * GIB, 40 * GIB))]
)
def test_cgroup_v1_mounted_from_the_containers_own_group(tmp_path, limit, expected):
    files = {
        "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/\n",
        "proc/self/mountinfo": "36 32 0:33 /docker/abc /cg/memory ro - cgroup cgroup rw,memory\n",
        "cg/memory/memory.limit_in_bytes": limit,
        "cg/memory/memory.usage_in_bytes": GIB,
        "cg/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 5\n",
    }
    host = linux(tmp_path, files)
    assert (host.total, host.available()) == expected


@pytest.fixture
def kernel(monkeypatch):
    kernel = SimpleNamespace(vm_stat=lambda: VM_STAT)
    monkeypatch.setattr(macos, "Kernel", lambda: kernel)
    return kernel


@pytest.mark.parametrize("page", [16384, 4096])
def test_macos_swap_outs_are_not_page_outs(kernel, page):
    kernel.vm_stat = lambda: VM_STAT.replace("16384", str(page))
    assert macos.Host().swapped_out() == 4500 * page


def test_unknown_vm_stat_output_is_not_read_as_zero():
    with pytest.raises(ValueError, match="Swapouts"):
        macos.parse_swap_outs(VM_STAT.replace("Swapouts", "Other"))


@pytest.mark.parametrize(("level", "critical"), [(1, False), (2, False), (4, True)])
def test_macos_pressure_levels(kernel, level, critical):
    kernel.pressure_level = lambda: level
    assert macos.Host().critical() is critical


def test_macos_follows_a_real_tree_and_records_footprint_and_residence(kernel):
    counters = [0] * 35
    counters[6], counters[7], counters[28] = 9 * GIB, 2 * GIB, 3 * GIB
    kernel.rusage = lambda pid: bytes(16) + struct.pack("=35Q", *counters)
    mark = f"QUANTLEDGER_TREE_{os.urandom(8).hex()}"
    tree = macos.Tree(mark)
    tree._guardian = -1  # unlike a guardian, the test runner shares its session with others
    argv = python(ESCAPEES + "time.sleep(120)")
    with subprocess.Popen(argv, env={mark: "1"}, stdout=subprocess.PIPE) as child:
        pids = child.stdout.readline()
        tree.follow(SimpleNamespace(child=child.pid, exit_status=None, max_rss=7, reap=bool))
        memory = tree.measure(limit=GIB)
        assert tree.end() == []
    assert alive(pids) == []
    assert (memory.own, memory.mapped, memory.resident) == (10 * GIB, 35 * GIB, 45 * GIB)
    assert tree.unseen_peak(memory).own == 3 * GIB
