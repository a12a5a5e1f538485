"""A project folder, and the real command line run in it."""

import contextlib
import io
import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import typer

from quantledger.cli.app import app
from quantledger.cli.main import invoke, spread_calibration

COMMAND = [sys.executable, "-m", "quantledger"]

# Each stage notes that it ran in a file that no argument names.
PLAN = """
[inputs]
words = "data/words.txt"

[stages.upper]
kind = "command"
argv = ["sh", "upper.sh"]
inputs = ["words"]
outputs = ["out/upper.txt"]

[stages.count]
kind = "command"
argv = ["sh", "-c", "echo count >> runs; wc -w < out/upper.txt | tee out/count.txt"]
inputs = ["upper"]
outputs = ["out/count.txt"]
metrics = { words = '(\\d+)' }

[gates.short]
kind = "threshold"
metric = "count.words"
max = 10
"""
UPPER = "echo upper >> runs; tr a-z A-Z < data/words.txt > out/upper.txt\n"


def parse(arguments):
    """Raises if the command line is wrong. It runs nothing."""
    command, words = typer.main.get_command(app), spread_calibration(arguments)
    while hasattr(command, "commands"):
        _, command, words = command.resolve_command(typer.Context(command), words)
    with contextlib.suppress(typer.Exit):  # after --help
        command.make_context(command.name, words)


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    @property
    def json(self):
        return json.loads(self.out)


class Project:
    def __init__(self, root):
        self.root = Path(root)
        self.root.mkdir(parents=True, exist_ok=True)

    def __truediv__(self, name):
        return self.root / name

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    def read(self, name):
        return (self.root / name).read_text(encoding="utf-8")

    def plan(self, text):
        return self.write("audit.toml", textwrap.dedent(text))

    def edit(self, name, old, new):
        assert old in self.read(name)
        self.write(name, self.read(name).replace(old, new))

    def two_stages(self):
        self.write("data/words.txt", "one two three\n")
        self.write("upper.sh", UPPER)
        self.plan(PLAN)
        return self

    def runs(self):
        """The stages that ran since the last call."""
        names = self.read("runs").split() if (self / "runs").exists() else []
        (self / "runs").unlink(missing_ok=True)
        return names

    def __call__(self, *arguments, status=0):
        """In this process, which saves the start-up. Stages still run in real children."""
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        with (
            contextlib.chdir(self.root),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            found = invoke([str(argument) for argument in arguments])
        result = Result(found, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
        assert status in (None, found), result.text
        return result

    def start(self, *arguments, env=None):
        return subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            cwd=self.root,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def apart(self, *arguments, status=0, env=None):
        """In a process of its own."""
        process = self.start(*arguments, env=env)
        out, err = process.communicate(timeout=900)
        assert process.returncode == status, out + err
        assert "Traceback" not in err, err
        return Result(process.returncode, out, err)

    def records(self):
        return self("log", "--json", "-n", 0).json["records"][::-1]

    def causes(self, command="status"):
        found = self(command, "--json", status=None).json
        return [cause for each in found.get("stages") or found["gates"] for cause in each["causes"]]

    def verdicts(self):
        return {each["gate"]: each for each in self("gate", "--json", status=None).json["gates"]}
