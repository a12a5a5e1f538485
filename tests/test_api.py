"""The examples of docs/python.md, run as scripts."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from quantledger import api
from quantledger.errors import BadInput, StageFailed
from tests.tiny_audit import write_tiny_audit

PAGE = (Path(__file__).parent.parent / "docs/python.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=["plans", "one stage", "a function"])
def test_an_example_runs_and_records_nothing_new_the_second_time(project, example):
    write_tiny_audit(project.root).two_stages().write("example.py", example)
    counts = []
    for _ in range(2):
        subprocess.run([sys.executable, "example.py"], cwd=project.root, check=True)
        counts.append(len(project.records()))
    assert counts[0] == counts[1] > 0


def test_editing_a_functions_file_makes_it_stale(project):
    project.write("f.py", "def answer():\n    return {'n': 1}\n")
    project.plan('[stages.s]\nkind = "function"\nfile = "f.py"\nname = "answer"')
    assert api.Project(project.root).run().passed
    project.write("f.py", "def answer():\n    return 1 / 0\n")
    assert not api.Project(project.root).gate().passed
    with pytest.raises(StageFailed, match="ZeroDivisionError"):
        api.Project(project.root).run()


def test_a_function_that_cannot_be_imported_is_refused(project):
    with pytest.raises(BadInput, match="top level"):
        api.Project(project.root).record(lambda: None)
