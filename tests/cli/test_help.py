"""`--help`, the reference that is made from it, and completion in real shells."""

import os
import pty
import select
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import typer

from quantledger.cli import reference
from quantledger.cli.app import app
from quantledger.cli.help import examples_of
from tests import stock
from tests.cli_runner import parse
from tests.doc_pages import ROOT, CommandLine

TOP = typer.main.get_command(app)
COMMANDS = {"": TOP} | TOP.commands | dict(reference.leaves(TOP.commands.values()))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_argument_and_has_an_example_that_parses(project, name):
    command, words = COMMANDS[name], name.split()
    assert [each.name for each in command.params if not each.help] == []
    shown = project(*words, "--help").out
    assert examples_of(command)
    for example in examples_of(command):
        assert example in shown
        arguments = CommandLine.of(example).arguments
        assert arguments[: len(words)] == words
        parse(arguments)


@pytest.mark.parametrize("line", ["heal q4.gguf -o x", "ledger export --into x", "mend"])
def test_a_wrong_example_would_be_noticed(line):
    with pytest.raises(typer.TyperException):
        parse(line.split())


def test_every_command_takes_json():
    leaves = reference.leaves(TOP.commands.values())
    assert [name for name, each in leaves if ["--json"] not in [p.opts for p in each.params]] == []


def test_the_reference_has_not_drifted():
    assert (ROOT / "docs/commands.md").read_text() == reference.render(), "run `make commands`"


def test_help_imports_no_heavy_library():
    argv = [sys.executable, "-X", "importtime", "-m", "quantledger", "--help"]
    lines = subprocess.run(argv, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert not imported & {"numpy", "pydantic", "rich", "sqlalchemy", "huggingface_hub"}


def typed_into(shell, keys, project, until):
    """What an interactive shell shows for these keys."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    env = {"HOME": str(project.root), "PATH": path, "TERM": "dumb", "LANG": "C.UTF-8"}
    ours, theirs = pty.openpty()
    argv, attach = [stock.tool(shell), "-i"], partial(os.login_tty, theirs)
    with subprocess.Popen(argv, cwd=project.root, env=env, preexec_fn=attach) as sh:
        os.write(ours, keys.encode())
        shown, deadline = b"", time.monotonic() + 60
        while until.encode() not in shown and time.monotonic() < deadline:
            if select.select([ours], [], [], 1)[0]:
                shown += os.read(ours, 4096)
        sh.kill()
    os.close(ours)
    os.close(theirs)
    return shown.decode()


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_a_shell_completes_commands_options_and_files(project, shell):
    project.write(".zshrc", "")
    # Without this, fish leaves a process behind that reads every manual page.
    (project / ".local/share/fish/generated_completions").mkdir(parents=True)
    project.write("some-model.gguf", "")
    installing = "quantledger --install-completion; exit\n"
    assert "installed in" in typed_into(shell, installing, project, "installed in")
    loading = "\t" if shell == "zsh" else ""
    # Ctrl-A goes back to the start of the line, so that it is printed and not run.
    keys = f"quantledger pat{loading}\texp\tsome-\t--max-m\t\x01printf '<%s>' \n"
    expected = "<quantledger><patch><export><some-model.gguf><--max-memory>"
    assert expected in typed_into(shell, keys, project, expected)
