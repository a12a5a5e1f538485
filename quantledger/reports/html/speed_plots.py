"""Throughput and latency against concurrency."""

import math
from collections.abc import Iterator
from functools import partial

from matplotlib.axes import Axes

from quantledger.gates.speed import UNBOUND
from quantledger.reports.html.canvas import CARD, FAILED, Plot, Series
from quantledger.schemas.speed import Level, SweepMetrics

_PLOTS = {
    "total_tok_s": ("Throughput", "Tokens a second, all streams"),
    "decode_tok_s_p50": ("Speed of one stream", "Tokens a second, median"),
    "ttft_ms_p50": ("Time to the first token", "Milliseconds, median"),
    "itl_ms_p50": ("Time between tokens", "Milliseconds, median"),
}
_Lines = dict[Series, list[Level]]


def sweep_plots(found: SweepMetrics) -> Iterator[Plot]:
    lines = _lines(found)
    caption = "Each point is the median of its runs."
    if any(level.flags for level in found.levels):
        caption += " A hollow one is flagged: the table says why."
    if any(level.void for level in found.levels):
        caption += " A void level has no figure, and breaks the line."
    all_void = bool(found.levels) and all(level.void for level in found.levels)
    for metric, (title, unit) in _PLOTS.items():
        measured = any(getattr(level, metric) is not None for level in found.levels)
        if measured or (all_void and metric == "total_tok_s"):
            yield Plot(title, caption, partial(_draw, lines, metric, unit), list(lines))


def _lines(found: SweepMetrics) -> _Lines:
    unbound = {subject.name for subject in found.subjects if not subject.bound}
    lengths = {level.prompt_tokens for level in found.levels}
    named: dict[str, list[Level]] = {}
    for level in sorted(found.levels, key=lambda level: level.level):
        name = level.subject + f", prompt of {level.prompt_tokens}" * (len(lengths) > 1)
        name += ", again" * level.repeat + f" ({UNBOUND})" * (level.subject in unbound)
        named.setdefault(name, []).append(level)
    return {Series(name, number): levels for number, (name, levels) in enumerate(named.items())}


def _draw(lines: _Lines, metric: str, unit: str, axes: Axes) -> None:
    counts = sorted({level.level for levels in lines.values() for level in levels})
    voids = dict.fromkeys(counts, 0)
    for look, levels in lines.items():
        across = [counts.index(level.level) for level in levels]
        read = [None if level.void else getattr(level, metric) for level in levels]
        values = [math.nan if value is None else value for value in read]
        axes.plot(across, values, color=look.colour)
        for x, value, level in zip(across, values, levels, strict=True):
            face = CARD if level.flags else look.colour
            axes.plot(x, value, look.marker, color=look.colour, mfc=face)
            if level.void:
                # Above the frame, where it cannot be taken for a reading.
                axes.annotate(
                    f"{look.symbol} void",
                    (x, 1),
                    (0, 3 + 11 * voids[level.level]),
                    xycoords=axes.get_xaxis_transform(),
                    textcoords="offset points",
                    color=look.colour,
                    ha="center",
                )
                voids[level.level] += 1
    for x, count in enumerate(counts):
        if voids[count] == len(lines):
            axes.axvspan(x - 0.2, x + 0.2, color=FAILED, alpha=0.1, linewidth=0)
    axes.set_xticks(range(len(counts)), map(str, counts))
    axes.set(xlabel="Concurrent streams", ylabel=unit, xlim=(-0.4, len(counts) - 0.6))
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    if all(level.void for levels in lines.values() for level in levels):
        axes.set_yticks([])
