"""A test split is scored only after a selection, and every scoring of it is counted."""

from collections import defaultdict
from collections.abc import Mapping

from quantledger.gates.audit import Audit
from quantledger.gates.lineage import Lineage
from quantledger.ledger.store import Ledger
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.protocol import SELECTION_ROLE, Link, Step


def bind_to_choices(
    steps: Mapping[str, Step], lineage: Lineage, paths: Mapping[str, str]
) -> dict[str, Step]:
    """Make each measurement of a selected model, or on its test text, read the recorded choice."""

    def subject(step: Step) -> str:
        cut = steps.get(f"{step.stage}/windows")
        return paths.get(cut.inputs["text"].source, step.stage) if cut else step.stage

    picks = {
        name: step.inputs["choice"].source
        for name, step in steps.items()
        if step.kind == kinds.CHOSEN
    }
    measurements = [step for step in steps.values() if picks and step.sources(Relation.CANDIDATE)]
    choices: dict[str, set[str]] = defaultdict(set)
    for step in measurements:
        line = [name for model in step.sources(Relation.CANDIDATE) for name in lineage.line(model)]
        choices[subject(step)].update(picks[name] for name in line if name in picks)
    dev = {link.source for choice in picks.values() for link in steps[choice].inputs.values()}
    bound = dict(steps)
    for step in measurements:
        links = {
            f"{SELECTION_ROLE}[{index}]": Link(source=choice, relation=Relation.SUBJECT)
            for index, choice in enumerate(sorted(choices[subject(step)]))
            if step.name not in dev
        }
        bound[step.name] = step.model_copy(update={"inputs": step.inputs | links})
    return bound


def count_scorings(audit: Audit, ledger: Ledger) -> dict[str, int]:
    """For each text that a selected model is scored on."""
    tests = {
        step.stage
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
            if record.kind in kinds.MAKE_WINDOWS:
                digests += [o.sha256 for o in record.outputs.values() if o.sha256 not in digests]
            elif record.outcome == "succeeded" and any(
                read.relation == Relation.CANDIDATE for read in record.inputs.values()
            ):
                scorings.add(record.hash)
    return len(scorings)
