"""Starts a program from inside a stage, and so inside the tree that the watchdog holds."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from quantledger.errors import BadInput, StageFailed
from quantledger.schemas.program import Program
from quantledger.stages.outside.printed import SEARCHED_BYTES


@dataclass(frozen=True)
class Ran:
    printed: str
    logged: str
    seconds: float


def run_program(program: Program, more: Sequence[object] = (), folder: Path | None = None) -> Ran:
    """Its output goes to the log and never into an error, since it may quote the tokens.

    In another `folder`, what `program` names from the plan's folder is still found.
    """
    name = Path(program.argv[0]).name
    argv, env = program.argv, program.env
    if folder is not None:
        argv = [program.on_path or str(Path(argv[0]).absolute()), *map(_anchored, argv[1:])]
        env = {variable: _anchored(value) for variable, value in env.items()}
    started = time.perf_counter()
    try:
        child = subprocess.Popen(
            [*argv, *map(str, more)],
            cwd=folder,
            env={key: text for key, text in (os.environ | env).items() if env.get(key) != ""},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
        )
    except OSError as error:
        raise BadInput(f"The program {program.argv[0]} cannot run: {error.strerror}") from None
    with child, ThreadPoolExecutor(2) as readers:
        printed, logged = readers.map(_logged_end, (child.stdout, child.stderr))
    if child.returncode < 0:
        raise StageFailed(f"{name} was ended by a signal: {signal.strsignal(-child.returncode)}.")
    if child.returncode:
        raise StageFailed(f"{name} exited with status {child.returncode}.")
    return Ran(printed, logged, time.perf_counter() - started)


def _anchored(text: str) -> str:
    return str(Path(text).absolute()) if os.path.exists(text) else text  # noqa: PTH110


def _logged_end(stream: IO[bytes] | None) -> str:
    end = bytearray()
    while stream and (data := stream.read(1 << 16)):
        sys.stderr.buffer.write(data)
        sys.stderr.buffer.flush()
        end += data
        del end[:-SEARCHED_BYTES]
    return end.decode(errors="replace")
