"""Runs one stage from a command line, and prints what it made and measured."""

import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantledger.cli import terminal
from quantledger.cli.options import RunOptions
from quantledger.cli.running import running
from quantledger.errors import BadInput
from quantledger.gates.audit import Audit
from quantledger.pipeline.runner import Run
from quantledger.pipeline.single import SinglePlan
from quantledger.reports.text import size


@dataclass(frozen=True)
class Done:
    name: str
    run: Run
    audit: Audit

    def document(self) -> dict[str, Any]:
        """The stage's metrics, beside its record and those of its steps."""
        records = {name: entry.record for name, entry in self.audit.entries.items()}
        own = records[self.name]
        steps = {
            name: {
                "record": record.number,
                "action": self.run.actions[name],
                "metrics": record.metrics,
            }
            for name, record in records.items()
            if name != self.name
        }
        return own.metrics | {
            "record": own.number,
            "action": self.run.actions[self.name],
            "outputs": [self.audit.artifacts[name] for name in self.run.plan.outputs],
            "steps": steps,
        }

    def show_outputs(self, as_json: bool) -> None:
        if as_json:
            return terminal.emit(self.document())
        for name, location in self.run.plan.outputs.items():
            artifact = self.audit.artifacts[name]
            terminal.say(
                f"{terminal.near(location.path)}  {size(artifact.size)}  sha256:{artifact.sha256}"
            )
        return None


@contextmanager
def single_stage(
    plan: SinglePlan,
    table: dict[str, Any],
    options: RunOptions,
    settings: list[str] | None = None,
    *,
    always: bool = False,
) -> Iterator[Done]:
    printed_to = None if options.as_json else sys.stdout.buffer
    with running(plan.resolve(table | _parse_settings(settings or [])), options, printed_to) as run:
        run.always = always
        audit = run.go().audit()
        run.raise_failure()
        yield Done(plan.name, run, audit)


def new_plan(name: str) -> SinglePlan:
    return SinglePlan(name, Path.cwd())


def _parse_settings(settings: list[str]) -> dict[str, Any]:
    lines = []
    for setting in settings:
        key, _, value = setting.partition("=")
        word = value[:1].isalpha() and value not in ("true", "false")
        lines.append(f"{key} = '{value}'" if word else f"{key} = {value}")
    try:
        return tomllib.loads("\n".join(lines))
    except ValueError as error:
        raise BadInput(f"--set takes KEY=VALUE with a TOML value: {error}.") from None
