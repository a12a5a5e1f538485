"""What the watchdog costs, and how fast it acts."""

import os
import struct
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import psutil

from benchmarks.harness import benchmark, seconds_of
from quantledger.runners.watchdog import watch
from quantledger.schemas.resources import Limits

MIB = 1 << 20
LIMIT = 128 * MIB
# Rests just under the limit until the watchdog is at its calmest, then allocates flat out. In a
# shared file it notes when it set off, and the last moment at which it was running.
HOG = f"""
import mmap, random, struct, time
file = open("times", "r+b")
times = mmap.mmap(file.fileno(), 16)
held = [b"x" * {LIMIT - 8 * MIB}]
time.sleep(0.5 + random.random() / 10)
began = time.time()
while len(held) < 2048:
    held.append(b"x" * {MIB})
    struct.pack_into("dd", times, 0, began, time.time())
"""
CALLER = """
import os, pathlib, sys
from quantledger.runners.watchdog import watch
from quantledger.schemas.resources import Limits
child = "import os, time; os.setsid() if not os.fork() else time.sleep(60); "
child += "os.write(1, b'%d\\\\n' % os.getpid()); time.sleep(60)"
folder = pathlib.Path.cwd()
watch([sys.executable, "-c", child], cwd=folder, env=os.environ, limits=Limits(),
      log=folder / "log", on_output=lambda stream, chunk: os.write(1, chunk))
"""


def watched(argv, on_output=None, **limits):
    folder, limits = Path.cwd(), Limits(**limits)
    return watch(
        argv, cwd=folder, env=os.environ, limits=limits, log=folder / "log", on_output=on_output
    )


def overhead_ms():
    return 1000 * (seconds_of(watched, ["true"]) - seconds_of(subprocess.check_call, ["true"]))


def reaction_ms():
    Path("times").write_bytes(bytes(16))
    ended = watched([sys.executable, "-I", "-S", "-c", HOG], max_memory=LIMIT)
    assert ended.trip and ended.trip.limit == "max_memory"
    crossed, last_alive = struct.unpack_from("dd", Path("times").read_bytes())
    assert crossed, "stopped while still under the limit"
    return 1000 * (last_alive - crossed)


def orphan_ms():
    with subprocess.Popen([sys.executable, "-c", CALLER], stdout=subprocess.PIPE) as caller:
        escapee = psutil.Process(int(caller.stdout.readline()))
        began = time.perf_counter()
        caller.kill()
        while escapee.is_running():
            time.sleep(0.0005)
        return 1000 * (time.perf_counter() - began)


def calm_percent(seconds, **limits):
    """Of one core, for this process and the guardian together, once the child has settled."""
    marks = []

    def mark(stream, chunk):
        guardian = psutil.Process(int(chunk)).cpu_times()
        marks.append((time.perf_counter(), time.process_time() + guardian.user + guardian.system))

    script = f"sleep 1; echo $PPID; sleep {seconds}; echo $PPID; sleep 1"
    watched(["sh", "-c", script], mark, **limits)
    (began, cpu_before), (ended, cpu_after) = marks
    return 100 * (cpu_after - cpu_before) / (ended - began)


@benchmark
def measure(runs, calm_seconds):
    watched(["true"])
    return {
        "overhead_ms": median(overhead_ms() for _ in range(runs)),
        "reaction_ms": max(reaction_ms() for _ in range(runs)),
        "orphan_ms": max(orphan_ms() for _ in range(runs)),
        "calm_percent": calm_percent(calm_seconds),
        "near_percent": calm_percent(calm_seconds, max_memory=LIMIT),
    }
