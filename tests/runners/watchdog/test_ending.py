"""However a run ends, its whole tree is gone, and nothing else is."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from quantledger.errors import StageFailed
from tests.watched import ESCAPEES, alive, eventually, python, run

LINGERING = python(ESCAPEES + "time.sleep(120)")
CALLER = """
import os, sys, time
from pathlib import Path
from tests.watched import run
def relay(stream, chunk):
    if sys.argv[1] == "forked" and not os.fork():
        sys.stdin.read()  # holds the guardian's socket open until the test ends
        os._exit(0)
    os.write(1, chunk)
run(Path(sys.argv[2]), sys.argv[3:], relay)
"""


@pytest.fixture(autouse=True)
def bystander():
    """A process of the same user, session and group as the caller, which must be left alone."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield
    assert process.returncode == 0


def assert_all_gone(pids):
    assert len(pids.split()) == 5
    assert alive(pids) == []


def test_after_a_normal_exit(tmp_path):
    watched = run(tmp_path, python(ESCAPEES))
    assert (watched.exit_status, watched.trip) == (0, None)
    assert_all_gone((tmp_path / "log").read_text())


def test_after_a_trip(tmp_path):
    code = ESCAPEES + "held = b'x' * (200 * MIB); time.sleep(120)"
    watched = run(tmp_path, python(code), max_memory=100 << 20)
    assert (watched.exit_status, watched.trip.limit) == (-signal.SIGKILL, "max_memory")
    assert_all_gone((tmp_path / "log").read_text())


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError, BrokenPipeError])
def test_before_an_exception_goes_on(tmp_path, error):
    def fail(stream, chunk):
        assert len(alive(chunk)) == 5
        raise error

    with pytest.raises(error):
        run(tmp_path, LINGERING, fail, timeout=None)
    assert_all_gone((tmp_path / "log").read_text())


@pytest.mark.parametrize(
    ("number", "kind"),
    [
        (signal.SIGKILL, "plain"),
        (signal.SIGKILL, "forked"),
        (signal.SIGTERM, "plain"),
        (signal.SIGINT, "plain"),
    ],
)
def test_when_quantledger_is_signalled(tmp_path, number, kind):
    with subprocess.Popen(
        [sys.executable, "-c", CALLER, kind, tmp_path, *LINGERING],
        cwd=Path(__file__).parents[3],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as caller:
        pids = caller.stdout.readline()
        guardian = str(psutil.Process(int(pids.split()[0])).ppid())
        assert len(alive(pids)) == 5
        caller.send_signal(number)
        assert caller.wait() == -number
        assert eventually(lambda: not alive(pids) and not alive(guardian))


def signal_guardian(number):
    return lambda stream, chunk: os.kill(psutil.Process(int(chunk.split()[0])).ppid(), number)


def test_when_the_guardian_is_asked_to_stop(tmp_path):
    watched = run(tmp_path, LINGERING, signal_guardian(signal.SIGTERM))
    assert (watched.exit_status, watched.trip) == (-signal.SIGKILL, None)
    assert_all_gone((tmp_path / "log").read_text())


def test_when_the_guardian_is_killed(tmp_path):
    # The caller then finds the tree by session, parent and mark, just as macOS always does.
    with pytest.raises(StageFailed, match=r"watchdog .* died"):
        run(tmp_path, LINGERING, signal_guardian(signal.SIGKILL))
    assert_all_gone((tmp_path / "log").read_text())


@pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")
def test_a_daemon_that_clears_its_environment(tmp_path):
    code = "print(subprocess.Popen(['/bin/sleep', '120'], env={}, start_new_session=True).pid)"
    run(tmp_path, python(code))
    pid = (tmp_path / "log").read_text()
    assert int(pid) and not alive(pid)


def test_a_script_that_signals_its_own_group_spares_the_guardian(tmp_path):
    assert run(tmp_path, ["sh", "-c", "kill -KILL 0"]).exit_status == -signal.SIGKILL


def test_one_tree_ending_leaves_another_running(tmp_path):
    def run_another(stream, chunk):
        run(tmp_path, python(ESCAPEES))
        raise RuntimeError(len(alive(chunk)))

    with pytest.raises(RuntimeError, match="5"):
        run(tmp_path, LINGERING, run_another)
