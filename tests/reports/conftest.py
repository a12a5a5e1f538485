import shutil

import pytest

from tests.tiny_audit import write_tiny_audit


@pytest.fixture(scope="session")
def _audited(tmp_path_factory):
    project = write_tiny_audit(tmp_path_factory.mktemp("audited"))
    project("run")
    return project


@pytest.fixture
def audited(_audited, project):
    """A copy of a real audit of a tiny model, which has been run."""
    shutil.copytree(_audited.root, project.root, dirs_exist_ok=True)
    return project
