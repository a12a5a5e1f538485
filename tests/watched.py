"""Runs short Python programs under the watchdog, and asks what became of their processes."""

import os
import sys
import textwrap
import time

import psutil

from quantledger.runners.watchdog import watch
from quantledger.schemas.resources import Limits

MIB = 1 << 20
PRELUDE = "import mmap, os, signal, subprocess, sys, time\nMIB = 1 << 20\n"

# Prints one line of five pids once all are in place, and then goes on as the main child.
ESCAPEES = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
ready, announce = os.pipe()
def linger():
    os.write(announce, b"%10d" % os.getpid())
    time.sleep(120)
    os._exit(0)
if not os.fork():
    if not os.fork():
        linger()  # a grandchild
    linger()
if not os.fork():
    os.setsid()
    linger()
if not (middle := os.fork()):
    os.setsid()
    if os.fork():
        os._exit(0)
    os.closerange(0, 3)
    linger()  # a daemon
os.waitpid(middle, 0)
pids = [os.getpid(), *(int(os.read(ready, 10)) for _ in range(4))]
os.write(1, " ".join(map(str, pids)).encode() + b"\\n")
"""


def python(code):
    return [sys.executable, "-I", "-S", "-c", PRELUDE + textwrap.dedent(code)]


def run(folder, argv, on_output=None, env=os.environ, **limits):
    """The log is `folder / "log"`. A child that would hang the suite times out instead."""
    limits = Limits(**{"timeout": 60, **limits})
    return watch(argv, cwd=folder, env=env, limits=limits, log=folder / "log", on_output=on_output)


def alive(pids):
    """Those of the pids, given as text, that still run."""
    found = []
    for pid in map(int, pids.split()):
        try:
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
        except psutil.NoSuchProcess:
            continue
    return found


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()
