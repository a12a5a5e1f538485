"""Tells a CI system what was checked: as JUnit XML, and on GitHub as annotations and a summary."""

import os
from pathlib import Path

import typer

from quantledger.schemas.gates import Check

Suites = dict[str, list[Check]]


def tell_ci(suites: Suites, junit: Path | None) -> None:
    if junit is not None:
        _write_junit(suites, junit)
    if os.environ.get("GITHUB_ACTIONS") == "true":
        _tell_github(suites)


def _write_junit(suites: Suites, target: Path) -> None:
    from quantledger.pipeline.generated import write_generated
    from quantledger.reports import ci

    def is_ours(path: Path) -> bool:
        with path.open("rb") as file:
            return ci.JUNIT_MARK in file.read(256)

    write_generated(target, ci.junit(suites), is_ours)


def _tell_github(suites: Suites) -> None:
    from quantledger.reports import ci

    # GitHub reads both streams, and standard output may have to hold JSON alone.
    for line in ci.annotations(suites):
        typer.echo(line, err=True)
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(summary).open("a", encoding="utf-8") as file:
            file.write(ci.step_summary(suites))
