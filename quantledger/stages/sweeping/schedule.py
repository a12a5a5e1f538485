"""The order of a sweep: each subject in turn, and then the first again to show the drift."""

import secrets
import time
from collections import defaultdict
from itertools import product
from statistics import median
from typing import TYPE_CHECKING

import psutil

from quantledger.runners.sweep import host
from quantledger.runners.sweep.sensors import Sensors
from quantledger.runners.sweep.streams import Demand, TokenCounter
from quantledger.schemas.speed import Conditions, Level, Subject, SweepMetrics
from quantledger.stages.base import Job
from quantledger.stages.sweeping import figures, prompts
from quantledger.stages.sweeping.level import LevelRuns
from quantledger.stages.sweeping.prompts import Prompt
from quantledger.stages.sweeping.subjects import Contestant, contestants

if TYPE_CHECKING:
    from quantledger.stages.sweep import Sweep

_CONTEXT_STEP = 256

_Place = tuple[bool, int, int]
"""Whether it is of the repeated pass, its prompt length and its level."""


def measure(sweep: "Sweep", job: Job) -> SweepMetrics:
    placement = host.Placement.choose(job.threads, host.usable_cores())
    # Another subject's tokenizer, or a chat template, can make more tokens of the same prompt.
    longest = (sweep.shared_prefix + sweep.prompt_tokens[-1]) * 5 // 4 + 96 + sweep.max_tokens
    demand = Demand(
        max_tokens=sweep.max_tokens,
        chat=sweep.chat,
        context=longest + -longest % _CONTEXT_STEP,
        streams=sweep.levels[-1],
        threads=placement.threads,
        timeout=sweep.run_timeout,
    )
    with Sensors(sweep.max_celsius, sweep.max_watts) as sensors, placement.as_engine():
        field = contestants(sweep, job, demand, placement)
        schedule = _Schedule(sweep, job, sensors, field)
        levels = schedule.run()
    return SweepMetrics(
        sweep_id=schedule.id,
        chat=sweep.chat,
        max_tokens=sweep.max_tokens,
        shared_prefix=sweep.shared_prefix,
        conditions=Conditions(
            threads=placement.threads,
            client_core=placement.client_cpu,
            page_cache=sweep.page_cache,
            peak_celsius=sensors.peaks.get("celsius"),
            peak_watts=sensors.peaks.get("watts"),
        ),
        subjects=list(map(schedule.subject, field)),
        levels=levels,
        drift=figures.drifts(levels),
        headlines=figures.headlines(levels),
    )


class _Schedule:
    def __init__(self, sweep: "Sweep", job: Job, sensors: Sensors, field: list[Contestant]) -> None:
        self.id = secrets.token_hex(8)
        self._sweep, self._job, self._sensors = sweep, job, sensors
        self._passes = [(each, False) for each in field] + [(field[0], True)] * (len(field) > 1)
        self._cold = sweep.page_cache == "cold"
        self._warm_ups = int(sweep.warm_up and not self._cold)
        self._prompts: dict[_Place, tuple[str, list[list[Prompt]]]] = {}
        self._loads: dict[str, list[float]] = defaultdict(list)
        self._done, self._unused = 0, True

    def run(self) -> list[Level]:
        levels = []
        for contestant, repeat in self._passes:
            try:
                self._start(contestant)
                if not self._prompts:
                    self._write_prompts(contestant.engine.counter)
                for length, level in product(self._sweep.prompt_tokens, self._sweep.levels):
                    levels.append(self._level(contestant, (repeat, length, level)))
            finally:
                contestant.engine.stop()
        return levels

    def subject(self, contestant: Contestant) -> Subject:
        bound = contestant.table.url is None
        return Subject(
            name=contestant.name,
            engine=contestant.table.label,
            api=contestant.table.api,
            version=contestant.engine.version,
            model=contestant.model,
            model_sha256=contestant.sha256,
            bound=bound,
            load_s=figures.rounded(median(self._loads[contestant.name])) if bound else None,
        )

    def _start(self, contestant: Contestant) -> None:
        weights = contestant.engine.weights()
        if self._cold:
            host.evict(weights)
        elif sum(path.stat().st_size for path in weights) < psutil.virtual_memory().available:
            host.warm(weights)
        began = time.perf_counter()
        contestant.engine.start()
        self._loads[contestant.name].append(time.perf_counter() - began)
        self._unused = True

    def _write_prompts(self, counter: TokenCounter | None) -> None:
        """Once, so that every subject gets the same strings.

        The repeated pass has its own, since a server at a URL still holds the first ones.
        """
        sweep = self._sweep
        repeats = {repeat for _, repeat in self._passes}
        for place in product(repeats, sweep.prompt_tokens, sweep.levels):
            _, length, level = place
            prefix = prompts.shared_prefix(self.id, place, sweep.shared_prefix, counter)
            runs = [
                [
                    prompts.prompt(self.id, (place, run, stream), length, prefix, counter)
                    for stream in range(level)
                ]
                for run in range(self._warm_ups + sweep.scored_runs(level))
            ]
            self._prompts[place] = prefix, runs

    def _level(self, contestant: Contestant, place: _Place) -> Level:
        engine, (prefix, runs) = contestant.engine, self._prompts[place]
        tally = LevelRuns(engine, self._sweep.max_tokens, self._sweep.chat)
        if prefix:  # once for each stream, since a slot may keep a cache of its own
            tally.prime([prefix] * len(runs[0]))
        for index, batch in enumerate(runs):
            self._sensors.check()
            if self._cold and not self._unused:
                engine.stop()
                self._start(contestant)
            self._unused = False
            burst = engine.run([prompt.text for prompt in batch])
            tally.add(batch, burst, warm_up=index < self._warm_ups)
            self._advance(len(batch))
            if burst.timed_out:  # the level is void, and each further run would wait as long
                break
        self._sensors.check()
        return tally.finish(contestant.name, *place)

    def _advance(self, streams: int) -> None:
        self._done += streams
        one_pass = [runs for place, (_, runs) in self._prompts.items() if not place[0]]
        total = len(self._passes) * sum(len(batch) for runs in one_pass for batch in runs)
        self._job.progress(self._done, total)
