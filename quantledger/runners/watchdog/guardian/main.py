"""The guardian's life: read a request, start the child, watch it, end the tree, and answer.

Standard input is a socket to quantledger. End-of-file there, which the kernel delivers even after
SIGKILL, ends the tree. Standard output and error are pipes that the child inherits.
"""

from __future__ import annotations

import marshal
import os
import select
import sys

from .monitor import Monitor
from .tree import SIGKILL, Reaper

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal

    from .messages import Breach, Report, Request
    from .system import Tree
else:
    import _signal as signal  # the same without enums, whose import would add a third to our start

CHANNEL = 0


class CannotStart(Exception):
    pass


def main() -> None:
    with open(CHANNEL, "rb", closefd=False) as stream:
        request: Request = marshal.load(stream)
    sys.path += request["import_path"]  # for psutil, on macOS
    try:
        answer: Report | str = _guard(request)
    except CannotStart as error:
        answer = str(error)
    try:
        with open(CHANNEL, "wb", closefd=False) as stream:
            stream.write(marshal.dumps(answer))  # type: ignore[arg-type]
    finally:
        os._exit(0)  # the caller is waiting, or dead


def _guard(request: Request) -> Report:
    from .system import Host, Tree

    parent, signals = os.getppid(), _catch_signals()
    tree = Tree(request["mark"])
    monitor = Monitor(Host(), tree, request["ceilings"])
    reaper = Reaper(_start(request, tree))
    tree.follow(reaper)
    try:
        breach = _watch(monitor, reaper, signals, parent)
    finally:
        if reaper.exit_status is None:
            _kill_group(reaper.child)
        survivors = tree.end()
    if survivors:
        print(f"quantledger: these processes could not be ended: {survivors}", file=sys.stderr)
    return {
        "exit_status": -SIGKILL if reaper.exit_status is None else reaper.exit_status,
        "breach": breach,
        "usage": monitor.usage(reaper.cpu_seconds),
    }


def _watch(monitor: Monitor, reaper: Reaper, signals: int, parent: int) -> Breach | None:
    dismissed = False
    while not (breach := monitor.check()):
        reaper.reap()
        # A fork of quantledger can keep the socket open after quantledger has died.
        if dismissed or reaper.exit_status is not None or os.getppid() != parent:
            break
        ready = select.select([CHANNEL, signals], [], [], monitor.pause())[0]
        caught = set(os.read(signals, 4096)) if signals in ready else set()
        dismissed = CHANNEL in ready or bool(caught - {signal.SIGCHLD})
    return breach


def _catch_signals() -> int:
    """Return a pipe that gets a byte when a child exits or when we are asked to stop."""
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda number, frame: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    return signals


def _start(request: Request, tree: Tree) -> int:
    failures, failure = os.pipe()  # closed by a successful exec
    child = os.fork()
    if not child:
        try:
            os.setpgid(0, 0)  # so that a script's `kill 0` spares the guardian
            tree.prepare_child()
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            os.dup2(os.open(os.devnull, os.O_RDONLY), CHANNEL)
            os.chdir(request["cwd"])
            os.execvpe(request["argv"][0], request["argv"], request["env"])
        except (OSError, ValueError) as error:
            os.write(failure, _cause(error, request["argv"][0]).encode())
        finally:
            os._exit(127)
    os.close(failure)
    cause = os.read(failures, 4096)
    os.close(failures)
    if cause:
        os.waitpid(child, 0)
        raise CannotStart(cause.decode())
    return child


def _cause(error: OSError | ValueError, program: bytes) -> str:
    if isinstance(error, FileNotFoundError) and b"/" in program and os.path.lexists(program):
        return "its interpreter or link target is missing (CRLF line ends spoil a #! line)"
    return str(getattr(error, "strerror", error))


def _kill_group(child: int) -> None:
    """Stops most trees at one stroke. The number is ours for as long as the child is unreaped."""
    try:
        os.killpg(child, SIGKILL)
    except (ProcessLookupError, PermissionError):
        return
