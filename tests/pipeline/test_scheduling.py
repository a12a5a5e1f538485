"""Matrices, qualifications, budgets, dry runs, parallel runs and clusters."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.cli_runner import Project
from tests.tiny_audit import write_tiny_audit

MATRIX = """
[stages.make]
kind = "command"
matrix = { word = ["a", "b", "c"] }
argv = ["sh", "-c", "[ {word} != $BROKEN ] && echo {word} > out/{word}"]
outputs = ["out/{word}"]
[stages.copy]
kind = "command"
argv = ["true"]
edits = { "out/{word}.copy" = "make" }
[stages.join]
kind = "command"
argv = ["sh", "-c", "cat out/*.copy > all"]
inputs = ["copy"]
outputs = ["all"]
"""
# Each waits for the other to start, so they can only finish together.
TOGETHER = """
[stages.s]
kind = "command"
matrix = { n = [1, 2] }
argv = ["sh", "-c", '''echo $$ > pid{n}
  until [ -f pid1 -a -f pid2 -a ! -f hold ]; do sleep 0.02; done; echo {n} > o{n}''']
outputs = ["o{n}"]
"""


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def pid_in(project, name):
    until(lambda: (project / name).exists() and project.read(name))
    return int(project.read(name))


def digests(project):
    return {
        record["stage"]: {role: out["sha256"] for role, out in record["outputs"].items()}
        for record in project.records()
        if record["outcome"] == "succeeded"
    }


def test_one_failed_cell_does_not_stop_the_others(project, monkeypatch):
    project.plan(MATRIX)
    monkeypatch.setenv("BROKEN", "b")
    actions = {s["name"]: s["action"] for s in project("run", "--json", status=3).json["stages"]}
    assert [name for name, action in actions.items() if action == "ran"] == [
        "make-a",
        "make-c",
        "copy-a",
        "copy-c",
    ]
    monkeypatch.setenv("BROKEN", "none")
    project("run")
    assert project.read("all") == "a\nb\nc\n"


def test_an_axis_that_nothing_uses_is_a_mistake(project):
    project.plan(MATRIX.replace("matrix = { word", "matrix = { typo = [1], word"))
    assert '"typo" is no key of command' in project("run", status=2).err


@pytest.mark.parametrize(("score", "status"), [(5, 0), (1, 1)])
def test_expensive_work_waits_for_its_qualification(project, score, status):
    project.plan(f"""
        [stages.costly]
        kind = "command"
        argv = ["sh", "-c", "echo costly >> runs"]
        requires = "smoke"
        [stages.smoke]
        kind = "command"
        argv = ["echo", "{score}"]
        metrics = {{ score = '(\\d)' }}
        [gates.smoked]
        kind = "threshold"
        metric = "smoke.score"
        min = 3
    """)
    result = project("run", status=status)
    assert project.runs() == ([] if status else ["costly"])
    assert ('requires "smoke", which fails "smoked"' in result.err) == bool(status)


def test_the_budget_counts_killed_attempts_and_stops_cleanly(project):
    project.plan(
        'budget = "1h"\n[stages.s]\nkind = "command"\n'
        'argv = ["sh", "-c", "echo $$ > pid; sleep 600"]'
    )
    process = project.start("run")
    pid_in(project, "pid")
    time.sleep(1.5)
    process.kill()
    process.communicate()
    (killed,) = project.records()
    assert killed["seconds"] > 0.5
    project.edit("audit.toml", '"1h"', str(killed["seconds"] + 0.3))
    assert "time limit" in project("run", status=3).err
    assert "is spent" in project("run", status=3).err
    assert [record["outcome"] for record in project.records()] == ["interrupted", "stopped"]


def test_a_dry_run_runs_nothing_and_estimates_from_records(done):
    assert "Nothing would run" in done("run", "--dry-run").out
    done.write("data/words.txt", "other\n")
    first = done("run", "--dry-run", "--json").json["stages"][0]
    assert (first["seconds"], first["disk"]) == (
        done.records()[0]["seconds"],
        len("ONE TWO THREE\n"),
    )
    assert 'its input "words" changed' in done("run", "--dry-run").out
    assert done.runs() == []


def test_jobs_run_together(project):
    project.plan(TOGETHER)
    project("run", "-j", 2, "--timeout", 100)
    assert (project.read("o1"), project.read("o2")) == ("1\n", "2\n")
    project("ledger", "check")


def test_jobs_that_would_not_fit_in_memory_together_take_turns(project):
    hog = "import time; x = b'x' * 120_000_000; time.sleep(0.3); print(time.time())"
    plan = '[stages.s]\nkind="command"\nmatrix.n=[1,2]\n'
    plan += f'argv=["{sys.executable}", "-c", "{hog}", "{{n}}", "v1"]'
    project.plan(plan)
    project("run")
    project.plan(plan.replace("v1", "v2"))
    lines = project("run", "-j", 2, "--max-memory", "250MB").err.splitlines()
    events = [line.split()[2] for line in lines if line[:1] in "!✓" and line]
    assert events == ["started.", "ran", "started.", "ran"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_ending_a_parallel_run_ends_all_of_its_stages(project, ending):
    project.plan(TOGETHER)
    project.write("hold", "")
    process = project.start("run", "-j", 2)
    children = [pid_in(project, "pid1"), pid_in(project, "pid2")]
    process.send_signal(ending)
    assert "Traceback" not in process.communicate()[1]
    until(lambda: not any(map(psutil.pid_exists, children)))
    assert [record["outcome"] for record in project.records()] == ["interrupted"] * 2


@pytest.fixture
def local_digests(finished):
    return digests(finished)


def test_an_interrupted_run_resumes_to_the_same_digests(tmp_path, local_digests):
    project = write_tiny_audit(tmp_path)
    process = project.start("run")
    for line in process.stderr:
        if "healed/tensors" in line:
            time.sleep(0.8)
            process.kill()
    process.communicate()
    project("run", "-j", 2)
    assert digests(project) == local_digests


@pytest.fixture
def cluster(tmp_path):
    """A real scheduler and two worker processes, on loopback."""
    dask = [sys.executable, "-m", "dask"]
    file, quiet = (
        tmp_path / "scheduler.json",
        {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL},
    )
    common = [
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--scheduler-file",
        file,
    ]
    processes = [subprocess.Popen([*dask, "scheduler", "--port", "0", *common], **quiet)]
    worker = [
        *dask,
        "worker",
        "--nthreads",
        "1",
        "--no-nanny",
        "--local-directory",
        tmp_path,
        *common,
    ]
    processes += [
        subprocess.Popen(worker, env=os.environ | {"OMP_DYNAMIC": "false"}, **quiet)
        for _ in range(2)
    ]
    from distributed import Client

    with Client(scheduler_file=str(file), set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
        address = client.scheduler.address
    yield address, processes[1:]
    for process in processes:
        process.kill()
        process.wait()


def test_a_cluster_gives_the_digests_of_a_local_run(tmp_path, cluster, local_digests):
    project = write_tiny_audit(tmp_path / "shared")
    project("run", "--cluster", cluster[0])
    assert digests(project) == local_digests
    assert all(r["environment"]["variables"]["OMP_DYNAMIC"] == "false" for r in project.records())
    project("ledger", "check")


def test_killing_a_worker_mid_stage_loses_and_duplicates_nothing(tmp_path, cluster):
    address, workers = cluster
    project = Project(tmp_path / "shared")
    project.plan("""
        [stages.s]
        kind = "command"
        argv = ["sh", "-c", "echo line >> o; echo $$ > pid; while [ -f hold ]; do sleep 0.02; done"]
        outputs = ["o"]
    """)
    project.write("hold", "")

    abandoned = project.start("run", "--cluster", address)
    child = pid_in(project, "pid")
    abandoned.send_signal(signal.SIGINT)
    abandoned.communicate()
    until(lambda: not psutil.pid_exists(child))
    (project / "pid").unlink()

    process = project.start("run", "--cluster", address)
    child = pid_in(project, "pid")
    above = {parent.pid for parent in psutil.Process(child).parents()}
    next(worker for worker in workers if worker.pid in above).kill()
    until(lambda: project.read("pid").strip() not in ("", str(child)))
    (project / "hold").unlink()
    assert process.wait() == 0, process.communicate()
    process.communicate()
    assert project.read("o") == "line\n"
    assert [record["outcome"] for record in project.records()] == ["interrupted", "succeeded"]


def test_a_cells_name_holds_no_secret(project):
    project.plan("""
        [stages.s]
        kind = "command"
        argv = ["true", "{url}"]
        matrix.url = ["https://bob:hunter2@127.0.0.1/", "/home/alice/m"]
    """)
    project("run")
    assert not re.search("hunter2|alice", json.dumps(project.records()))
