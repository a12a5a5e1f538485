"""What the watchdog costs, and how fast it acts. The exit status is 1 if a target is missed.

python benchmarks/watchdog.py [--runs 20] [--calm-seconds 10]
"""

import argparse
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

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
folder = pathlib.Path(sys.argv[1])
watch([sys.executable, "-c", child], cwd=folder, env=os.environ, limits=Limits(),
      log=folder / "log", on_output=lambda stream, chunk: os.write(1, chunk))
"""


def run(folder, argv, on_output=None, **limits):
    log = folder / "log"
    limits = Limits(**limits)
    return watch(argv, cwd=folder, env=os.environ, limits=limits, log=log, on_output=on_output)


def overhead_ms(folder):
    began = time.perf_counter()
    subprocess.run(["true"], check=True)
    between = time.perf_counter()
    run(folder, ["true"])
    return 1000 * ((time.perf_counter() - between) - (between - began))


def reaction_ms(folder):
    (folder / "times").write_bytes(bytes(16))
    watched = run(folder, [sys.executable, "-I", "-S", "-c", HOG], max_memory=LIMIT)
    assert watched.trip and watched.trip.limit == "max_memory"
    crossed, last_alive = struct.unpack_from("dd", (folder / "times").read_bytes())
    assert crossed, "stopped while still under the limit"
    return 1000 * (last_alive - crossed)


def orphan_ms(folder):
    with subprocess.Popen([sys.executable, "-c", CALLER, folder], stdout=subprocess.PIPE) as caller:
        escapee = psutil.Process(int(caller.stdout.readline()))
        began = time.perf_counter()
        caller.kill()
        while escapee.is_running():
            time.sleep(0.0005)
        return 1000 * (time.perf_counter() - began)


def calm_percent(folder, seconds, **limits):
    """Of one core, for this process and the guardian together, once the child has settled."""
    marks = []

    def mark(stream, chunk):
        guardian = psutil.Process(int(chunk)).cpu_times()
        marks.append((time.perf_counter(), time.process_time() + guardian.user + guardian.system))

    script = f"sleep 1; echo $PPID; sleep {seconds}; echo $PPID; sleep 1"
    run(folder, ["sh", "-c", script], mark, **limits)
    (began, cpu_before), (ended, cpu_after) = marks
    return 100 * (cpu_after - cpu_before) / (ended - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--calm-seconds", type=int, default=10)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(folder, ["true"])

        def repeated(measure):
            return [measure(folder) for _ in range(options.runs)]

        seconds = options.calm_seconds
        rows = [
            ("added to a command, median ms", statistics.median(repeated(overhead_ms)), 30),
            ("over the limit until stopped, worst ms", max(repeated(reaction_ms)), 100),
            ("our SIGKILL until the tree is gone, worst ms", max(repeated(orphan_ms)), 100),
            ("CPU while calm, % of a core", calm_percent(folder, seconds), 1),
            ("the same, close to a limit", calm_percent(folder, seconds, max_memory=LIMIT), 1),
        ]
    for label, value, target in rows:
        print(f"{label:46}{value:7.2f}   target {target}{'  MISSED' * (value > target)}")
    return any(value > target for _, value, target in rows)


if __name__ == "__main__":
    sys.exit(main())
