"""Rewrites an arm's stage tables, so that it writes nothing where its original does."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from quantledger.errors import BadInput
from quantledger.pipeline.plan import Plan
from quantledger.stages.command import Command


def relocate(tables: dict[str, Any], plan: Plan, baseline: Collection[str], out: str) -> list[str]:
    """Point the outputs of the arm's own stages into `out`. Return their new paths."""

    def below_out(path: Path) -> Path:
        return path.relative_to(plan.out if path.is_relative_to(plan.out) else path.parent)

    moves = {
        name: f"{out}/{below_out(plan.outputs[name].path)}"
        for step in plan.protocol.steps
        if step.name not in baseline and not step.private
        for name in step.outputs.values()
    }
    paths = {
        os.path.relpath(plan.outputs[name].path, plan.root): Path(new)
        for name, new in moves.items()
    }

    def move(text: str) -> str:
        flag, equals, value = text.rpartition("=")
        path = Path(os.path.relpath(plan.root / value, plan.root))
        for folder in (path, *path.parents) if value else ():
            if str(folder) in paths:
                return flag + equals + str(paths[str(folder)] / path.relative_to(folder))
        return text

    def move_table(table: Mapping[str, Any] | str) -> dict[str, Any]:
        fields = {"path": table} if isinstance(table, str) else table
        return {**fields, "path": move(fields["path"]), "published": None}

    for step in plan.protocol.steps:
        if step.name in baseline or step.name not in tables["stages"]:
            continue
        table, stage = tables["stages"][step.name], plan.stages[step.name]
        if not isinstance(stage, Command):
            if step.name in moves:
                table["output"] = {
                    **table.get("output", {}),
                    "path": moves[step.name],
                    "published": None,
                }
            continue
        table["argv"] = [move(argument) for argument in stage.argv]
        table["env"] = {name: move(value) for name, value in stage.env.items()}
        table["edits"] = {move(path): source for path, source in stage.edits.items()}
        outputs = table.get("outputs", [])
        table["outputs"] = [
            move_table(each) for each in ([outputs] if isinstance(outputs, str) else outputs)
        ]
        told = {text.rpartition("=")[2] for text in [*table["argv"], *table["env"].values()]}
        read = [link.source for role, link in step.inputs.items() if not role.startswith("edits")]
        for name in [*step.outputs.values(), *read]:
            if name in moves and str(Path(moves[name])) not in told:
                raise BadInput(
                    f"stages.{step.name}: in an arm, {plan.outputs[name].shown} lies in another"
                    " folder, so the command must take that path as an argument of its own."
                )
    return list(moves.values())
