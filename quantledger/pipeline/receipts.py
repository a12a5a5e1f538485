"""Makes the in-toto Statements of receipts and of detached signatures."""

import os
from pathlib import Path
from typing import Any

from quantledger import __version__
from quantledger.errors import BadInput
from quantledger.formats.strict_json import canonical, digest_json
from quantledger.gates.audit import Audit
from quantledger.pipeline.envelopes import SigningKey, is_envelope, seal
from quantledger.pipeline.generated import write_generated
from quantledger.pipeline.locations import Location, describe_one
from quantledger.schemas.artifact import Member
from quantledger.schemas.gates import Verdict
from quantledger.schemas.receipt import (
    AUDIT_TYPE,
    SIGNED_FILES_TYPE,
    STATEMENT_TYPE,
)
from quantledger.schemas.record import Head

TOOL = f"quantledger {__version__}"


def audit_statement(audit: Audit, verdicts: list[Verdict], head: Head | None) -> bytes:
    """The same audit always gives the same bytes."""
    entries = sorted(audit.entries.values(), key=lambda e: (e.origin or "", e.record.number))
    predicate = {
        "tool": TOOL,
        "protocol": audit.protocol.model_dump(mode="json"),
        "artifacts": {name: each.model_dump(mode="json") for name, each in audit.artifacts.items()},
        "records": list({e.record.hash: e.record.as_stored() for e in entries}.values()),
        "evidence": {name: entry.record.hash for name, entry in audit.entries.items()},
        "origins": {entry.record.hash: entry.origin for entry in entries if entry.origin},
        "scorings": dict(audit.scorings),
        "head": head and head.model_dump(),
        "verdicts": [verdict.model_dump(mode="json") for verdict in verdicts],
    }
    statement = _statement(subjects(audit), AUDIT_TYPE, predicate)
    predicate["digest"] = digest_json(statement)
    return canonical(statement)


def sign_file(path: Path, key: SigningKey) -> Path:
    """Write a detached signature beside a file, a folder or the first shard of a split model."""
    path = Path(os.path.normpath(path.absolute()))
    artifact = describe_one(Location(path, path.name), cache=None)
    if artifact is None or not artifact.files():
        raise BadInput(f"{path} does not exist, is empty, or lacks a shard.")
    statement = _statement(artifact.files(), SIGNED_FILES_TYPE, {"tool": TOOL})
    signature = path.with_name(f"{path.name}.sig")
    write_generated(signature, seal(canonical(statement), key), is_envelope)
    return signature


def _statement(about: list[Member], kind: str, predicate: dict[str, Any]) -> dict[str, Any]:
    return {
        "_type": STATEMENT_TYPE,
        "subject": [{"name": file.name, "digest": {"sha256": file.sha256}} for file in about],
        "predicateType": kind,
        "predicate": predicate,
    }


def subjects(audit: Audit) -> list[Member]:
    """The release files. in-toto wants a subject, so with none it is the plan that is attested."""
    # Two names in a plan can stand for one file.
    about = dict.fromkeys(file for artifact in audit.released.values() for file in artifact.files())
    steps = digest_json([step.name for step in audit.protocol.steps])
    return list(about) or [Member(name="plan", sha256=steps, size=0)]
