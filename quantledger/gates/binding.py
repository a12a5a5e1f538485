"""The gates `fresh` and `bound`: the evidence is about these files, and compares like with like."""

from collections.abc import Iterator

from quantledger.gates import equivalence, speed
from quantledger.gates.audit import Audit, Finding, NoEvidence
from quantledger.gates.freshness import input_causes
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.gates import Label
from quantledger.schemas.protocol import Step
from quantledger.schemas.record import Record


def fresh(audit: Audit) -> Finding:
    finding = Finding()
    for name, causes in audit.causes.items():
        finding.causes += causes
        finding.faults += [f"{name} is stale: {cause.message}" for cause in causes]
        if not causes and (origin := audit.entries[name].origin):
            finding.labels.append(Label(subject=name, text=f'imported from the ledger "{origin}"'))
    if audit.causes:
        finding.seen.append("Every record matches its files and its config.")
    return finding


def bound(audit: Audit) -> Finding:
    finding = Finding(seen=["Every figure was measured on the files that it names."])
    missing = [name for name in audit.protocol.release if name not in audit.artifacts]
    finding.faults += [f'The release file "{name}" is missing.' for name in missing]
    checks = [_measurement(audit, step, candidate) for step, candidate in audit.measurements]
    checks += [_comparison(audit, step) for step in audit.steps_of(kinds.KLD_SUMMARY)]
    checks += [_sweep(audit, step) for step in audit.steps_of(kinds.SWEEP)]
    finding.labels += equivalence.labels(audit)
    _release_is_what_was_measured(audit, finding)
    for text, count in sorted(audit.scorings.items()):
        times = "once" if count == 1 else f"{count} times"
        finding.labels.append(Label(subject=text, text=f"this test split has been scored {times}"))
    for check in checks:
        try:
            finding.faults.extend(check)
        except NoEvidence as lack:
            finding.faults.append(str(lack))
    return finding


def _release_is_what_was_measured(audit: Audit, finding: Finding) -> None:
    steps = [step for step in audit.protocol.steps if step.kind != kinds.EQUIVALENT]
    examined = [name for step in steps for name in step.examined()]
    if not examined:
        return
    # A command that yields figures may be about anything that it reads.
    figures = [step for step in steps if step.config.get("metrics") or step.kind == kinds.FUNCTION]
    read = [link.source for step in figures for link in step.inputs.values()]
    digests = {audit.artifacts[name].sha256 for name in examined + read if name in audit.artifacts}
    for step in audit.fresh_steps_of(kinds.EQUIVALENT):
        if digests.issuperset(map(audit.digest, step.sources(Relation.DATA))):
            digests.update(map(audit.digest, step.examined()))
    released = audit.released
    unmeasured = [name for name, artifact in released.items() if artifact.sha256 not in digests]
    if unmeasured and len(unmeasured) == len(released):
        finding.faults.append(
            f"The figures are about {', '.join(dict.fromkeys(examined))},"
            f" and none is about a release file: {', '.join(unmeasured)}."
        )
    for name in unmeasured:
        if released[name].path.lower().endswith(".gguf"):
            finding.labels.append(Label(subject=name, text="released, but not measured"))


def _succeeded(audit: Audit, step: Step) -> Record:
    entry = audit.entries.get(step.name)
    if entry is None or entry.record.outcome != "succeeded":
        raise NoEvidence(f'"{step.name}" has not been measured.')
    return entry.record


def _measurement(audit: Audit, step: Step, candidate: str) -> Iterator[str]:
    preparations, reference = audit.lineage.reference_chain(step)
    for link in [step, *preparations]:
        for cause in input_causes(link, _succeeded(audit, link), audit.artifacts):
            yield f'"{link.name}" was measured on other bytes than today\'s "{cause.name}".'
        if _digests(audit, link, Relation.WINDOWS) != _digests(audit, step, Relation.WINDOWS):
            yield f'"{step.name}" and its reference were computed on different windows.'
    if reference is None:
        return
    if audit.digest(reference) == audit.digest(candidate):
        if all(link.config.get("engine") == step.config.get("engine") for link in preparations):
            yield f'"{candidate}" is the same file as its reference "{reference}".'
    elif not any(
        name in audit.artifacts and audit.digest(name) == audit.digest(reference)
        for name in audit.lineage.line(candidate)
    ):
        yield (
            f'The reference "{reference}" is not an ancestor of "{candidate}". If that model was'
            f' made from it elsewhere, declare derived_from = "{reference}".'
        )


def _sweep(audit: Audit, step: Step) -> Iterator[str]:
    yield from speed.binding_faults(step, _succeeded(audit, step))


def _comparison(audit: Audit, summary: Step) -> Iterator[str]:
    scores = [step for step in audit.lineage.makers(summary) if step.sources(Relation.CANDIDATE)]
    if not scores:
        yield f'"{summary.name}" summarises no measurement.'
    for relation in (Relation.REFERENCE, Relation.WINDOWS):
        if len({_digests(audit, score, relation) for score in scores}) > 1:
            yield f'The figures of "{summary.name}" do not share their {relation.value}.'
    engines = {_succeeded(audit, score).environment.identity.model_dump_json() for score in scores}
    if len(engines) > 1:
        yield f'The figures of "{summary.name}" come from different engines.'


def _digests(audit: Audit, step: Step, relation: Relation) -> tuple[str, ...]:
    return tuple(audit.digest(name) for name in step.sources(relation))
