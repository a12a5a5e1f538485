"""Runs a command engine several times, and sums up the figures that it prints."""

from collections import defaultdict
from statistics import median
from typing import Annotated, Self

from pydantic import Field, model_validator

from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import JsonObject
from quantledger.schemas.outside import CommandEngineSpec
from quantledger.stages.base import Job
from quantledger.stages.outside.base import MayRunOutside

WALL_SECONDS = "wall_seconds"
_COUNTS = ("runs", "windows", "prompt_tokens", "generated_tokens")


class TimesEngine(MayRunOutside):
    model: Annotated[str, Relation.CANDIDATE]
    engine: CommandEngineSpec
    runs: int = Field(5, ge=2)
    warmup: int = Field(1, ge=0)
    """Runs that come first and do not count."""

    @model_validator(mode="after")
    def _figures_have_their_own_names(self) -> Self:
        for name in sorted(self.engine.metrics.keys() & {WALL_SECONDS, *_COUNTS}):
            raise ValueError(f'the name "{name}" is taken; give the engine\'s metric another')
        return self


class Timing(TimesEngine):
    kind = kinds.TIMING
    version = 1
    timed = True

    windows: Annotated[str, Relation.DATA]
    """Nothing is scored on them, so they may overlap calibration data."""

    def run(self, job: Job) -> JsonObject:
        from quantledger.formats.windows import WindowSet
        from quantledger.stages.outside.command_engine import EngineRunner
        from quantledger.stages.outside.printed import read_figures

        window_set = WindowSet.read(job.paths[self.windows])
        runner = EngineRunner(self.engine, job, self.model, window_set)
        readings: dict[str, dict[int, list[float | None]]] = defaultdict(lambda: defaultdict(list))
        for run in range(-self.warmup, self.runs):
            for window, tokens in window_set:
                ran = runner.run(window, tokens)
                figures = read_figures(self.engine.metrics, ran.printed, ran.logged)
                for name, value in (figures | {WALL_SECONDS: ran.seconds}).items():
                    if run >= 0:
                        readings[name][run].append(value)
            job.progress(self.warmup + run + 1, self.warmup + self.runs)
        scored = window_set.rows
        counts = self.runs, len(window_set.windows), len(window_set.tokens) - scored, scored
        metrics: JsonObject = dict(zip(_COUNTS, counts, strict=True))
        return metrics | {name: _summary(list(runs.values())) for name, runs in readings.items()}


def _summary(runs: list[list[float | None]]) -> JsonObject | None:
    """Void if any reading is missing, since the rest could flatter."""
    if any(None in run for run in runs):
        return None
    values = [median(value for value in run if value is not None) for run in runs]
    middle = median(values)
    spread = (max(values) - min(values)) / abs(middle) if middle else None
    return {"median": middle, "min": min(values), "max": max(values), "spread": spread}


KIND = Timing
