"""What must hold before a step may start: its qualifications, and time left in the budget."""

from collections.abc import Mapping

from quantledger.errors import Refused, StageFailed
from quantledger.gates.judge import judge
from quantledger.gates.metric_paths import stages_judged
from quantledger.pipeline.plan import Plan
from quantledger.pipeline.survey import Standing, Survey
from quantledger.pipeline.workspace import Workspace
from quantledger.reports.text import duration
from quantledger.schemas.protocol import Step
from quantledger.schemas.resources import Limits


def require_qualified(step: Step, survey: Survey, standings: Mapping[str, Standing]) -> None:
    """Each required stage is fresh on this machine, and its gates pass without an override."""
    required = survey.plan.requires(step)
    for name in required:
        if causes := standings[name].causes:
            raise Refused(f'It requires "{name}", which is stale: {causes[0].message}')
    if not required:
        return
    audit, gates = survey.audit(), survey.plan.protocol.gates
    for verdict in judge(audit):
        judged = stages_judged(gates[verdict.gate], audit.steps) if verdict.gate in gates else []
        if verdict.outcome != "passed" and (names := [name for name in judged if name in required]):
            raise Refused(
                f'It requires "{names[0]}", which fails "{verdict.gate}": {verdict.reasons[0]}'
            )


def within_budget(plan: Plan, workspace: Workspace) -> Limits:
    """The plan's limits, with no more time than is left."""
    if plan.budget is None or plan.account is None:
        return plan.limits
    spent = workspace.ledger.seconds_spent(plan.account)
    if spent >= plan.budget:
        raise StageFailed(
            f"The budget of {duration(plan.budget)} is spent: attempts took {duration(spent)}."
        )
    left = plan.budget - spent
    return plan.limits.model_copy(update={"timeout": min(plan.limits.timeout or left, left)})
