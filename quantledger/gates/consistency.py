"""Whether a receipt agrees with itself. Each function yields what is wrong."""

from collections import Counter
from collections.abc import Iterator

from quantledger.gates.audit import Audit
from quantledger.gates.frozen import drift
from quantledger.gates.judge import judge
from quantledger.schemas.gates import Verdict
from quantledger.schemas.protocol import Protocol
from quantledger.schemas.receipt import AuditPredicate
from quantledger.schemas.record import NO_PREVIOUS


def chain_faults(predicate: AuditPredicate) -> Iterator[str]:
    """A receipt holds only the records that it uses, so only neighbours can be linked."""
    own = [record for record in predicate.records if record.hash not in predicate.origins]
    hashes = {0: NO_PREVIOUS} | {record.number: record.hash for record in own}
    if len(hashes) != len(own) + 1:
        yield "Two records have the same number."
    for record in own:
        if hashes.get(record.number - 1, record.previous) != record.previous:
            yield f"Record {record.number} does not follow record {record.number - 1}."
    head = predicate.head
    if own and (head is None or head.number < max(hashes)):
        yield "It holds a record that is newer than the ledger's head."
    elif head and hashes.get(head.number, head.hash) != head.hash:
        yield f"Record {head.number} is not the ledger's head that it names."
    if set(predicate.evidence.values()) != {record.hash for record in predicate.records}:
        yield "The records that it holds are not those that its stages cite."


def link_faults(predicate: AuditPredicate) -> Iterator[str]:
    """Each stage that is said to be fresh read exactly what the stage before it wrote."""
    steps = predicate.protocol.steps
    for names in ([step.name for step in steps], [n for s in steps for n in s.outputs.values()]):
        yield from (f'"{name}" is there twice.' for name, n in Counter(names).items() if n > 1)
    admitted = {cause.stage for verdict in predicate.verdicts for cause in verdict.causes}
    for stage, causes in Audit.of_receipt(predicate).causes.items():
        if causes and stage not in admitted:
            yield f"{stage} is shown as fresh, but {causes[0].message}."


def verdict_faults(predicate: AuditPredicate) -> Iterator[str]:
    claimed = {verdict.gate: verdict for verdict in predicate.verdicts}
    judged = {verdict.gate: verdict for verdict in judge(Audit.of_receipt(predicate))}
    if len(claimed) != len(predicate.verdicts) or claimed.keys() != judged.keys():
        yield "Its verdicts are not one for each of its gates."
        return
    for name, verdict in judged.items():
        # Not the reasons: their wording may differ between versions.
        if _substance(verdict) != _substance(claimed[name]):
            yield (
                f'It says that "{name}" {claimed[name].outcome}, but by its records that gate'
                f" {verdict.outcome}, with {len(verdict.labels)} labels: {verdict.reasons[0]}"
            )


def _substance(verdict: Verdict) -> tuple[object, ...]:
    return verdict.outcome, verdict.override, sorted(label.subject for label in verdict.labels)


def plan_faults(shown: Protocol, planned: Protocol) -> Iterator[str]:
    """A gate means little without the stages that it judges, so they must match too."""
    for name in sorted(shown.gates.keys() | planned.gates.keys()):
        if shown.gates.get(name) != planned.gates.get(name):
            yield f'The gate "{name}" is not as the plan has it.'
    # An arm's steps depend on whether it could share its original's baseline.
    before, now = (
        {step.name: (step.kind, step.chosen, step.names) for step in protocol.steps}
        for protocol in (shown, planned)
    )
    for name in [] if planned.arm else sorted(before.keys() | now.keys()):
        if before.get(name) != now.get(name):
            yield f'The stage "{name}" is not as the plan has it.'
    # Where steps were compared, only the inputs' addresses are left.
    yield from drift(
        planned.settings, shown.settings, () if planned.arm else ("stages", "gates", "release")
    )
    theirs, ours = (each.arm and (each.arm.lock, each.arm.changes) for each in (shown, planned))
    if theirs != ours:
        yield "It is not matched to the same original as the plan is."
    if planned.lock and shown.lock != planned.lock:
        yield "It was not made under the plan's lock file."
    for name, provenance in planned.declared.items():
        if shown.declared.get(name) != provenance:
            yield f'What it declares of "{name}" is not what the plan does.'
    if sorted(shown.release) != sorted(planned.release):
        yield "Its release files are not the plan's."
