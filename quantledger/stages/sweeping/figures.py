"""From streams to a run's readings, and from runs to a level's figures."""

from collections.abc import Iterable, Sequence
from statistics import median

import numpy as np

from quantledger.runners.sweep.streams import Burst, Stream, TokenCounter
from quantledger.schemas.speed import Drift, Headline, Level, SpeedRun, Speeds
from quantledger.stages.sweeping.checks import tokens_at_first

BUSY_CLIENT = 0.8
"""The share of a run's time above which the client, and not the engine, sets the pace."""


def readings(burst: Burst, counter: TokenCounter | None) -> Speeds:
    """Over the streams that ended well."""
    streams = [stream for stream in burst.streams if not stream.fault]
    if not streams:
        return Speeds()
    first = [1000 * stream.times[0] for stream in streams]
    rates, gaps = [], []
    for stream in streams:
        later = stream.tokens - tokens_at_first(stream, counter)
        times = np.array(stream.times[stream.times.count(stream.times[0]) - 1 :])
        if later > 0 and times.size > 1:
            rates.append(later / (times[-1] - times[0]))
            gaps.append(np.diff(times) * (1000 * (times.size - 1) / later))
    latencies = np.concatenate(gaps) if gaps else None
    own = [stream.server_rate for stream in streams if stream.server_rate is not None]
    last = max(stream.times[-1] for stream in streams)
    return _speeds(
        ttft_ms_p50=median(first),
        ttft_ms_p95=nearest_rank(first, 95),
        decode_tok_s_p50=median(rates) if rates else None,
        decode_tok_s_sum=sum(rates) if rates else None,
        total_tok_s=sum(stream.tokens for stream in streams) / last if last > 0 else None,
        itl_ms_p50=None if latencies is None else float(np.median(latencies)),
        itl_ms_p95=None if latencies is None else nearest_rank(latencies, 95),
        server_tok_s=median(own) if own else None,
        overlap=overlap(streams),
        client_cpu_s=burst.client_cpu_seconds,
        engine_cpu_s=burst.engine_cpu_seconds,
    )


def nearest_rank(values: "Sequence[float] | np.ndarray", percent: int) -> float:
    return float(np.sort(values)[-(-len(values) * percent // 100) - 1])


def overlap(streams: Sequence[Stream]) -> float | None:
    """The mean share of the streams that were decoding, over the time in which any was."""
    spans = sorted((stream.times[0], stream.times[-1]) for stream in streams)
    covered, reached = 0.0, spans[0][0]
    for start, end in spans:
        covered += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return sum(end - start for start, end in spans) / covered / len(spans) if covered else None


def medians(runs: Sequence[SpeedRun]) -> tuple[Speeds, dict[str, float]]:
    """Each figure that every run has, and its spread, (max - min) / median."""
    middle, spread = {}, {}
    for name in Speeds.model_fields:
        values = [getattr(run.readings, name) for run in runs]
        if values and None not in values:
            middle[name] = median(values)
            if len(values) > 1 and middle[name]:
                spread[name] = rounded((max(values) - min(values)) / middle[name])
    return _speeds(**middle), spread


def client_bound(runs: Sequence[SpeedRun]) -> bool:
    return median((run.readings.client_cpu_s or 0) / run.wall_s for run in runs) > BUSY_CLIENT


def drifts(levels: Sequence[Level]) -> list[Drift]:
    firsts = {(each.subject, each.prompt_tokens, each.level): each for each in reversed(levels)}
    found = []
    for again in (each for each in levels if each.repeat):
        first = firsts[again.subject, again.prompt_tokens, again.level]
        pairs = {name: (getattr(first, name), getattr(again, name)) for name in Speeds.model_fields}
        change = {
            name: rounded(after / before - 1)
            for name, (before, after) in pairs.items()
            if before and after is not None
        }
        found.append(
            Drift(
                subject=again.subject,
                prompt_tokens=again.prompt_tokens,
                level=again.level,
                change=change,
            )
        )
    return found


def headlines(levels: Iterable[Level]) -> list[Headline]:
    """For each subject and prompt length, the best total rate of a level with nothing amiss."""
    best: dict[tuple[str, int], Headline] = {}
    for each in levels:
        if each.total_tok_s and not (each.repeat or each.thin or each.flags):
            rival = best.get((each.subject, each.prompt_tokens))
            if rival is None or each.total_tok_s > rival.total_tok_s:
                fields = each.model_dump(include=set(Headline.model_fields))
                best[each.subject, each.prompt_tokens] = Headline(**fields)
    return list(best.values())


def rounded(value: float) -> float:
    """A clock gives no more digits than these, and a receipt carries them all."""
    return float(f"{value:.5g}")


def _speeds(**values: float | None) -> Speeds:
    return Speeds(**{name: rounded(value) for name, value in values.items() if value is not None})
