"""Starts a guardian, hands it the program, and drains the output until it reports.

Limits are enforced in the guardian, so they hold while this process is busy, blocked on a slow
terminal or suspended.
"""

import marshal
import os
import selectors
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from quantledger.errors import BadInput, StageFailed
from quantledger.runners.watchdog.guardian.messages import Report, Request
from quantledger.runners.watchdog.limits import Trip, ceilings, default_limits, explain
from quantledger.runners.watchdog.log import BoundedLog
from quantledger.schemas.resources import Limits, Usage

# Imported as a top-level package, the guardian loads nothing else of ours.
BOOT = "import sys; sys.path.append(sys.argv[1]); from guardian.main import main; main()"
CHUNK_BYTES = 1 << 16

OnOutput = Callable[[int, bytes], None]


@dataclass(frozen=True)
class Watched:
    exit_status: int
    """Negative for a signal."""
    trip: Trip | None
    usage: Usage


def watch(
    argv: Sequence[str | Path],
    *,
    cwd: Path,
    env: Mapping[str, str],
    limits: Limits,
    log: Path,
    on_output: OnOutput | None = None,
    on_beat: Callable[[], None] = lambda: None,
) -> Watched:
    """Run a program without a shell. However this call ends, its process tree has ended first.

    `on_output` is called in this thread with the stream, 1 or 2, and each chunk as it arrives.
    `on_beat` is called at least every second, and can end the tree by raising.
    """
    if not argv or not argv[0]:
        raise BadInput("The command is empty: it names no program.")
    if not cwd.is_dir():
        raise BadInput(f"Cannot start {argv[0]}: there is no folder {cwd} to run it in.")
    limits = default_limits(limits)
    # The name is unique, not the value, so a tree within a tree carries both marks.
    mark = f"QUANTLEDGER_TREE_{os.urandom(8).hex().upper()}"
    request = Request(
        argv=[os.fsencode(word) for word in argv],
        cwd=os.fsencode(cwd.absolute()),
        env={os.fsencode(name): os.fsencode(value) for name, value in {**env, mark: "1"}.items()},
        mark=mark,
        ceilings=ceilings(limits),
        import_path=[str(entry) for entry in sys.path],
    )
    with closing(BoundedLog(log)) as file:

        def deliver(stream: int, chunk: bytes) -> None:
            file.write(chunk)
            if on_output:
                on_output(stream, chunk)

        answer = _ask_guardian(request, deliver, on_beat)
    if answer is None:
        raise StageFailed(f"The watchdog of {argv[0]} died, so the run was ended. See {log}.")
    if isinstance(answer, str):
        raise BadInput(f"Cannot start {argv[0]}: {answer}.")
    return Watched(
        exit_status=answer["exit_status"],
        trip=explain(answer["breach"]) if answer["breach"] else None,
        usage=Usage.model_validate({**answer["usage"], "limits": limits}),
    )


def _ask_guardian(
    request: Request, deliver: OnOutput, beat: Callable[[], None]
) -> Report | str | None:
    """The report, or why the program could not start, or None if the guardian died."""
    channel, far_end = socket.socketpair()
    with channel:
        with far_end:
            guardian = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", BOOT, str(Path(__file__).parent)],
                stdin=far_end.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # out of reach of signals to our group or terminal
            )
        with guardian:
            try:
                with suppress(ConnectionError):
                    channel.sendall(marshal.dumps(request))  # type: ignore[arg-type]
                _relay(guardian, channel, deliver, beat)
            finally:
                answer = _dismiss(channel)
                if answer is None:
                    from quantledger.runners.watchdog.guardian.marked import MarkedProcesses

                    # Until we reap the guardian, no other session can take its number.
                    MarkedProcesses(guardian.pid, request["mark"]).end()
    return answer


def _relay(
    guardian: subprocess.Popen[bytes],
    channel: socket.socket,
    deliver: OnOutput,
    beat: Callable[[], None],
) -> None:
    """Pass output on until the guardian answers, and then what is left in the pipes."""
    assert guardian.stdout and guardian.stderr
    with selectors.PollSelector() as selector:
        selector.register(guardian.stdout, selectors.EVENT_READ, 1)
        selector.register(guardian.stderr, selectors.EVENT_READ, 2)
        selector.register(channel, selectors.EVENT_READ)
        # End-of-file may never come: a process outside the tree can hold a pipe, as ssh's does.
        timeout = 1
        while (ready := selector.select(timeout)) or timeout:
            beat()
            for key, _ in ready:
                if key.fileobj is channel:
                    selector.unregister(channel)
                    timeout = 0
                elif chunk := os.read(key.fd, CHUNK_BYTES):
                    deliver(key.data, chunk)
                else:
                    selector.unregister(key.fileobj)


def _dismiss(channel: socket.socket) -> Report | str | None:
    """Hang up, which ends the tree if it still runs, and wait for the answer."""
    with suppress(OSError):  # macOS objects if the guardian has hung up first
        channel.shutdown(socket.SHUT_WR)
    with suppress(EOFError, ConnectionError), channel.makefile("rb") as stream:
        answer: Report | str = marshal.load(stream)
        return answer
    return None
