"""Any program, run without a shell in the plan's folder. It writes its outputs in place."""

import math
import re
from contextlib import suppress
from typing import Annotated

from pydantic import AfterValidator, Field

from quantledger.errors import BadInput
from quantledger.formats.strict_json import parse_json
from quantledger.gates.figures import dig
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import JsonObject, Strings
from quantledger.schemas.program import Argument, Program, VariableName
from quantledger.stages.base import Stage

_JSON_PATH = "$."


def _pattern_or_json_path(source: str) -> str:
    try:
        if not source.startswith(_JSON_PATH) and re.compile(source).groups != 1:
            raise ValueError("give a pattern with one (group), or a JSON path such as $.loss")
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return source


MetricSource = Annotated[str, AfterValidator(_pattern_or_json_path)]


class Command(Stage, coerce_numbers_to_str=True):
    kind = "command"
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
        metrics: JsonObject = {}
        for name, source in self.metrics.items():
            if source.startswith(_JSON_PATH):
                path = re.sub(r"\[(\d+)\]", r".\1", source.removeprefix(_JSON_PATH))
                value = dig(_last_json(printed), path)
            else:
                pattern = re.compile(source, re.MULTILINE)
                value = (pattern.findall(printed) or pattern.findall(logged) or [None])[-1]
            metrics[name] = _number(value)
        return metrics


def _last_json(printed: str) -> object:
    """The document that ends the output, after any lines of progress."""
    starts = [found.start() for found in re.finditer(r"^\ufeff?\{", printed, re.MULTILINE)]
    for start in [0, *starts[-1:]]:
        with suppress(BadInput):
            return parse_json(printed[start:].encode(), "The output")
    return None


def _number(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    with suppress(ValueError):
        if math.isfinite(number := float(value)):
            return number
    return None


KIND = Command
