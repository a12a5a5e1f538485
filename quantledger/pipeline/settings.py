"""A plan's resolved settings by dotted key, as a lock file pins them."""

from collections.abc import Mapping
from typing import Any

from quantledger.gates.freshness import flatten
from quantledger.gates.frozen import DEFAULTS
from quantledger.schemas.gates import Gate
from quantledger.schemas.plan import PlanFile
from quantledger.schemas.protocol import Provenance
from quantledger.stages.base import Stage


def plan_settings(
    written: PlanFile,
    stages: Mapping[str, Stage],
    declared: Mapping[str, Provenance],
    gates: Mapping[str, Gate],
    release: list[str],
) -> dict[str, Any]:
    """Defaults stand apart, so that an option added by an upgrade is not drift."""
    chosen: dict[str, Any] = {"release": sorted(release), "budget": written.budget}
    defaults: dict[str, Any] = {}
    for name, stage in stages.items():
        config = stage.model_dump(mode="json", exclude_defaults=True)
        config |= {"kind": stage.kind, "requires": written.stages[name].requires or None}
        chosen |= flatten(config, f"stages.{name}.")
        defaults |= flatten(stage.model_dump(mode="json"), f"stages.{name}.")
    for name, table in written.inputs.items():
        chosen |= flatten(
            table.model_dump(include={"path", "side", "shards"}, exclude_defaults=True),
            f"inputs.{name}.",
        )
    for name, gate in gates.items():
        chosen |= flatten(gate.model_dump(mode="json", exclude_defaults=True), f"gates.{name}.")
    for name, provenance in declared.items():
        section = "stages" if name.partition(":")[0] in stages else "inputs"
        chosen = (
            flatten(provenance.model_dump(exclude_defaults=True), f"{section}.{name}.") | chosen
        )
    settings = chosen | {
        DEFAULTS + key: value for key, value in defaults.items() if key not in chosen
    }
    return {key: value for key, value in settings.items() if value is not None}
