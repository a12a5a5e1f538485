import hashlib
import json
import subprocess
import sys

import pytest

from tests.cli_runner import COMMAND
from tests.forgery import statement


def test_a_record_holds_digests_config_usage_and_environment(done):
    record = done.records()[1]
    digest = hashlib.sha256((done / "out/count.txt").read_bytes()).hexdigest()
    assert record["outputs"]["out/count.txt"]["sha256"] == digest
    assert record["inputs"]["inputs[0]"]["path"] == "out/upper.txt"
    assert record["config"]["env"] == {}
    assert record["metrics"] == {"words": 3}
    assert record["usage"]["wall_seconds"] > 0
    assert record["usage"]["peak_memory"] > 0
    assert record["environment"]["python"] == sys.version.split()[0]
    assert digest in done("show", 2).out
    assert done("show", record["hash"][:12], "--json").json["number"] == 2


def test_a_failed_command_is_recorded_and_its_earlier_output_put_back(done):
    done.write("upper.sh", "echo half > out/upper.txt; echo broke >&2; exit 7\n")
    result = done("run", status=3)
    assert "exited with status 7" in result.err
    assert done.read("out/upper.txt") == "ONE TWO THREE\n"
    record = done.records()[-1]
    assert (record["outcome"], record["exit_status"], record["outputs"]) == ("failed", 7, {})
    assert "broke" not in json.dumps(record)
    assert "its last attempt failed" in done("status", status=1).out
    done("verify", "out/audit.receipt.json", status=1)


def test_one_failed_stage_does_not_stop_an_unrelated_one(project):
    project.plan(
        '[stages.a]\nkind="command"\nargv=["false"]\n[stages.b]\nkind="command"\nargv=["true"]'
    )
    actions = [stage["action"] for stage in project("run", "--json", status=3).json["stages"]]
    assert actions == ["failed", "ran"]


def test_an_old_output_cannot_stand_in_for_one_that_was_not_written(done):
    done.write("upper.sh", "true\n")
    assert "did not write its output out/upper.txt" in done("run", status=3).err
    assert done.read("out/upper.txt") == "ONE TWO THREE\n"


@pytest.mark.parametrize(
    "meddle",
    [
        "echo more >> data/words.txt",
        "cp data/words.txt keep; echo x > data/words.txt; cat keep > data/words.txt",
        "cp -p data/words.txt keep;"
        " echo 'one two THREE' > data/words.txt; touch -r keep data/words.txt",
        "rm data/words.txt",
        "cp -p data/words.txt keep; echo x > data/words.txt; cp -p keep data/words.txt",
    ],
    ids=[
        "edited",
        "edited and put back",
        "edited with its time set back",
        "deleted",
        "all put back",
    ],
)
def test_an_input_that_changes_while_its_stage_runs(project, meddle):
    project.two_stages().write("upper.sh", f"echo out > out/upper.txt; {meddle}\n")
    assert 'input "words" (data/words.txt) changed while it ran' in project("run", status=3).err
    assert [record["outcome"] for record in project.records()] == ["invalid"]
    assert not (project / "out/upper.txt").exists()


def test_unrecorded_bytes_at_an_output_stop_the_run_before_any_work(project):
    project.two_stages().write("out/count.txt", "precious")
    assert "out/count.txt holds bytes that no recorded stage wrote" in project("run", status=2).err
    assert project.read("out/count.txt") == "precious"
    assert project.runs() == []


def test_an_edited_output_is_stale_and_is_not_overwritten(done):
    done.write("out/upper.txt", "my edit")
    assert 'its output "upper" changed' in done("gate", status=1).out
    done("run", status=2)
    assert done.read("out/upper.txt") == "my edit"


def test_an_earlier_input_is_not_a_recorded_output(done):
    done("exec", "--out", "data/words.txt", "--", "sh", "-c", "echo x > data/words.txt", status=2)
    assert done.read("data/words.txt") == "one two three\n"


def test_a_folder_output_with_a_file_of_the_users_in_it(project):
    make = ["exec", "--out", "made", "--", "sh", "-c", "mkdir made; date +%N$$ > made/a"]
    project(*make)
    project(*make)
    project.write("made/.git/HEAD", "mine")
    assert "made/.git/HEAD" in project(*make, status=2).err


def test_the_users_own_file_is_not_replaced_by_a_report_or_receipt(done):
    done.write("notes.md", "mine")
    done("report", "out/audit.receipt.json", "-o", "notes.md", status=2)
    done("receipt", "-o", "audit.toml", status=2)
    done("ledger", "export", "-o", "notes.md", status=2)
    done("gate", "--junit", "notes.md", status=2)
    assert done.read("notes.md") == "mine"


def test_edits_gives_a_tool_a_copy_with_its_side_files(project):
    project.write("m.bin", "model")
    project.write("m.bin.experts", "experts")
    project.plan("""
        [inputs]
        model = { path = "m.bin", side = ".experts" }
        [stages.healed]
        kind = "command"
        argv = ["sh", "-c", "echo + >> out/h.bin.experts"]
        edits = { "out/h.bin" = "model" }
    """)
    project("run")
    assert (project.read("m.bin.experts"), project.read("out/h.bin.experts")) == (
        "experts",
        "experts+\n",
    )
    project.write("out/h.bin.experts", "other")
    project("gate", status=1)


def test_exec_always_runs_and_passes_output_through(project):
    for _ in range(2):
        assert project("exec", "--", "echo", "a; b", "$HOME").out == "a; b $HOME\n"
    result = project("exec", "--json", "--", "echo", "--json")
    assert result.json["record"] == 3
    assert "--json" in result.err


def test_exec_refuses_a_missing_program_or_input(project):
    assert "no-such-program" in project("exec", "--", "no-such-program", status=2).err
    assert (
        "absent.txt does not exist"
        in project("exec", "--in", "absent.txt", "--", "true", status=2).err
    )


@pytest.mark.parametrize(
    ("option", "code", "reason"),
    [
        (["--timeout", "0.3"], "import time; time.sleep(60)", "time limit"),
        (
            ["--max-memory", "100M"],
            "import time; x = b'x' * 300_000_000; time.sleep(60)",
            "100.0 MiB",
        ),
    ],
)
def test_a_watchdog_trip_is_recorded_with_its_reason(project, option, code, reason):
    assert reason in project("exec", *option, "--", sys.executable, "-c", code, status=3).err
    (record,) = project.records()
    assert record["outcome"] == "stopped"
    assert reason in record["error"]


def test_metrics_from_patterns_and_json_paths(project):
    project.write(
        "say.sh",
        """echo 'loss 9'; echo 'loss 2.5e-1'; echo 'speed nan' >&2\necho '{"a": [{"b": 4}]}'""",
    )
    project.plan("""
        [stages.s]
        kind = "command"
        argv = ["sh", "say.sh"]
        metrics = { loss = 'loss (\\S+)', b = "$.a[0].b", speed = 'speed (\\S+)', gone = "$.x" }
        [gates.speed]
        kind = "threshold"
        metric = "s.speed"
        min = 0
    """)
    assert "s.speed is missing, void or not a number" in project("run", status=1).out
    assert project.records()[0]["metrics"] == {"loss": 0.25, "b": 4, "speed": None, "gone": None}


def test_a_huge_metric_survives_the_ledger_and_the_receipt(project):
    project.plan("[stages.s]\nkind='command'\nargv=['echo', '3e19']\nmetrics={x='(\\S+)'}")
    project("run")
    project("ledger", "check")
    project("verify", "out/audit.receipt.json")


def test_secrets_and_home_paths_stay_out(project, monkeypatch, tmp_path):
    home = tmp_path / "home" / "someone"
    home.mkdir(parents=True)
    (home / "model.bin").write_text("x")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("SERVICE_TOKEN", "ambient-secret-1")
    monkeypatch.setenv("QUANTLEDGER_SIGNING_KEY", "the-signing-key")
    project.plan(f"""
        [stages.s]
        kind = "command"
        argv = ["sh", "-c", "env > seen", "{home}/model.bin", "--api-key", "flag-secret",
                "ambient-secret-1", "https://me:url-secret@127.0.0.1/", "--token=joined-secret"]
        env = {{ HF_TOKEN = "env-secret" }}
    """)
    project("run")
    stored = (project / ".quantledger/ledger.sqlite").read_bytes().decode("latin-1")
    public = stored + json.dumps(statement(project / "out/audit.receipt.json"))
    for private in ("someone", "-secret", "signing-key", str(tmp_path)):
        assert private not in public
    assert "HF_TOKEN=env-secret" in project.read("seen")
    assert "the-signing-key" not in project.read("seen")
    project.edit("audit.toml", "flag-secret", "other-secret")
    project("status", status=1)


def test_git_commit_and_dirty_flag(project):
    project.two_stages()
    git = ["git", "-C", project.root, "-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "x"]):
        subprocess.run([*git, *arguments], check=True)
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    project("exec", "--", "true")
    project.write("upper.sh", "changed")
    project("exec", "--", "true")
    found = [record["environment"]["git"] for record in project.records()]
    assert found == [{"commit": head, "dirty": False}, {"commit": head, "dirty": True}]


def test_what_appears_in_a_failed_commands_folder_is_kept_even_by_gc(project, caplog):
    project("exec", "--out", "d", "--", "sh", "-c", "mkdir d; echo mine > d/notes; false", status=3)
    assert "It is now" in caplog.text
    project("gc", "--yes")
    (kept,) = (project / ".quantledger/salvaged").rglob("notes")
    project("gc", "--yes", "--salvaged")
    assert not kept.exists()


def test_a_link_at_an_outputs_path_is_not_replaced(project):
    (project / "big").mkdir()
    (project / "m").symlink_to("big")
    assert "is a link" in project("exec", "--out", "m", "--", "mkdir", "m", status=2).err
    assert (project / "m").is_symlink()


def test_an_output_may_be_a_link_or_hold_a_cache_folder(project):
    project.write("in", "x")
    project.plan("""
        [stages.link]
        kind = "command"
        argv = ["ln", "-s", "in", "o"]
        outputs = ["o"]
        [stages.folder]
        kind = "command"
        argv = ["sh", "-c", "mkdir -p m/.cache; cp o m/.cache/x"]
        inputs = ["link"]
        outputs = ["m"]
    """)
    project("run")
    project("status")
    project.edit("audit.toml", "mkdir -p", "mkdir  -p")
    project("run")
    assert project.read("in") == "x"


def test_a_command_that_waits_for_its_own_output_is_refused(project):
    inner = [*COMMAND, "exec", "--out", "o", "--", "touch", "o"]
    assert (
        "the one that started it"
        in project("exec", "--timeout", 100, "--out", "o", "--", *inner, status=3).err
    )


def test_edits_copies_every_shard(project):
    for number in (1, 2):
        project.write(f"a-0000{number}-of-00002.gguf", str(number))
    project.plan("""
        inputs.a = "a-00001-of-00002.gguf"
        stages.s = { kind = "command", argv = ["true"], edits = { "b-00001-of-00002.gguf" = "a" } }
    """)
    project("run")
    assert project.read("b-00002-of-00002.gguf") == "2"


def test_a_signed_receipt_and_an_annotated_report_are_not_lost(done):
    done("keygen", "k")
    done("receipt", "-o", "out/audit.receipt.json", "--sign", "k.key")
    notes = done.write(
        "out/audit.report.md", done.read("out/audit.report.md") + "my notes"
    ).read_text()
    done("run")
    done("verify", "out/audit.receipt.json", "--key", "k.pub")
    assert notes in [path.read_text() for path in (done / ".quantledger/superseded").iterdir()]


def test_a_damaged_journal_blocks_nothing(done):
    done.write(f".quantledger/attempts/{'0' * 16}/journal.json", "")
    done("run")
