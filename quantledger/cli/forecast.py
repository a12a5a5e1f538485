"""Prints what `run --dry-run` foresees."""

from quantledger.cli import terminal
from quantledger.cli.options import RunOptions
from quantledger.pipeline.audits import survey_here
from quantledger.pipeline.estimates import estimates
from quantledger.pipeline.plan import Plan
from quantledger.pipeline.workspace import Workspace
from quantledger.reports.text import Table, duration, size


def show_forecast(plan: Plan, options: RunOptions) -> None:
    with Workspace.open(options.workspace, plan.root) as workspace:
        survey = survey_here(plan, workspace)
        standings = survey.assess_all()
        stale = [step for step in survey.plan.protocol.steps if standings[step.name].causes]
        costs = estimates(stale, survey)
        spent = workspace.ledger.seconds_spent(plan.account or "") if plan.budget else 0
    seconds = sum(cost.seconds or 0 for cost in costs.values())
    disk = sum(cost.disk or 0 for cost in costs.values())
    unknown = sum(cost.seconds is None for cost in costs.values())
    left = plan.budget and max(plan.budget - spent, 0)
    if options.as_json:
        stages = [
            {"name": name, "causes": standings[name].causes} | vars(cost)
            for name, cost in costs.items()
        ]
        terminal.emit({"stages": stages, "seconds": seconds, "disk": disk, "budget_left": left})
        return
    rows = [
        [
            name,
            "?" if cost.seconds is None else duration(cost.seconds),
            "?" if cost.disk is None else size(cost.disk),
            standings[name].causes[0].message,
        ]
        for name, cost in costs.items()
    ]
    terminal.table(Table(["Would run", "Time", "Disk", "Because"], rows))
    if not rows:
        terminal.say("Nothing would run.")
    elif unknown < len(rows):
        more = f", and {unknown} stages that have no earlier record" if unknown else ""
        terminal.say(f"Going by earlier records: {duration(seconds)} and {size(disk)}{more}.")
    if left is not None:
        terminal.say(f"{duration(left)} of the budget is left.")
