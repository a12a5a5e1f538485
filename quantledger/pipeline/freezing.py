"""Pins a plan in a lock file, and holds runs to it.

The ledger keeps each lock too, so that deleting or editing the file hides no amendment.
"""

from pathlib import Path
from typing import Any

from quantledger.errors import BadInput, Refused
from quantledger.formats import files
from quantledger.gates import frozen
from quantledger.ledger.redact import Redactor
from quantledger.pipeline.commits import prove_commit
from quantledger.pipeline.loading import lock_path
from quantledger.pipeline.plan import Plan
from quantledger.pipeline.survey import Survey
from quantledger.pipeline.workspace import Workspace
from quantledger.schemas.lock import Freezing, Lock

FREEZE_KIND = "freeze"


def recorded_lock(plan: Plan, workspace: Workspace) -> Lock | None:
    entry = plan.path and workspace.ledger.last_result(f"{FREEZE_KIND} {plan.path.stem}")
    return Lock.model_validate(entry.record.metrics) if entry else None


def _follows(lock: Lock | None, recorded: Lock | None) -> bool:
    """Whether the lock on disk is new to this ledger, as one amended on another machine is."""
    earlier = recorded.history if recorded else []
    return (
        lock is not None
        and len(lock.history) > len(earlier)
        and lock.history[: len(earlier)] == earlier
    )


def require_recorded_lock(plan: Plan, workspace: Workspace) -> None:
    recorded = recorded_lock(plan, workspace)
    if (
        plan.path
        and recorded
        and recorded != plan.protocol.lock
        and not _follows(plan.protocol.lock, recorded)
    ):
        fault = "is missing" if plan.protocol.lock is None else "is not the one that the ledger has"
        raise Refused(
            f"The plan was frozen, and {lock_path(plan.path).name} {fault}."
            " Put it back, or amend it with `quantledger freeze --reason TEXT`."
        )


def refuse_drift(survey: Survey) -> None:
    protocol = survey.plan.protocol
    if protocol.lock is None and protocol.arm is None:
        return
    now, whole = _present_pins(survey)
    arm = protocol.arm
    if arm and (found := frozen.drift(arm.lock.pins, now, arm.changes, environment=whole)):
        raise Refused("\n  ".join([f"This arm does not match {arm.original}:", *found]))
    if protocol.lock and (found := frozen.drift(protocol.lock.pins, now, environment=whole)):
        advice = "Undo that, or amend the plan with `quantledger freeze --reason TEXT`."
        raise Refused("\n  ".join(["The plan has drifted since it was frozen:", *found, advice]))


def adopt_lock(plan: Plan, workspace: Workspace) -> None:
    """A lock that was made or amended elsewhere enters this ledger before any work."""
    if plan.protocol.lock and _follows(plan.protocol.lock, recorded_lock(plan, workspace)):
        _record(plan, workspace, plan.protocol.lock)


def freeze(survey: Survey, reason: str | None) -> tuple[Lock, bool]:
    """Return the lock, and whether it is new. The survey must hold every input."""
    from quantledger.pipeline.notes import now

    plan, workspace = survey.plan, survey.workspace
    assert plan.path is not None
    pins, whole = _present_pins(survey)
    if not whole:
        raise BadInput(
            "The engine or a program of this plan is not installed, so it cannot be pinned."
        )
    adopt_lock(plan, workspace)
    earlier = recorded_lock(plan, workspace)
    changes = frozen.drift(earlier.pins, pins) if earlier else []
    if earlier and not changes:
        _write(plan.path, earlier)
        return earlier, False
    if earlier and not (reason or "").strip():
        message = "The plan is frozen, so this is an amendment. Say why with --reason TEXT."
        raise BadInput("\n  ".join([message, *changes]))
    commit, committed = prove_commit(survey, plan.path)
    standings = survey.assess_all().values()
    seen = any(each.entry and each.entry.record.outcome == "succeeded" for each in standings)
    # Renaming or changing a stage must not hide what it showed before.
    seen |= workspace.ledger.has_results(plan.account or "")
    seen |= any(each.after_results for each in (earlier.history if earlier else ()))
    freezing = Freezing(
        time=now(),
        reason=reason and Redactor(plan.root).text(reason),
        after_results=seen,
        changes=changes,
    )
    history = [*(earlier.history if earlier else ()), freezing]
    lock = Lock(format=1, pins=pins, commit=commit, committed=committed, history=history)
    _record(plan, workspace, lock)
    _write(plan.path, lock)
    return lock, True


def _present_pins(survey: Survey) -> tuple[dict[str, Any], bool]:
    """And whether they hold the whole environment."""
    identities = [survey.machine.identity(stage) for stage in survey.plan.stages.values()]
    known = [identity for identity in identities if identity is not None]
    return frozen.pins(survey.plan.protocol, survey.artifacts, known), known == identities


def _write(plan: Path, lock: Lock) -> None:
    ordered = lock.model_copy(update={"pins": dict(sorted(lock.pins.items()))})
    files.write(lock_path(plan), ordered.model_dump_json(indent=2).encode() + b"\n")


def _record(plan: Plan, workspace: Workspace, lock: Lock) -> None:
    from quantledger.pipeline.notes import note

    assert plan.path is not None
    update = {"stage": f"{FREEZE_KIND} {plan.path.stem}", "metrics": lock.model_dump(mode="json")}
    workspace.ledger.append(note(FREEZE_KIND, {}, plan.root).model_copy(update=update))
