"""Any program, run without a shell in the plan's folder. It writes its outputs in place."""

from typing import Annotated

from pydantic import Field

from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import JsonObject, Strings
from quantledger.schemas.program import Argument, MetricSource, Program, VariableName
from quantledger.stages.base import Stage
from quantledger.stages.outside.printed import read_figures


class Command(Stage, coerce_numbers_to_str=True):
    kind = kinds.COMMAND
    version = 1

    argv: list[Argument] = Field(min_length=1)
    inputs: Annotated[Strings, Relation.WEIGHTS] = []
    outputs: Strings = []
    edits: Annotated[dict[str, str], Relation.WEIGHTS] = {}
    """From an output's path to the input that it starts as a copy of."""
    env: dict[VariableName, Argument] = {}
    metrics: dict[str, MetricSource] = {}

    def programs(self) -> list[Program]:
        return [Program(argv=self.argv, env=self.env)]

    def read_metrics(self, printed: str, logged: str) -> JsonObject:
        """A metric that is not found is void: the outputs are kept, and a gate on it fails."""
        return {**read_figures(self.metrics, printed, logged)}


KIND = Command
