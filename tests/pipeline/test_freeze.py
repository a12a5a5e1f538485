import json
import shutil
import subprocess

import pytest

from tests.cli_runner import Project
from tests.forgery import rewrite

RECEIPT = "out/audit.receipt.json"


@pytest.fixture
def frozen(project):
    project.two_stages()("freeze")
    return project


def labels(project, gate="frozen"):
    return [f"{each['subject']}: {each['text']}" for each in project.verdicts()[gate]["labels"]]


def test_a_frozen_plan_runs_and_verifies(frozen):
    assert "up to date" in frozen("freeze").out
    frozen("run")
    assert labels(frozen) == []
    frozen("verify", RECEIPT, "--plan", "audit.toml")


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("audit.toml", "max = 10", "max = 99", "gates.short.max was 10.0 and is now 99.0"),
        ("audit.toml", "max = 10", 'max = 10\noverride = "x"', "gates.short.override was not set"),
        ("audit.toml", "wc -w", "wc -c", "stages.count.argv was"),
        ("data/words.txt", "one", "uno", "inputs.words was sha256:"),
        ("upper.sh", "echo", "echo ", "inputs../upper.sh was sha256:"),
    ],
)
def test_drift_is_named_and_nothing_runs(frozen, file, old, new, message):
    frozen.edit(file, old, new)
    assert message.replace(".0", "") in frozen("run", status=1).err.replace(".0", "")
    assert frozen.runs() == []
    assert frozen.verdicts()["frozen"]["outcome"] == "failed"


def test_a_comment_is_no_drift(frozen):
    frozen.plan("# a comment\n" + frozen.read("audit.toml"))
    frozen("run")


def test_the_receipt_shows_a_threshold_that_was_loosened_after_a_failure(frozen):
    frozen.edit("audit.toml", "max = 10", "max = 2")
    assert "--reason" in frozen("freeze", status=2).err
    frozen("freeze", "--reason", "stricter")
    frozen("run", status=1)
    frozen.edit("audit.toml", "max = 2", "max = 3")
    frozen("freeze", "--reason", "it failed")
    frozen("run")
    before, after = labels(frozen)
    assert before.startswith("amendment 1: made before results were seen, because: stricter")
    assert after.startswith("amendment 2: made after results were seen, because: it failed")
    assert "gates.short.max was 2" in after
    assert "after results were seen" in frozen.read("out/audit.report.md")
    assert "after results were seen" in frozen("verify", RECEIPT).out


def test_freezing_late_shows_even_from_another_workspace(done):
    done("freeze", "--workspace", "elsewhere")
    done("run")
    assert labels(done) == ["the plan: frozen after results were seen"]


def test_deleting_or_editing_the_lock_hides_nothing(frozen):
    frozen("run")
    lock = json.loads(frozen.read("audit.lock"))
    lock["pins"]["gates.short.max"] = 99
    frozen.edit("audit.toml", "max = 10", "max = 99")
    frozen.write("audit.lock", json.dumps(lock))
    assert "not the one that the ledger has" in frozen("gate", status=1).err
    (frozen / "audit.lock").unlink()
    assert "audit.lock is missing" in frozen("run", status=1).err
    frozen("freeze", status=2)


def test_verify_refuses_a_receipt_that_hides_its_lock(frozen):
    frozen("run")

    def hide(content):
        content["predicate"]["protocol"]["lock"] = None
        verdicts = content["predicate"]["verdicts"]
        verdicts[:] = [each for each in verdicts if each["gate"] != "frozen"]

    rewrite(frozen / RECEIPT, hide)
    assert "lock file" in frozen("verify", RECEIPT, "--plan", "audit.toml", status=1).out


def test_in_git_the_commit_must_hold_the_bytes(project):
    def git(*arguments):
        who = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
        return subprocess.check_output(["git", "-C", project.root, *who, *arguments], text=True)

    project.two_stages()
    git("init", "-q")
    assert "audit.toml" in project("freeze", status=1).err
    git("add", "audit.toml", "upper.sh")
    git("commit", "-qm", "protocol")
    project.edit("upper.sh", "echo", "echo ")
    assert "these bytes of upper.sh" in project("freeze", status=1).err
    git("commit", "-qam", "script")
    lock = project("freeze", "--json").json
    assert lock["commit"] == git("rev-parse", "HEAD").strip()
    assert lock["committed"] == ["audit.toml", "upper.sh"]

    project.write(
        "below/audit.toml", 'stages.s = { kind = "command", argv = ["sh", "../upper.sh"] }'
    )
    git("add", "below")
    git("commit", "-qm", "another")
    project.edit("upper.sh", "echo", "echo ")
    assert "these bytes of upper.sh" in project("freeze", "below/audit.toml", status=1).err


ORIGINAL = """
[inputs]
words = "words.txt"
[stages.base]
kind = "command"
argv = ["sh", "-c", "echo base >> runs; cp $0 $1", "words.txt", "out/base.txt"]
outputs = ["out/base.txt"]
[stages.cut]
kind = "command"
argv = ["sh", "-c", "echo cut >> runs; head -c $N $0 > $1", "out/base.txt", "out/cut.txt"]
env = { N = "3", OTHER = "1" }
outputs = ["out/cut.txt"]
"""
ARM = """
extends = { plan = "audit.toml", changes = ["stages.cut.env.N"] }
[stages.cut]
env = { N = "5" }
"""


@pytest.fixture
def arms(project: Project):
    project.write("words.txt", "abcdefg")
    project.plan(ORIGINAL)
    project.write("arm.toml", ARM)
    assert "is not frozen" in project("run", "arm.toml", status=2).err
    project("freeze")
    return project


def test_an_arm_reuses_a_complete_baseline_and_leaves_the_original_alone(arms):
    arms("run")
    arms.runs()
    before = {path: path.read_bytes() for path in (arms / "out").iterdir()}
    shown = arms("run", "arm.toml").out
    assert arms.runs() == ["cut"]
    assert arms.read("out-arm/cut.txt") == "abcde"
    assert {path: path.read_bytes() for path in (arms / "out").iterdir()} == before
    assert "the results and timings of base are that plan's" in shown
    arms("gate")
    arms("verify", "out-arm/arm.receipt.json", "--plan", "arm.toml", "--artifacts", ".")


def test_with_an_incomplete_baseline_an_arm_runs_all_of_it_again(arms):
    arms("run")
    (arms / "out/base.txt").unlink()
    arms.runs()
    assert "timings" not in arms("run", "arm.toml").out
    assert arms.runs() == ["base", "cut"]
    assert not (arms / "out/base.txt").exists()
    arms("run", "arm.toml")
    assert arms.runs() == []
    arms("verify", "out-arm/arm.receipt.json", "--plan", "arm.toml")


def test_an_arm_may_change_only_what_it_declares(arms):
    arms.edit("arm.toml", 'N = "5"', 'N = "5", OTHER = "2"')
    assert 'stages.cut.env.OTHER was "1" and is now "2"' in arms("run", "arm.toml", status=2).err
    arms.write("arm.toml", ARM)
    arms.write("words.txt", "other data")
    assert "inputs.words was" in arms("run", "arm.toml", status=1).err
    arms.write("words.txt", "abcdefg")
    arms.write("arm.toml", 'out = "out"\n' + ARM)
    assert "a folder of its own" in arms("run", "arm.toml", status=2).err


def test_an_arm_refuses_a_command_that_would_write_to_the_originals_folder(project):
    project.two_stages()("freeze")
    project.write(
        "arm.toml",
        'extends = { plan = "audit.toml", changes = "stages.upper.env" }\nstages.upper.env.A = "1"',
    )
    assert "must take that path as an argument" in project("run", "arm.toml", status=2).err


def test_a_frozen_plan_and_its_arm_can_be_reproduced(arms):
    arms("run")
    arms("run", "arm.toml")
    for receipt in ("out/audit.receipt.json", "out-arm/arm.receipt.json"):
        assert arms("reproduce", receipt, "--yes", "--json").json["reproduced"]


def test_renaming_a_stage_does_not_hide_that_results_were_seen(arms):
    arms("run")
    arms.plan(ORIGINAL.replace("stages.", "stages.new-").replace(">> runs", ">>runs"))
    assert arms("freeze", "--reason", "x", "--json").json["history"][-1]["after_results"]


def test_an_amendment_made_elsewhere_is_taken_over_whole(frozen, tmp_path):
    theirs = Project(shutil.copytree(frozen.root, tmp_path / "theirs"))
    theirs("run")
    theirs.edit("audit.toml", "max = 10", "max = 99")
    theirs("freeze", "--reason", "loosened")
    for name in ("audit.toml", "audit.lock"):
        frozen.write(name, theirs.read(name))
    assert "after results were seen, because: loosened" in frozen("run").out


def test_a_dry_run_and_status_name_drift(frozen):
    frozen.edit("audit.toml", "max = 10", "max = 99")
    for command in (["run", "--dry-run"], ["status"]):
        assert "gates.short.max was" in frozen(*command, status=1).err


def test_an_arm_shows_its_originals_amendments_and_keeps_its_own_baseline(arms):
    arms.edit("audit.toml", 'OTHER = "1"', 'OTHER = "2"')
    arms("freeze", "--reason", "second thoughts")
    assert "amendment 1 of audit.toml" in arms("run", "arm.toml").out
    arms("run")
    assert "timings" not in arms("gate", "arm.toml").out


def test_an_arm_moves_paths_inside_an_output_folder(project):
    project.plan("""
        [stages.s]
        kind = "command"
        argv = ["sh", "-c", "mkdir $0; echo $N > $1.txt", "out/a/res", "out/a/res/scores"]
        env = { N = "1" }
        outputs = ["out/a/res"]
    """)
    project("freeze")
    project("run")
    arm = 'extends = { plan = "audit.toml", changes = "stages.s.env" }\nstages.s.env.N = "2"'
    project.write("arm.toml", arm)
    project("run", "arm.toml")
    assert [project.read(f"{out}/a/res/scores.txt") for out in ("out", "out-arm")] == ["1\n", "2\n"]
    project.write("arm.toml", f'out = "../{project.root.name}/out"\n{arm}')
    assert "a folder of its own" in project("run", "arm.toml", status=2).err
