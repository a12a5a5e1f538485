"""Turns each stage table of a plan into a stage, with the files that it reads and writes."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import JsonValue

from quantledger.errors import BadInput
from quantledger.gates.lineage import Lineage
from quantledger.schemas.base import JsonObject, Model, as_list
from quantledger.schemas.explain import suggest, validated
from quantledger.schemas.plan import Calibration, FileSpec, FileTable, PlanFile, StageTable
from quantledger.stages.base import Stage
from quantledger.stages.command import Command
from quantledger.stages.registry import find_kind

OUTPUT_ROLE = "output"


@dataclass(frozen=True)
class Draft:
    stage: Stage
    outputs: dict[str, FileTable]
    """By role. Empty if it writes nothing, or nothing outside the workspace."""
    calibration: list[str] | None = None
    """What a command says that it calibrates on."""
    writes_privately: bool = False


class _CommandFiles(Model):
    """The keys of a command that describe its files and do not change its work."""

    outputs: list[FileSpec] = []
    calibration: Calibration = None


def draft(name: str, table: StageTable, plan: PlanFile) -> Draft:
    within = f"stages.{name}"
    try:
        kind = find_kind(table.kind)
    except BadInput as error:
        raise BadInput(f"{within}: {error}") from None
    if kind is Command:
        return _draft_command(table, within)
    stage = validated(kind, _with_engines(table.config, plan.engines, within), within)
    last = stage if stage.suffix is not None else stage.steps(name, Lineage([], {}))[name]
    if last.suffix is None or last.private:
        if table.output:
            raise BadInput(f"{within}: a {table.kind} stage has no `output` file.")
        return Draft(stage, {}, writes_privately=last.suffix is not None)
    return Draft(
        stage, {OUTPUT_ROLE: table.output or FileTable(path=f"{plan.out}/{name}{last.suffix}")}
    )


def _with_engines(config: JsonObject, engines: Mapping[str, JsonObject], within: str) -> JsonObject:
    def look_up(engine: JsonValue) -> JsonValue:
        if isinstance(engine, str) and engine not in engines:
            raise BadInput(
                f"{within}: there is no table [engines.{engine}].{suggest(engine, engines)}"
            )
        return engines[engine] if isinstance(engine, str) else engine

    def named(engine: JsonValue) -> JsonValue:
        table = look_up(engine)
        return (
            {"name": engine, **table}
            if isinstance(engine, str) and isinstance(table, dict)
            else table
        )

    filled: JsonObject = {
        key: look_up(config[key]) for key in ("engine", "reference_engine") if key in config
    }
    if isinstance(listed := as_list(config.get("engines")), list):
        filled["engines"] = [named(each) for each in listed]
    return config | filled


def _draft_command(table: StageTable, within: str) -> Draft:
    if table.output:
        raise BadInput(f'{within}: unknown key "output". Did you mean "outputs"?')
    config = dict(table.config)
    if isinstance(config.get("argv"), str):
        raise BadInput(f'{within}.argv: no shell runs it, so give a list: ["program", "argument"].')
    described = {
        "outputs": as_list(config.pop("outputs", [])),
        "calibration": config.pop("calibration", None),
    }
    files = validated(_CommandFiles, described, within)
    command = validated(Command, config, within)
    edits = {os.path.normpath(path): source for path, source in command.edits.items()}
    outputs = {path: FileTable(path=path) for path in edits}
    outputs |= {os.path.normpath(output.path): output for output in files.outputs}
    update = {"outputs": sorted(outputs), "edits": edits}
    return Draft(command.model_copy(update=update), outputs, files.calibration)
