import os
import shutil
import stat

import pytest

from quantledger.ledger import hashing
from quantledger.stages.command import Command
from tests.cli_runner import Project


def summary(causes):
    return [(cause["stage"], cause["kind"], cause["name"]) for cause in causes]


def test_a_second_run_runs_nothing_and_writes_the_same_receipt(done):
    receipt = done.read("out/audit.receipt.json")
    assert [stage["action"] for stage in done("run", "--json").json["stages"]] == ["reused"] * 2
    assert done.runs() == []
    assert done.read("out/audit.receipt.json") == receipt


def test_a_run_with_nothing_to_do_reads_no_artifact(done, monkeypatch):
    monkeypatch.setattr(hashing, "_read", lambda path, *_: pytest.fail(f"read {path}"))
    done("run")
    done("status")
    done("gate")


def test_no_artifact_is_hashed_twice_in_one_run(project, monkeypatch):
    read, real = [], hashing._read
    monkeypatch.setattr(
        hashing, "_read", lambda path, *rest: read.append(path) or real(path, *rest)
    )
    project.two_stages()("run")
    assert project / "out/upper.txt" in read
    assert len(read) == len(set(read))


@pytest.mark.parametrize("command", ["status", "gate"])
def test_a_changed_input_is_named_with_both_digests(done, command):
    done.write("data/words.txt", "four\n")
    first, second = done.causes(command)
    assert summary([first, second]) == [("upper", "input", "words"), ("count", "upstream", "upper")]
    assert first["recorded"] == "sha256:" + done.records()[0]["inputs"]["inputs[0]"]["sha256"]
    assert first["now"] not in (None, first["recorded"])
    shown = done(command, status=1).out
    assert 'upper is stale: its input "words" changed' in shown
    assert first["now"][:20] in shown


def test_other_bytes_with_the_same_size_and_mtime_are_stale(done):
    path = done / "data/words.txt"
    before = path.stat()
    path.write_text("one two THREE\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_mtime_ns) == (before.st_size, before.st_mtime_ns)
    done("gate", status=1)


def test_crlf_is_other_bytes(done):
    (done / "data/words.txt").write_bytes(b"one two three\r\n")
    done("gate", status=1)


def test_touching_a_file_changes_nothing(done):
    (done / "data/words.txt").touch()
    (done / "out/upper.txt").touch()
    done("run")
    assert done.runs() == []


def test_a_rebuilt_input_with_the_same_bytes_leaves_its_reader_fresh(done):
    done.write("data/words.txt", "ONE two three\n")
    done("run")
    assert done.runs() == ["upper"]


def test_a_deleted_output_is_rebuilt_alone(done):
    (done / "out/upper.txt").unlink()
    assert ("upper", "output", "upper") in summary(done.causes())
    done("run")
    assert done.runs() == ["upper"]


def test_editing_a_script_that_an_argument_names(done):
    done.edit("upper.sh", "echo upper", "echo  upper")
    assert summary(done.causes("gate"))[0] == ("upper", "input", "./upper.sh")
    done("run")
    assert done.runs() == ["upper"]


def test_a_file_named_after_an_equals_sign_or_in_env_is_an_input(project):
    project.write("a.cfg", "1")
    project.write("b.cfg", "1")
    project.plan("""
        [stages.s]
        kind = "command"
        argv = ["true", "--config=a.cfg"]
        env = { PROFILE = "b.cfg" }
    """)
    project("run")
    project.write("a.cfg", "2")
    project.write("b.cfg", "2")
    assert {cause["name"] for cause in project.causes()} == {"./a.cfg", "./b.cfg"}


def test_an_argument_that_names_another_stages_output_orders_the_stages(project):
    project.plan("""
        [stages.second]
        kind = "command"
        argv = ["cp", "made/a", "b"]
        outputs = ["b"]
        [stages.first]
        kind = "command"
        argv = ["sh", "-c", "mkdir made; echo x > made/a"]
        outputs = ["made"]
    """)
    project("run")
    assert [record["stage"] for record in project.records()] == ["first", "second"]


def test_another_executable_on_path_is_stale_here_but_not_for_gate(project, monkeypatch):
    tool = project.write("bin/tool", "#!/bin/sh\necho 1\n")
    tool.chmod(tool.stat().st_mode | stat.S_IXUSR)
    monkeypatch.setenv("PATH", f"{tool.parent}{os.pathsep}{os.environ['PATH']}")
    project.plan('[stages.s]\nkind = "command"\nargv = ["tool"]')
    project("run")
    project.write("bin/tool", "#!/bin/sh\necho 2\n")
    assert summary(project.causes()) == [("s", "program", "tool")]
    project("gate")
    assert project("run", "--json").json["stages"][0]["action"] == "ran"


def test_a_changed_config_key_is_named_with_both_values(done):
    done.edit("audit.toml", '"upper.sh"]', '"upper.sh"]\nenv = { MODE = "loud" }')
    cause = done.causes()[0]
    assert (cause["name"], cause["recorded"], cause["now"]) == ("env.MODE", None, "loud")


def test_comments_key_order_and_names_change_nothing(done):
    done.edit(
        "audit.toml",
        'kind = "command"\nargv = ["sh", "upper.sh"]',
        'argv = ["sh", "upper.sh"]\n# why\nkind = "command"',
    )
    done.edit("audit.toml", 'words = "data', 'text = "data')
    done.edit("audit.toml", '["words"]', '["text"]')
    done.edit("audit.toml", "stages.upper", "stages.loud")
    done.edit("audit.toml", '["upper"]', '["loud"]')
    done("run")
    assert done.runs() == []


def test_a_new_stage_version_is_stale(done, monkeypatch):
    monkeypatch.setattr(Command, "version", 2)
    cause = done.causes("gate")[0]
    assert (cause["kind"], cause["recorded"], cause["now"]) == ("version", 1, 2)


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_a_moved_or_cloned_project_is_fresh(done, tmp_path, carry):
    carry(done.root, tmp_path / "elsewhere")
    elsewhere = Project(tmp_path / "elsewhere")
    elsewhere("run")
    assert elsewhere.runs() == []


def test_a_symlink_is_followed_and_retargeting_it_is_stale(project):
    project.two_stages()
    (project / "data/words.txt").rename(project / "blob1")
    project.write("blob2", "other words\n")
    (project / "data/words.txt").symlink_to(project / "blob1")
    project("run")
    (project / "data/words.txt").unlink()
    (project / "data/words.txt").symlink_to(project / "blob2")
    assert summary(project.causes())[0] == ("upper", "input", "words")


@pytest.fixture
def sharded(project):
    for number in (1, 2, 3):
        project.write(f"m-0000{number}-of-00003.gguf", f"shard {number}")
    project.write("m-00001-of-00003.gguf.experts", "experts")
    project.plan("""
        [inputs]
        model = { path = "m-00001-of-00003.gguf", side = [".experts"] }
        [stages.s]
        kind = "command"
        argv = ["true"]
        inputs = ["model"]
    """)
    project("run")
    return project


def test_two_shards_that_swap_names_are_refused(sharded):
    sharded.write("m-00002-of-00003.gguf", "shard 3")
    sharded.write("m-00003-of-00003.gguf", "shard 2")
    assert "m-00002-of-00003.gguf, m-00003-of-00003.gguf" in sharded("gate", status=1).out


@pytest.mark.parametrize("name", ["m-00003-of-00003.gguf", "m-00001-of-00003.gguf.experts"])
def test_a_missing_shard_or_side_file_is_refused(sharded, name):
    (sharded / name).unlink()
    sharded("gate", status=1)
    assert f"{name} does not exist" in sharded("run", status=2).err


def test_a_folder_is_its_files_by_name(project):
    project.write("texts/a.txt", "a")
    project.plan(
        '[inputs]\nt = "texts/"\n[stages.s]\nkind = "command"\nargv = ["true"]\ninputs = ["t"]'
    )
    project("run")
    project.write("texts/.DS_Store", "litter")
    project("gate")
    (project / "texts/a.txt").rename(project / "texts/b.txt")
    project("gate", status=1)


def test_going_back_to_an_earlier_config_reuses_its_result(done):
    done.edit("upper.sh", "tr a-z A-Z", "tr ' ' _")
    done("run")
    assert done.runs() == ["upper", "count"]
    done.edit("upper.sh", "tr ' ' _", "tr a-z A-Z")
    done("gate", status=1)
    assert [stage["action"] for stage in done("run", "--json").json["stages"]] == ["restored"] * 2
    assert done.runs() == []
    assert done.read("out/upper.txt") == "ONE TWO THREE\n"


def test_a_damaged_superseded_result_is_made_again(done):
    done.write("data/words.txt", "four five six\n")
    done("run")
    digest = done.records()[0]["outputs"]["out/upper.txt"]["sha256"]
    done.edit(f".quantledger/superseded/{digest}", "ONE", "rot")
    done.write("data/words.txt", "one two three\n")
    done("run")
    assert done.read("out/upper.txt") == "ONE TWO THREE\n"


def test_gc_shows_first_and_frees_only_what_is_ours(done):
    done.write("data/words.txt", "four\n")
    done("run")
    foreign = done.write(".quantledger/results/notes.txt", "mine")
    assert 'superseded output of "upper"' in done("gc").out
    assert (
        len(list((done / ".quantledger/superseded").iterdir())) == 4
    )  # with the receipt and report
    records = done.records()
    done("gc", "--yes")
    assert list((done / ".quantledger/superseded").iterdir()) == []
    assert foreign.exists()
    assert done.records() == records
    done("gate")


def test_why_finds_a_file_under_any_name(done):
    shutil.copy(done / "out/count.txt", done / "renamed.bin")
    lines = done("why", "renamed.bin").out.splitlines()
    assert "← count (command, record 2)" in lines[0]
    assert lines[1].startswith("└─ inputs[0]: out/upper.txt")
    assert lines[2].startswith("   ├─ argv[1]: upper.sh")
    assert lines[3].startswith("   └─ inputs[0]: data/words.txt")
    done.write("renamed.bin", "never seen")
    assert "No record mentions" in done("why", "renamed.bin", status=1).err


def test_status_and_gate_create_nothing(project):
    project.two_stages()
    project("status", status=1)
    project("gate", status=1)
    assert not (project / ".quantledger").exists()


def test_a_declared_folder_that_an_argument_names_is_an_input(project):
    project.write("data/a", "1")
    project.plan('inputs.d = "data"\nstages.s = { kind = "command", argv = ["ls", "data"] }')
    project("run")
    project.write("data/a", "2")
    project("gate", status=1)


def test_the_names_and_order_of_a_commands_inputs_change_nothing(project):
    project.write("a", "1")
    project.write("b", "2")
    plan = 'inputs = {{ {0} = "a", m = "b" }}\n'
    plan += 'stages.s = {{ kind = "command", argv = ["true"], inputs = {1} }}'
    project.plan(plan.format("first", ["first", "m"]))
    project("run")
    project.plan(plan.format("z", ["m", "z"]))
    project("status")
