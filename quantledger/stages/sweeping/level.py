"""One level: its runs, what voids them, and what is left to score."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from quantledger.runners.sweep.streams import Burst, Engine, Stream
from quantledger.schemas.speed import Flag, Level, SpeedRun
from quantledger.stages.sweeping import checks, figures
from quantledger.stages.sweeping.prompts import Prompt

_REPLAY_FAULTS = {
    "hidden": "tokens were generated but never sent, as a replay with logprobs confirmed",
    "over-counted": "more tokens were counted than were sent, and a replay did not find them",
}


@dataclass
class LevelRuns:
    engine: Engine
    max_tokens: int
    chat: bool

    _runs: list[SpeedRun] = field(default_factory=list)
    _faults: list[str] = field(default_factory=list)
    _flags: set[Flag] = field(default_factory=set)
    _buffered_runs: int = 0
    _suspect: tuple[int, Prompt, Stream] | None = None

    def prime(self, prefixes: Sequence[str]) -> None:
        """Without the prefix in its cache, the engine would be timed on other work."""
        streams = self.engine.run(prefixes).streams
        self._faults += [
            f"the shared prefix failed: {each.fault}" for each in streams if each.fault
        ]
        self.engine.mishaps()  # as in a warm-up, a load here is not timed

    def add(self, prompts: Sequence[Prompt], burst: Burst, *, warm_up: bool) -> None:
        counter = self.engine.counter
        faults: Counter[str] = Counter()
        for prompt, stream in zip(prompts, burst.streams, strict=True):
            if fault := stream.fault or checks.prompt_fault(stream, prompt, counter, self.chat):
                faults[fault] += 1
            elif not warm_up:
                self._flags.update(checks.flags(stream, prompt, counter, self.max_tokens))
                missing = checks.unexplained(stream, counter)
                if missing > (self._suspect[0] if self._suspect else 0):
                    self._suspect = missing, prompt, stream
        ended = [stream for stream in burst.streams if not stream.fault]
        self._faults += [f"a stream failed: {fault}" for fault in faults]
        self._runs.append(
            SpeedRun(
                warm_up=warm_up,
                void=bool(faults),
                why_void=[f"{count} of {len(prompts)}: {fault}" for fault, count in faults.items()],
                wall_s=figures.rounded(burst.wall_seconds),
                prompt_tokens=sum(stream.prompt_tokens for stream in ended),
                cached_tokens=sum(stream.cached_tokens for stream in ended),
                tokens=sum(stream.tokens for stream in ended),
                readings=figures.readings(burst, counter),
            )
        )
        mishaps = self.engine.mishaps()
        if not warm_up:  # a load in the warm-up is not timed
            self._faults += mishaps
            self._buffered_runs += checks.buffered(burst)

    def finish(self, subject: str, repeat: bool, prompt_tokens: int, level: int) -> Level:
        self._replay_suspect()
        scored = [] if self._faults else [run for run in self._runs if not run.warm_up]
        if scored and figures.client_bound(scored):
            self._flags.add("client-bound")
        if scored and 2 * self._buffered_runs >= len(scored):  # enough to move a median
            self._flags.add("buffered")
        speeds, spread = figures.medians(scored)
        return Level(
            **dict(speeds),
            subject=subject,
            repeat=repeat,
            prompt_tokens=prompt_tokens,
            level=level,
            void=bool(self._faults),
            why_void=list(dict.fromkeys(self._faults)),
            thin=len(scored) < 2,
            flags=sorted(self._flags),
            prompts_checked=self.engine.counter is not None and not self.chat,
            spread=spread,
            runs=self._runs,
        )

    def _replay_suspect(self) -> None:
        if self._suspect is None or self._faults:
            return
        _, prompt, stream = self._suspect
        (replay,) = self.engine.run([prompt.text], logprobs=True).streams
        found = checks.judge_replay(stream, replay, self.engine.counter)
        if found in _REPLAY_FAULTS:
            self._faults.append(_REPLAY_FAULTS[found])
        elif found == "unproven":
            self._flags.add("unconfirmed-count")
