"""A Python function of the user's, recorded like any stage. Its file is part of the key."""

import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from quantledger.errors import BadInput, StageFailed
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import JsonObject
from quantledger.schemas.program import Program
from quantledger.stages.base import Job, Stage


class Function(Stage):
    """Calls `name(**inputs, **arguments)`, with paths for inputs, and `output` if it `writes`."""

    kind = kinds.FUNCTION
    version = 1

    file: str
    name: str
    inputs: Annotated[dict[str, str], Relation.WEIGHTS] = {}
    arguments: JsonObject = {}
    writes: str | None = None
    """The suffix of its output file."""

    @property
    def suffix(self) -> str | None:  # type: ignore[override]
        return self.writes

    def programs(self) -> list[Program]:
        return [Program(argv=[self.file if "/" in self.file else f"./{self.file}", self.name])]

    def run(self, job: Job) -> JsonObject:
        sys.path.insert(0, str(Path(self.file).resolve().parent))
        function = runpy.run_path(self.file, run_name="quantledger_function").get(self.name)
        if not callable(function):
            raise BadInput(f'{self.file} defines no function "{self.name}" at its top level.')
        paths = {parameter: job.paths[name] for parameter, name in self.inputs.items()}
        output = {} if self.writes is None else {"output": job.output}
        metrics = function(**paths, **output, **self.arguments)
        if not isinstance(metrics, Mapping | None):
            raise StageFailed(f"{self.name} must return a dict of metrics, or None.")
        return dict(metrics or {})


KIND = Function
