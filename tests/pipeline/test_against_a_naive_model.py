"""Gates pass exactly when reading every file again says that they should."""

import os
import shutil
import signal
import tempfile
import time
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.cli_runner import Project

PLAN = """
[inputs]
words = "words"
[stages.upper]
kind = "command"
argv = ["sh", "-c", "tr a-z A-Z < words > upper; [ -z $HANG ] || { touch started; sleep 600; }"]
inputs = ["words"]
outputs = ["upper"]
[stages.twice]
kind = "command"
argv = ["sh", "-c", "cat upper upper > twice"]
inputs = ["upper"]
outputs = ["twice"]
"""
FILES = st.sampled_from(["words", "words", "upper", "twice"])
TEXTS = st.sampled_from(["aa", "AA", "bb", "BB"])


class Audits(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.project = Project(self.folder / "0")
        self.project.plan(PLAN)
        self.project.write("words", "aa")
        self.measured = set()
        """The inputs on which the whole plan has run."""

    def teardown(self):
        shutil.rmtree(self.folder)

    def content(self, name):
        return self.project.read(name) if (self.project / name).exists() else None

    def should_pass(self):
        words = self.content("words")
        outputs = (self.content("upper"), self.content("twice"))
        return words in self.measured and outputs == (words.upper(), words.upper() * 2)

    @initialize()
    def first_run(self):
        self.run()

    @rule(name=FILES, text=TEXTS, hide=st.booleans())
    def edit(self, name, text, hide):
        path = self.project / name
        before = path.stat() if path.exists() else None
        path.write_text(text)
        if hide and before:
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    @rule(name=FILES)
    def touch(self, name):
        if (self.project / name).exists():
            (self.project / name).touch()

    @rule(source=FILES, target_name=FILES)
    def rename(self, source, target_name):
        if (self.project / source).exists():
            (self.project / source).replace(self.project / target_name)

    @rule()
    def move_the_project(self):
        self.project = Project(
            self.project.root.rename(self.folder / f"{int(self.project.root.name) + 1}")
        )

    @rule(name=FILES)
    def delete(self, name):
        (self.project / name).unlink(missing_ok=True)

    @rule()
    def run(self):
        uppers = {words.upper() for words in self.measured}
        recorded = uppers | {upper * 2 for upper in uppers} | {None}
        before = [self.content("upper"), self.content("twice")]
        if self.content("words") is None or not recorded.issuperset(before):
            self.project("run", status=2)
            assert [self.content("upper"), self.content("twice")] == before
        else:
            self.project("run")
            self.measured.add(self.content("words"))
            assert self.should_pass()

    @precondition(lambda self: self.should_pass())
    @rule()
    def kill(self):
        words = self.content("words")
        self.project.write("words", "never finished")
        process = self.project.start("run", env={"HANG": "1"})
        while not (self.project / "started").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
        process.communicate()
        (self.project / "started").unlink()
        self.project("gate", status=1)
        self.project.write("words", words)
        assert self.should_pass()

    @invariant()
    def gates_agree(self):
        self.project("gate", status=0 if self.should_pass() else 1)


TestAudits = Audits.TestCase
TestAudits.settings = settings(
    max_examples=int(os.environ.get("HISTORIES", "15")), stateful_step_count=14
)
