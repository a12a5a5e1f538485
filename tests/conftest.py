import os
import shutil
import signal

import pytest
from hypothesis import settings

from tests.cli_runner import Project
from tests.tiny_audit import write_tiny_audit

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


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    project = write_tiny_audit(tmp_path_factory.mktemp("audited"))
    project("run")
    return project


@pytest.fixture
def audited(finished, project):
    """A copy of a real audit of a tiny model, which has been run."""
    shutil.copytree(finished.root, project.root, dirs_exist_ok=True)
    return project


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, and the children that tests interrupt
    # would inherit that. A handler is reset to the default in them.
    signal.signal(signal.SIGINT, signal.default_int_handler)
