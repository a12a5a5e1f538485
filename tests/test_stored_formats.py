"""What users stored with an earlier release opens in this one. Never regenerate these fixtures."""

import shutil
from pathlib import Path

import pytest

RELEASES = sorted((Path(__file__).parent / "fixtures").glob("stored-by-*"))


@pytest.mark.parametrize("stored", RELEASES, ids=lambda folder: folder.name)
def test_its_ledger_lock_and_receipt_still_hold(project, stored):
    project.two_stages()
    project.write("out/upper.txt", "ONE TWO THREE\n")
    project.write("out/count.txt", "3\n")
    (project / ".quantledger").mkdir()
    shutil.copy(stored / "ledger.sqlite", project / ".quantledger")
    shutil.copy(stored / "audit.lock", project.root)
    receipt = stored / "receipt.json"

    project("ledger", "check", receipt)
    assert [record["stage"] for record in project.records()] == ["freeze audit", "upper", "count"]
    assert "frozen" in project("gate").out
    project(
        "verify", receipt, "--key", stored / "key.pub", "--plan", "audit.toml", "--artifacts", "."
    )
    assert "# Audit passed" in project("report", receipt).out


@pytest.mark.parametrize("stored", RELEASES, ids=lambda folder: folder.name)
def test_its_patch_still_applies(project, stored):
    project("patch", "apply", stored / "base.gguf", stored / "patch.gguf", "-o", "result.gguf")
    assert (project / "result.gguf").read_bytes() == (stored / "result.gguf").read_bytes()
