"""A plan of one stage, put together from a command line."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from quantledger.errors import BadInput
from quantledger.pipeline import hub
from quantledger.pipeline.locations import Location, describe
from quantledger.pipeline.plan import Plan
from quantledger.pipeline.resolve import resolve
from quantledger.pipeline.upbringing import upbringing
from quantledger.pipeline.workspace import Workspace
from quantledger.schemas.plan import FileTable
from quantledger.schemas.protocol import UNKNOWN


class SinglePlan:
    def __init__(self, name: str, root: Path) -> None:
        self.name, self.root = name, root.resolve()
        self.inputs: dict[str, dict[str, Any]] = {}

    def input(self, path: str | Path) -> str:
        """Add a file or a hub address, and return the name that it has in the plan."""
        for name, table in self.inputs.items():
            if table["path"] == str(path):
                return name
        stem = re.sub(r"[^\w.+-]+", "_", Path(path).stem).lstrip(".+-")[:100] or "input"
        name, count = stem, 1
        while name in (*self.inputs, self.name, UNKNOWN):
            count += 1
            name = f"{stem}-{count}"
        self.inputs[name] = {"path": str(path)}
        return name

    def each(self, paths: Iterable[str | Path] | None) -> list[str]:
        return [self.input(path) for path in paths or ()]

    def declare_from_ledger(
        self, candidates: list[str], reference: str, workspace: Workspace
    ) -> None:
        """With no plan to say where the candidates came from, the ledger says what it can."""
        local = {
            name: Location.of(FileTable(**self.inputs[name]), self.root)
            for name in (*candidates, reference)
            if not self.inputs[name]["path"].startswith(hub.SCHEME)
        }
        digests = {name: each.sha256 for name, each in describe(local, workspace.cache).items()}
        for name in candidates:
            self.inputs[name]["calibration"] = [UNKNOWN]
            if name in digests:
                known = upbringing(digests[name], digests.get(reference, ""), workspace)
                texts = self.each(known.calibration)
                self.inputs[name]["calibration"] = texts if known.all_known else [*texts, UNKNOWN]
                if name != reference and digests.get(reference) in known.ancestors:
                    self.inputs[name]["derived_from"] = [reference]

    def resolve(self, table: dict[str, Any]) -> Plan:
        given = {key: value for key, value in table.items() if value is not None}
        try:
            return resolve({"inputs": self.inputs, "stages": {self.name: given}}, self.root)
        except BadInput as error:
            # There is no plan file for its key paths to point into.
            raise BadInput(re.sub(rf"^stages\.{self.name}(\.|: )", "", str(error))) from None
