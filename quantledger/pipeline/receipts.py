"""Makes receipts and detached signatures, and opens them again without trusting them."""

import base64
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from quantledger import __version__
from quantledger.errors import BadInput, Refused
from quantledger.formats import files
from quantledger.formats.strict_json import canonical, digest_json, parse_json, read_json
from quantledger.gates.audit import Audit
from quantledger.pipeline.locations import Location, describe
from quantledger.schemas.artifact import Artifact, Member
from quantledger.schemas.explain import explain
from quantledger.schemas.gates import Verdict
from quantledger.schemas.protocol import Protocol
from quantledger.schemas.receipt import (
    AUDIT_TYPE,
    PAYLOAD_TYPE,
    SIGNED_FILES_TYPE,
    STATEMENT_TYPE,
    Envelope,
    Receipt,
    SignedFiles,
)
from quantledger.schemas.record import Head

TOOL = f"quantledger {__version__}"


@dataclass(frozen=True)
class SigningKey:
    pem: bytes
    name: str


@dataclass(frozen=True)
class Sealed:
    """An envelope, decoded. Signatures are over these exact payload bytes."""

    payload: bytes
    signatures: list[bytes]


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
    statement = _statement(subjects(audit.protocol, audit.artifacts), AUDIT_TYPE, predicate)
    predicate["digest"] = digest_json(statement)
    return canonical(statement)


def sign_file(path: Path, key: SigningKey) -> Path:
    """Write a detached signature beside a file, a folder or the first shard of a split model."""
    path = Path(os.path.normpath(path.absolute()))
    artifact = describe({"": Location(path, path.name)}, cache=None).get("")
    if artifact is None or not artifact.files():
        raise BadInput(f"{path} does not exist, is empty, or lacks a shard.")
    statement = _statement(artifact.files(), SIGNED_FILES_TYPE, {"tool": TOOL})
    signature = path.with_name(f"{path.name}.sig")
    write_generated(signature, envelope(canonical(statement), key), is_envelope)
    return signature


def _statement(about: list[Member], kind: str, predicate: dict[str, Any]) -> dict[str, Any]:
    return {
        "_type": STATEMENT_TYPE,
        "subject": [{"name": file.name, "digest": {"sha256": file.sha256}} for file in about],
        "predicateType": kind,
        "predicate": predicate,
    }


def subjects(protocol: Protocol, artifacts: Mapping[str, Artifact]) -> list[Member]:
    """The release files. in-toto wants a subject, so with none it is the plan that is attested."""
    released = [artifacts[name] for name in protocol.release if name in artifacts]
    about = [file for artifact in released for file in artifact.files()]
    steps = digest_json([step.name for step in protocol.steps])
    return about or [Member(name="plan", sha256=steps, size=0)]


def envelope(payload: bytes, key: SigningKey | None = None) -> bytes:
    signatures = []
    if key is not None:
        from quantledger.ledger.signing import sign

        signatures.append(sign(payload, key.pem, key.name).model_dump())
    encoded = base64.b64encode(payload).decode()
    document = {"payloadType": PAYLOAD_TYPE, "payload": encoded, "signatures": signatures}
    return json.dumps(document, indent=2).encode() + b"\n"


def unseal(path: Path) -> Sealed:
    try:
        found = Envelope.model_validate(read_json(path))
    except ValidationError as error:
        raise BadInput(f"{path} is not a receipt: {explain(error, Envelope)}") from None
    try:
        return Sealed(_decode(found.payload), [_decode(each.sig) for each in found.signatures])
    except ValueError:
        raise Refused(f"{path} is damaged: its payload or a signature is not base64.") from None


def _decode(text: str) -> bytes:
    """DSSE allows both base64 alphabets."""
    return base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)


def open_statement(payload: bytes) -> Receipt | SignedFiles:
    try:
        statement = parse_json(payload, "Its payload")
    except BadInput as error:
        raise Refused(str(error)) from None
    kind = statement.get("predicateType") if isinstance(statement, dict) else None
    if kind not in (AUDIT_TYPE, SIGNED_FILES_TYPE):
        raise Refused(f"Its kind, {str(kind)[:80]}, is not one that {TOOL} knows.")
    model = Receipt if kind == AUDIT_TYPE else SignedFiles
    try:
        opened: Receipt | SignedFiles = model.model_validate(statement)
    except ValidationError as error:
        raise Refused(f"It does not follow the schema: {explain(error, model)}") from None
    if kind == AUDIT_TYPE and statement["predicate"].pop("digest") != digest_json(statement):
        raise Refused("It was edited: its content does not match its own digest.")
    return opened


def is_envelope(path: Path) -> bool:
    try:
        unseal(path)
    except (BadInput, Refused):
        return False
    return True


def require_ours(path: Path, is_ours: Callable[[Path], bool]) -> None:
    """A generated file replaces only an earlier one of its kind."""
    if path.exists() and not (path.is_file() and (path.stat().st_size == 0 or is_ours(path))):
        raise BadInput(
            f"{path} exists and quantledger did not write it, so it will not be replaced."
        )


def write_generated(path: Path, content: bytes, is_ours: Callable[[Path], bool]) -> None:
    if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
        return
    require_ours(path, is_ours)
    files.write(path, content)
