"""Loads a plan with all that stands beside it: its lock, and the plan that it extends."""

from dataclasses import replace
from pathlib import Path

from quantledger.errors import BadInput
from quantledger.formats.strict_json import read_json
from quantledger.pipeline.plan import Plan, read_plan_file
from quantledger.pipeline.resolve import resolve
from quantledger.schemas.explain import validated_file
from quantledger.schemas.lock import Lock


def lock_path(plan: Path) -> Path:
    return plan.with_suffix(".lock")


def load_plan(path: Path, *, standalone: bool = False) -> Plan:
    """An arm shares its original's baseline, unless it is to be `standalone`."""
    document = read_plan_file(path)
    try:
        if "extends" in document:
            from quantledger.pipeline.arms import extend

            plan = extend(document, path, _load_original, standalone)
        else:
            plan = replace(
                resolve(document, path.parent, [path, lock_path(path)]), account=path.stem
            )
        for name, location in plan.inputs.items():
            if plan.out.resolve().is_relative_to(location.path.resolve()):
                raise BadInput(f'out: the receipt would be written into the input "{name}".')
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    except UnicodeEncodeError as error:
        raise BadInput(
            f"{path} names a file that this locale's encoding, {error.encoding}, cannot spell."
            " Set PYTHONUTF8=1."
        ) from None
    lock = None
    if lock_path(path).exists():
        lock = validated_file(Lock, read_json(lock_path(path)), lock_path(path))
    protocol = plan.protocol.model_copy(update={"lock": lock})
    return replace(plan, path=plan.root / path.name, protocol=protocol)


def _load_original(path: Path) -> Plan:
    if "extends" in read_plan_file(path):
        raise BadInput(f"{path} is itself an arm. Extend the plan that it extends.")
    return load_plan(path)
