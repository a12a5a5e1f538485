"""Which candidate a selection rule chose, and among which."""

from collections.abc import Iterator

from quantledger.gates.audit import Audit
from quantledger.reports import results
from quantledger.reports.text import Table, figure, size
from quantledger.schemas import kinds
from quantledger.stages.choice import ChoiceMetrics


def tables(audit: Audit) -> Iterator[tuple[str, Table]]:
    for stage, found in results.fresh_metrics(audit, kinds.CHOICE, ChoiceMetrics):
        tool = audit.steps[stage].config.get("measured_by")
        divergence = "Mean KLD on the dev split" + (f", by {tool}" if tool else "")
        rows = [
            [
                results.labelled(audit, each.name),
                size(each.size),
                figure(each.mean_kld),
                "chosen" if each.name == found.chosen else "-" if each.eligible else "over a limit",
            ]
            for each in found.entrants
        ]
        yield stage, Table([f"Candidates of {stage}", "Size", divergence, "Outcome"], rows)
