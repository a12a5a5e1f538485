"""Finds the outside programs that tests compare with or drive."""

import os
import shutil
from pathlib import Path

import pytest

INSTALLED_BY_CI = Path(__file__).parent.parent / ".tools" / "bin"


def tool(name):
    found = shutil.which(name, path=INSTALLED_BY_CI) or shutil.which(name)
    if found is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{name} is not installed; .ci/run shows how to get it")
    return found
