"""Carries figures over to a file that a record shows to be the same model as a measured one."""

from collections.abc import Iterator

from quantledger.gates.audit import Audit
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.gates import Label


def labels(audit: Audit) -> Iterator[Label]:
    """One for each fresh record. A stale or failed one carries nothing over."""
    for step in audit.fresh_steps_of(kinds.EQUIVALENT):
        keys = step.config.get("ignore_keys")
        caveat = ""
        if keys and isinstance(keys, list):
            caveat = f", if {', '.join(map(str, keys))} cannot change them, as the plan declares"
        yield from (
            Label(
                subject=model,
                text=f'"{step.name}" shows that it has the tensors, tokenizer and architecture'
                f' of "{measured}", so the figures of "{measured}" hold for it{caveat}',
            )
            for model in step.sources(Relation.CANDIDATE)
            for measured in step.sources(Relation.DATA)
        )
