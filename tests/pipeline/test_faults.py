"""Nothing is lost and nothing false is recorded. `make faults` runs the long form."""

import errno
import hashlib
import os
import random
import signal
import subprocess
import sys
import time

import pytest

from tests.cli_runner import Project

KILLS = int(os.environ.get("KILLS", "12"))
HANGING = "echo half > out/upper.txt; touch started; sleep 600\n"

# Dies by SIGKILL just before the Nth change that it makes to a folder or the ledger.
DYING = """
import os, sys
from sqlalchemy import Engine, event
from quantledger.cli.main import invoke
left = int(sys.argv[1])
def step(*_):
    global left
    left -= 1
    if left == 0:
        os.kill(os.getpid(), 9)
sys.addaudithook(lambda name, _: name in ("os.rename", "os.remove", "os.rmdir") and step())
event.listen(Engine, "before_execute", lambda db, sql, *_: "INSERT INTO" in str(sql) and step())
sys.exit(invoke(["run"]))
"""


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def assert_sound(project, texts):
    """The next run finishes, no record lies, and no earlier result is gone."""
    project("ledger", "check")
    assert project.read("out/upper.txt") in [text.upper() for text in texts]
    project("run")
    project("ledger", "check")
    assert project.read("out/upper.txt") == texts[-1].upper()
    truth = {digest(text): digest(text.upper()) for text in texts}
    kept = {path.name for path in (project / ".quantledger/superseded").glob("*")}
    for record in project.records():
        if record["outcome"] != "succeeded":
            assert record["outputs"] == {}
        elif record["stage"] == "upper":
            written = record["outputs"]["out/upper.txt"]["sha256"]
            assert written == truth[record["inputs"]["inputs[0]"]["sha256"]]
            assert written in kept | {digest(texts[-1].upper())}
    assert list((project / ".quantledger/attempts").iterdir()) == []


def change_input(project, texts):
    texts.append(f"round {len(texts)} " + "w " * (len(texts) % 5) + "\n")
    project.write("data/words.txt", texts[-1])


def run_until(project, moment):
    argv = [sys.executable, "-c", DYING, str(moment)]
    status = subprocess.run(argv, cwd=project.root, capture_output=True).returncode
    assert status in (0, -9)
    return status


def test_sigkill_at_random_moments(done):
    texts, rng = ["one two three\n"], random.Random(0)
    change_input(done, texts)
    began = time.monotonic()
    done.apart("run")
    length = time.monotonic() - began
    for _ in range(KILLS):
        change_input(done, texts)
        process = done.start("run")
        # The first half of a run is Python starting up.
        time.sleep(length * rng.uniform(0.5, 1))
        process.kill()
        process.communicate()
        assert_sound(done, texts)


def test_sigkill_before_each_change_to_disk(done):
    texts, status, moment = ["one two three\n"], -9, 0
    done.plan(done.read("audit.toml").partition("[stages.count]")[0])
    while status != 0:
        moment += 1
        change_input(done, texts)
        status = run_until(done, moment)
        assert_sound(done, texts)
    assert moment > 8


def test_sigkill_before_each_change_while_a_result_is_restored(project):
    project.write("write.sh", "echo ran >> runs; mkdir d; cp words f; cp words d/a; rev words >d/b")
    project.plan(
        """
        inputs.words = "words"
        [stages.write]
        kind = "command"
        argv = ["sh", "write.sh"]
        inputs = ["words"]
        outputs = ["d", "f"]
        """
    )
    for words in ("ab\n", "cd\n"):
        project.write("words", words)
        project("run")
    status, moment = -9, 0
    while status != 0:
        moment += 1
        project.write("words", words := "ab\n" if moment % 2 else "cd\n")
        status = run_until(project, moment)
        project("run")
        assert [project.read(name) for name in ("f", "d/a")] == [words, words]
        assert project.read("d/b") == f"{words[1]}{words[0]}\n"
    assert moment > 6
    assert project.runs() == ["ran", "ran"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_ended_shows_as_interrupted(done, ending):
    script = done.read("upper.sh")
    done.write("upper.sh", HANGING)
    process = done.start("run")
    wait_for(done / "started")
    process.send_signal(ending)
    _, err = process.communicate()
    assert "Traceback" not in err
    if ending != signal.SIGKILL:
        assert process.returncode == 130
        assert done.read("out/upper.txt") == "ONE TWO THREE\n"
    assert "its last attempt was interrupted" in done("status", status=1).out
    assert [record["outcome"] for record in done.records()][2:] == ["interrupted"]
    done.write("upper.sh", script)
    assert_sound(done, ["one two three\n"])


def test_what_the_user_writes_after_a_kill_is_kept(done):
    done.write("upper.sh", HANGING)
    process = done.start("run")
    wait_for(done / "started")
    process.kill()
    process.communicate()
    done.write("out/upper.txt", "written by hand")
    done("status", status=1)
    (salvaged,) = (done / ".quantledger/salvaged").rglob("upper.txt")
    assert salvaged.read_text() == "written by hand"


def test_sixteen_processes_write_at_once(project):
    project.write("shared.txt", "shared")
    processes = [
        project.start("exec", "--out", f"out/{n}", "--", "cp", "shared.txt", f"out/{n}")
        for n in range(16)
    ]
    for process in processes:
        _, err = process.communicate()
        assert process.returncode == 0, err
    assert [record["number"] for record in project.records()] == list(range(1, 17))
    project("ledger", "check")


def test_runs_of_one_plan_at_once_compute_each_stage_once(project):
    project.two_stages().edit("upper.sh", "echo upper", "sleep 1; echo upper")
    for process in [project.start("run") for _ in range(4)]:
        _, err = process.communicate()
        assert process.returncode == 0, err
    assert project.runs() == ["upper", "count"]
    project("ledger", "check")


@pytest.fixture
def small_disk(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", tmp_path]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield tmp_path
    subprocess.run(["umount", "-l", tmp_path], check=True)


def fill(path, leave):
    with path.open("wb", buffering=0) as file, pytest.raises(OSError) as full:
        while True:
            file.write(bytes(4096))
    assert full.value.errno == errno.ENOSPC
    os.truncate(path, path.stat().st_size - leave)


def test_a_disk_that_fills_at_any_point(small_disk):
    project, texts = Project(small_disk / "project").two_stages(), ["one two three\n"]
    project("run")
    statuses = set()
    for pages in (0, 1, 2, 3, 5, 8, 12, 16, 24, 64):
        change_input(project, texts)
        fill(small_disk / "filler", pages * 4096)
        statuses.add(project("run", status=None).status)
        (small_disk / "filler").unlink()
        assert_sound(project, texts)
    assert statuses == {0, 3}


def test_a_read_only_workspace_can_be_judged_but_not_run(small_disk):
    project, texts = Project(small_disk / "project").two_stages(), ["one two three\n"]
    project("run")
    change_input(project, texts)
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    project("gate", status=1)
    project("ledger", "check")
    assert "Read-only file system" in project("run", status=2).err
    subprocess.run(["mount", "-o", "remount,rw", small_disk], check=True)
    assert_sound(project, texts)
