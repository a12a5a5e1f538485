import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from quantledger.errors import BadInput
from quantledger.runners.watchdog import default_limits, log
from quantledger.runners.watchdog.client import BOOT
from quantledger.schemas.resources import Limits
from tests.watched import MIB, python, run


def test_streams_are_kept_apart_and_both_logged(tmp_path):
    streams = {1: bytearray(), 2: bytearray()}
    argv = ["sh", "-c", "printf out; printf err >&2; exit 7"]
    watched = run(tmp_path, argv, lambda stream, chunk: streams[stream].extend(chunk))
    assert (watched.exit_status, watched.trip) == (7, None)
    assert streams == {1: b"out", 2: b"err"}
    assert (tmp_path / "log").read_bytes() in (b"outerr", b"errout")
    assert watched.usage.limits == default_limits(Limits(timeout=60))


def test_death_by_signal_is_a_negative_status(tmp_path):
    # Python ignores SIGPIPE, and a child of the guardian must not inherit that.
    watched = run(tmp_path, ["sh", "-c", "kill -PIPE $$"])
    assert (watched.exit_status, watched.trip) == (-signal.SIGPIPE, None)


def test_no_shell_reads_the_arguments(tmp_path):
    run(tmp_path, ["printf", "%s|", "$HOME", "*", "a b", "", "é"])
    assert (tmp_path / "log").read_text() == "$HOME|*|a b||é|"


def test_environment_is_the_given_one_and_the_mark(tmp_path):
    run(tmp_path, ["env"], env={"A": "1"})
    given, mark = (tmp_path / "log").read_text().split()
    assert given == "A=1" and mark.startswith("QUANTLEDGER_TREE_")


def test_program_is_found_from_the_childs_folder_and_path(tmp_path):
    (tmp_path / "tool").write_text("#!/bin/sh\npwd -P\n")
    (tmp_path / "tool").chmod(0o755)
    for argv, env in [(["./tool"], {}), (["tool"], {"PATH": str(tmp_path)})]:
        run(tmp_path, argv, env=env)
        assert (tmp_path / "log").read_text() == f"{tmp_path.resolve()}\n"


def test_input_is_empty_and_no_other_descriptor_is_inherited(tmp_path):
    code = """
    assert os.path.samestat(os.fstat(0), os.stat(os.devnull))
    print([number for number in range(3, 64) if os.path.exists(f"/dev/fd/{number}")])
    """
    run(tmp_path, python(code))
    assert (tmp_path / "log").read_text() == "[]\n"


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["no-such-program"], "no-such-program: No such file"),
        (["./plain"], "plain: Permission denied"),
        (["./crlf"], "crlf: its interpreter.*CRLF"),
        (["echo", "a\0b"], "echo: embedded null"),
        ([], "names no program"),
    ],
)
def test_a_program_that_cannot_start_is_bad_input(tmp_path, argv, message):
    (tmp_path / "plain").write_text("#!/bin/sh\n")
    (tmp_path / "crlf").write_bytes(b"#!/bin/sh\r\n")
    (tmp_path / "crlf").chmod(0o755)
    with pytest.raises(BadInput, match=message):
        run(tmp_path, argv)


def test_a_missing_folder_is_bad_input(tmp_path):
    with pytest.raises(BadInput, match=r"no folder .*gone"):
        run(tmp_path / "gone", ["true"])


def test_a_flood_of_output_all_arrives_and_the_log_keeps_its_ends(tmp_path):
    sizes = []
    code = "sys.stdout.buffer.write(b'first' + b'x' * (30 * MIB) + b'last')"
    run(tmp_path, python(code), lambda stream, chunk: sizes.append(len(chunk)))
    kept = (tmp_path / "log").read_bytes()
    head, note, tail = kept.split(b"\n")
    assert len(kept) <= log.MAX_BYTES
    assert head.startswith(b"first") and tail.endswith(b"last")
    assert len(head) + int(note[1:].split()[0]) + len(tail) == sum(sizes) == 30 * MIB + 9


def test_cpu_time_includes_grandchildren(tmp_path):
    spin = python("while time.process_time() < 0.2: pass")
    usage = run(tmp_path, python(f"subprocess.run({spin!r})")).usage
    assert usage.cpu_seconds >= 0.2 and usage.wall_seconds >= 0.2


def test_threads_get_their_own_results_and_leak_nothing(tmp_path):
    def one(number):
        folder = tmp_path / str(number)
        folder.mkdir()
        watched = run(folder, ["sh", "-c", f"sleep 0.0{number}; echo {number}; exit {number}"])
        return watched.exit_status, int((folder / "log").read_text())

    me = psutil.Process()
    before = me.num_fds(), me.children()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(one, range(16))) == [(number, number) for number in range(16)]
    assert (me.num_fds(), me.children()) == before


@pytest.mark.skipif(sys.platform != "linux", reason="the macOS probes need psutil")
def test_the_guardian_imports_nothing_slow():
    code = BOOT.replace("main()", "import guardian.system; print(*sys.modules)")
    argv = [sys.executable, "-I", "-S", "-c", code, os.path.dirname(log.__file__)]  # noqa: PTH120
    loaded = set(subprocess.check_output(argv, text=True).split())
    assert "guardian.linux_tree" in loaded
    assert not loaded & {"quantledger", "typing", "re", "enum", "pathlib", "dataclasses"}
