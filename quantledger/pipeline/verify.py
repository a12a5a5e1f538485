"""Checks a receipt with no ledger and no engine. It never executes anything."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from quantledger.errors import BadInput, Refused
from quantledger.formats.strict_json import digest_json, parse_json
from quantledger.gates import consistency
from quantledger.gates.audit import Audit
from quantledger.ledger.keys import digest_of_members, hash_of, key_of, recipe_of
from quantledger.pipeline.envelopes import Sealed, unseal
from quantledger.pipeline.file_checks import Wanted, check_files
from quantledger.pipeline.receipts import TOOL, subjects
from quantledger.schemas.explain import explain
from quantledger.schemas.gates import Check, all_accepted
from quantledger.schemas.protocol import Protocol
from quantledger.schemas.receipt import (
    AUDIT_TYPE,
    SIGNED_FILES_TYPE,
    AuditPredicate,
    Receipt,
    SignedFiles,
)


@dataclass(frozen=True)
class Demands:
    """What the verifier brings from outside the receipt."""

    key: Path | None = None
    artifacts: str | None = None
    """A folder, or an `hf://` address."""
    plan: Protocol | None = None


@dataclass(frozen=True)
class Verification:
    checks: list[Check]
    """Of the receipt itself."""
    gates: list[Check]
    receipt: Receipt | None

    @property
    def passed(self) -> bool:
        return all_accepted(self.checks + self.gates)


def verify(path: Path, demands: Demands) -> Verification:
    try:
        sealed = unseal(path)
        statement = _open_statement(sealed.payload)
    except Refused as refusal:
        return Verification([_failed("content", refusal)], [], None)
    if isinstance(statement, SignedFiles):
        return _verify_signed_files(path, sealed, statement, demands)

    predicate = statement.predicate
    checks = [*_consistency(statement), _signature(sealed, demands.key)]
    if demands.plan is not None:
        faults = consistency.plan_faults(predicate.protocol, demands.plan)
        checks.append(_check("plan", faults, "Its gates and stages are the plan's."))
    if demands.artifacts is None:
        checks.append(_unchecked("files", "No file was checked; give --artifacts DIR."))
    else:
        checks.append(check_files(list(_wanted(predicate)), demands.artifacts))
    return Verification(checks, [Check.of(verdict) for verdict in predicate.verdicts], statement)


def sound_receipt(path: Path) -> Receipt:
    """A receipt that agrees with itself, whatever its verdicts are."""
    try:
        statement = _open_statement(unseal(path).payload)
    except Refused as refusal:
        raise Refused(f"{path} fails its check of content. {refusal}") from None
    if isinstance(statement, SignedFiles):
        raise BadInput(f"{path} is a detached signature, not a receipt.")
    for check in _consistency(statement):
        if check.outcome == "failed":
            raise Refused(f"{path} fails its check of {check.name}. {check.details[0]}")
    return statement


def _open_statement(payload: bytes) -> Receipt | SignedFiles:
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


def _verify_signed_files(
    path: Path, sealed: Sealed, statement: SignedFiles, demands: Demands
) -> Verification:
    if demands.key is None or demands.plan is not None:
        raise BadInput(f"{path} is a detached signature: check it with --key, and with no --plan.")
    wanted = [
        Wanted(each.name, each.digest.sha256, None, True, each.name.partition("/")[0])
        for each in statement.subject
    ]
    files = check_files(wanted, demands.artifacts or str(path.parent))
    return Verification([_signature(sealed, demands.key), files], [], None)


def _consistency(receipt: Receipt) -> list[Check]:
    predicate = receipt.predicate
    return [
        _check("content", _content_faults(receipt), "It follows the schema and its own digest."),
        _check(
            "chain",
            [*_record_faults(predicate), *consistency.chain_faults(predicate)],
            f"Its {len(predicate.records)} records match their hashes, keys and neighbours.",
        ),
        _check("links", consistency.link_faults(predicate), "Outputs and inputs link up as shown."),
        _check(
            "verdicts", consistency.verdict_faults(predicate), "Judged again, they are the same."
        ),
    ]


def _content_faults(receipt: Receipt) -> Iterator[str]:
    predicate = receipt.predicate
    expected = [(file.name, file.sha256) for file in subjects(Audit.of_receipt(predicate))]
    if [(subject.name, subject.digest.sha256) for subject in receipt.subject] != expected:
        yield "Its subjects are not its release files."
    for name, artifact in predicate.artifacts.items():
        if artifact.layout != "file" and digest_of_members(artifact.members) != artifact.sha256:
            yield f'The files of "{name}" do not add up to its digest.'


def _record_faults(predicate: AuditPredicate) -> Iterator[str]:
    for record in predicate.records:
        if hash_of(record.as_stored()) != record.hash:
            yield f"Record {record.number} was edited."
        elif key_of(recipe_of(record, record.inputs), record.environment.identity) != record.key:
            yield f"The key of record {record.number} is not that of its config and inputs."


def _signature(sealed: Sealed, key: Path | None) -> Check:
    if key is None:
        state = "It is signed" if sealed.signatures else "It is not signed"
        return _unchecked(
            "signature", f"{state}, and authorship was not checked; give --key NAME.pub."
        )
    from quantledger.ledger.signing import require_signature

    try:
        key_id = require_signature(sealed.payload, sealed.signatures, key)
    except Refused as refusal:
        return _failed("signature", refusal)
    return _check("signature", [], f"Signed with the key in {key} ({key_id[:16]}).")


def _wanted(predicate: AuditPredicate) -> Iterator[Wanted]:
    steps = predicate.protocol.steps
    private = {name for step in steps if step.private for name in step.outputs.values()}
    for name, artifact in predicate.artifacts.items():
        released = name in predicate.protocol.release
        if released or name not in private:
            whole = None if artifact.layout == "file" else artifact.path
            yield from (Wanted(f.name, f.sha256, f.size, released, whole) for f in artifact.files())


def _check(name: str, faults: Iterable[str], otherwise: str) -> Check:
    found = list(faults)
    return Check(name=name, outcome="failed" if found else "passed", details=found or [otherwise])


def _failed(name: str, refusal: Refused) -> Check:
    return Check(name=name, outcome="failed", details=[str(refusal)])


def _unchecked(name: str, detail: str) -> Check:
    return Check(name=name, outcome="unchecked", details=[detail])
