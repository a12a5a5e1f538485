"""The gates `frozen` and `matched`: nothing has moved from what was pinned, except as declared."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from quantledger.gates.audit import Audit, Finding
from quantledger.gates.freshness import flatten
from quantledger.schemas.artifact import Artifact
from quantledger.schemas.environment import Identity
from quantledger.schemas.gates import Label
from quantledger.schemas.lock import Arm, Lock
from quantledger.schemas.protocol import Protocol

DEFAULTS = "defaults."
_ENVIRONMENT = "environment."
# These come and go with the stages, whose own keys show that.
_ONLY_IF_BOTH = (DEFAULTS, "code.")


def pins(
    protocol: Protocol, artifacts: Mapping[str, Artifact], identities: Iterable[Identity]
) -> dict[str, Any]:
    pinned: dict[str, Any] = dict(protocol.settings)
    made = {name for step in protocol.steps for name in step.outputs.values()}
    for name in artifacts.keys() - made:
        pinned[f"inputs.{name}"] = f"sha256:{artifacts[name].sha256}"
        if artifacts[name].revision:
            pinned[f"inputs.{name}.revision"] = artifacts[name].revision
    pinned |= {f"code.{step.kind}": step.version for step in protocol.steps}
    values = defaultdict(set)
    for identity in identities:
        for key, value in flatten(identity.model_dump(exclude_defaults=True), _ENVIRONMENT).items():
            values[key].add(value)
    return pinned | {key: " | ".join(sorted(found)) for key, found in values.items()}


def drift(
    pinned: Mapping[str, Any],
    now: Mapping[str, Any],
    allowed: Sequence[str] = (),
    *,
    environment: bool = True,
) -> list[str]:
    """One sentence for each key that differs."""
    found = []
    for key in sorted(pinned.keys() | now.keys()):
        if key.startswith(_ONLY_IF_BOTH) and not (key in pinned and key in now):
            continue
        if key.startswith(_ENVIRONMENT) and not environment:
            continue
        before, after = (side.get(key, side.get(DEFAULTS + key)) for side in (pinned, now))
        name = key.removeprefix(DEFAULTS)
        if before != after and not any(covers(change, name) for change in allowed):
            found.append(f"{name} was {_show(before)} and is now {_show(after)}.")
    return found


def covers(change: str, key: str) -> bool:
    return fnmatchcase(key, change) or fnmatchcase(key, f"{change}.*")


def _show(value: object) -> str:
    if isinstance(value, str) and value.startswith("sha256:"):
        return f"{value[:23]}…"
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)


def _recorded_drift(audit: Audit, pinned: Mapping[str, Any], allowed: Sequence[str]) -> list[str]:
    identities = [entry.record.environment.identity for entry in audit.entries.values()]
    now = pins(audit.protocol, audit.artifacts, identities)
    # Until every step has run, part of the environment is not on record. `fresh` fails then.
    return drift(pinned, now, allowed, environment=not any(audit.causes.values()))


def frozen(audit: Audit, lock: Lock) -> Finding:
    proof = f", as commit {lock.commit[:12]} holds it" if lock.commit else ""
    return Finding(
        faults=_recorded_drift(audit, lock.pins, ()),
        seen=[f"The plan is as it was frozen on {lock.history[-1].time}{proof}."],
        labels=list(_history(audit, lock, "")),
    )


def _history(audit: Audit, lock: Lock, whose: str) -> Iterator[Label]:
    for number, freezing in enumerate(lock.history):
        older = any(entry.record.started < freezing.time for entry in audit.entries.values())
        when = f"{'after' if freezing.after_results or older else 'before'} results were seen"
        if number:
            text = f"{when}, because: {freezing.reason}. {' '.join(freezing.changes)}".rstrip(". ")
            yield Label(subject=f"amendment {number}{whose}", text=f"made {text}")
        elif freezing.after_results or older:
            yield Label(subject=f"the plan{whose}", text=f"frozen {when}")


def matched(audit: Audit, arm: Arm) -> Finding:
    finding = Finding(
        faults=_recorded_drift(audit, arm.lock.pins, arm.changes),
        seen=[f"All is as in {arm.original}, except {', '.join(arm.changes)}."],
        labels=list(_history(audit, arm.lock, f" of {arm.original}")),
    )
    if arm.reused:
        text = f"the results and timings of {', '.join(arm.reused)} are that plan's, not this arm's"
        finding.labels.append(Label(subject=arm.original, text=text))
    return finding
