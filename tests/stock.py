"""Finds stock llama.cpp programs, the oracles for what we read and write."""

import os
import shutil
from pathlib import Path

import pytest

INSTALLED_BY_CI = Path(__file__).parent.parent / ".tools" / "bin"


def tool(name):
    found = shutil.which(name, path=INSTALLED_BY_CI) or shutil.which(name)
    if found is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{name} is not installed; `make tools` gets it from conda-forge")
    return found
