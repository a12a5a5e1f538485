import os

import pytest
from hypothesis import settings

from tests.cli_runner import Project

# Tests share few cores with child processes; spinning thread pools would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    monkeypatch.delenv("QUANTLEDGER_SIGNING_KEY", raising=False)
    return Project(tmp_path / "pro ject é")


@pytest.fixture
def done(project):
    """A project of two command stages that has been run."""
    project.two_stages()("run")
    project.runs()
    return project
