"""Counts how often a test split has been scored, by any plan or command of this ledger."""

from quantledger.gates.audit import Audit
from quantledger.ledger.store import Ledger
from quantledger.schemas.artifact import Relation
from quantledger.schemas.protocol import SELECTION_ROLE


def count_scorings(audit: Audit, ledger: Ledger) -> dict[str, int]:
    """For each text that a selected model is scored on."""
    tests = {
        step.name.partition("/")[0]
        for step in audit.protocol.steps
        if any(role.startswith(SELECTION_ROLE) for role in step.inputs)
    }
    cuts = [audit.steps.get(f"{stage}/windows") for stage in sorted(tests)]
    texts = [cut.inputs["text"].source for cut in cuts if cut]
    return {
        text: _count(audit.artifacts[text].sha256, ledger)
        for text in texts
        if text in audit.artifacts
    }


def _count(text: str, ledger: Ledger) -> int:
    scorings, digests = set(), [text]
    for digest in digests:
        for entry in ledger.mentioning(digest, produced=False):
            record = entry.record
            if record.kind in ("windows", "drop-overlap"):
                digests += [o.sha256 for o in record.outputs.values() if o.sha256 not in digests]
            elif record.outcome == "succeeded" and any(
                read.relation == Relation.CANDIDATE for read in record.inputs.values()
            ):
                scorings.add(record.hash)
    return len(scorings)
