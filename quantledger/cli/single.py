"""Runs one stage from a command line, and prints what it made and measured."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantledger.cli import terminal
from quantledger.cli.options import RunOptions
from quantledger.cli.running import running
from quantledger.errors import BadInput
from quantledger.formats.toml import parse_toml
from quantledger.gates.audit import Audit
from quantledger.pipeline.runner import Run
from quantledger.pipeline.single import SinglePlan
from quantledger.reports.text import size

# Anything else is a string that needs no quotes, such as Q4_0, 5GiB or ./bin/llama-quantize.
_TOML_VALUE = re.compile(r"""true|false|[-+]?\d[\d_]*(\.\d+)?(e[-+]?\d+)?|["'[{].*""", re.DOTALL)


@dataclass(frozen=True)
class Done:
    name: str
    run: Run
    audit: Audit
    as_json: bool

    @property
    def metrics(self) -> dict[str, Any]:
        return self.audit.fresh_record(self.name).metrics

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

    def show(self, *remarks: str) -> None:
        """What it wrote, and then the remarks; or else its document."""
        if self.as_json:
            return terminal.emit(self.document())
        for name, location in self.run.plan.outputs.items():
            artifact = self.audit.artifacts[name]
            terminal.say(
                f"{terminal.near(location.path)}  {size(artifact.size)}  sha256:{artifact.sha256}"
            )
        for remark in remarks:
            terminal.say(remark)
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
    """The stage's kind is the plan's name, unless `table` gives another."""
    resolved = plan.resolve({"kind": plan.name} | table | _parse_settings(settings or []))
    with running(resolved, options, None if options.as_json else sys.stdout.buffer) as run:
        run.always = always
        audit = run.go().audit()
        run.raise_failure()
        yield Done(plan.name, run, audit, options.as_json)


def new_plan(name: str) -> SinglePlan:
    return SinglePlan(name, Path.cwd())


def _parse_settings(settings: list[str]) -> dict[str, Any]:
    lines = []
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not equals:
            raise BadInput(f'--set takes KEY=VALUE, not "{setting}".')
        is_toml = _TOML_VALUE.fullmatch(value)
        lines.append(f"{key} = {value if is_toml else json.dumps(value, ensure_ascii=False)}")
    return parse_toml("\n".join(lines), "--set")
