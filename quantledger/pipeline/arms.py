"""An arm: a frozen plan with only its declared keys changed, and an output folder of its own."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantledger.errors import BadInput
from quantledger.gates.frozen import drift
from quantledger.pipeline.locations import owner, real
from quantledger.pipeline.matrix import expand_matrices
from quantledger.pipeline.plan import Plan, read_plan_file
from quantledger.pipeline.relocation import relocate
from quantledger.pipeline.resolve import resolve
from quantledger.schemas.base import Model, Strings
from quantledger.schemas.explain import validated
from quantledger.schemas.lock import Arm
from quantledger.schemas.plan import PlanFile

ARM_KEY = "arm"
"""Holds its name in the config of its own steps, so no record of the original stands for them."""


class _Extends(Model):
    plan: str
    changes: Strings


def extend(
    document: Mapping[str, Any], path: Path, load: Callable[[Path], Plan], standalone: bool
) -> Plan:
    extends = validated(_Extends, document["extends"], "extends")
    if Path(extends.plan).name != extends.plan:
        raise BadInput(
            "extends.plan must lie in the same folder, since its paths start from there."
        )
    original_path = path.parent / extends.plan
    original = load(original_path)
    if original.protocol.lock is None:
        raise BadInput(
            f"{extends.plan} is not frozen. Run `quantledger freeze {extends.plan}` first."
        )
    base = read_plan_file(original_path)
    own = {key: value for key, value in document.items() if key != "extends"}
    their_out = validated(PlanFile, base).out
    merged = validated(PlanFile, _merged(base, own))
    out = merged.out if "out" in own else f"{their_out.rstrip('/')}-{path.stem}"
    written, cells = expand_matrices(merged.model_copy(update={"out": their_out}))
    changes = _spelt_out(extends.changes, base, cells)

    # In the original's places first, to see what really differs.
    tables = written.model_dump(exclude_defaults=True)
    same_places = resolve(tables, path.parent)
    if undeclared := drift(original.protocol.settings, same_places.protocol.settings, changes):
        raise BadInput(
            f"{undeclared[0]} List that key under extends.changes, or leave it as it is."
        )
    baseline = [] if standalone else _baseline(same_places, original)
    moved = relocate(tables, same_places, baseline, out)
    plan = resolve(tables, path.parent, [path, original_path])
    theirs = {real(location.path): name for name, location in original.outputs.items()}
    if real(plan.root / out) == real(original.out) or any(
        owner(real(plan.root / new), theirs) for new in moved
    ):
        raise BadInput(f"out: an arm needs a folder of its own, and {out} is {extends.plan}'s.")

    arm = Arm(original=extends.plan, changes=changes, lock=original.protocol.lock, reused=baseline)
    mark = {ARM_KEY: path.stem}
    steps = [
        step
        if step.name in baseline
        else step.model_copy(update={"config": step.config | mark, "chosen": step.chosen | mark})
        for step in plan.protocol.steps
    ]
    update = {"steps": steps, "arm": arm, "settings": same_places.protocol.settings}
    protocol = plan.protocol.model_copy(update=update)
    return replace(
        plan,
        protocol=protocol,
        out=plan.root / out,
        original=original,
        account=original.account,
        has_matrix=bool(cells),
    )


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = copy.deepcopy(dict(base))
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both else value
    return merged


def _spelt_out(
    changes: list[str], base: Mapping[str, Any], cells: Mapping[str, list[str]]
) -> list[str]:
    """A key of an engine table is one of each stage that uses it, and likewise for cells."""
    keys = list(changes)
    for key in keys:
        section, name, rest = [*key.split(".", 2), "", ""][:3]
        rest = rest and f".{rest}"
        if section == "engines":
            keys += [
                f"stages.{stage}.{field}{rest}"
                for stage, table in base["stages"].items()
                for field in ("engine", "reference_engine")
                if table.get(field) == name
            ]
        elif section == "stages":
            keys += [f"stages.{cell}{rest}" for cell in cells.get(name, ())]
    return keys


def _baseline(arm: Plan, original: Plan) -> list[str]:
    """The steps that no change reaches. Only keys decide this, and never a score."""
    theirs = {step.name: step for step in original.protocol.steps}
    same = {name for name, place in arm.inputs.items() if original.inputs.get(name) == place}
    same |= {name for name, table in arm.downloads.items() if original.downloads.get(name) == table}
    baseline = []
    for step in arm.protocol.steps:
        if theirs.get(step.name) == step and all(
            link.source in same for link in step.inputs.values()
        ):
            same.update(step.outputs.values())
            baseline.append(step.name)
    return baseline
