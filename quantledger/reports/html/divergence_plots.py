"""The plots of one `kld` stage. They draw stored figures and intervals, and compute none."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from quantledger.gates.audit import Audit
from quantledger.reports import results
from quantledger.reports.html.canvas import (
    CARD,
    LINE,
    MUTED,
    Plot,
    Series,
    binary_unit,
    logarithmic,
    short,
)
from quantledger.schemas.metrics import Interval, KldMetrics

_TAIL = {"50": "median", "75": "75%", "90": "90%", "95": "95%", "99": "99%", "99.9": "99.9%"}
_NAMED_POINTS = 8


@dataclass(frozen=True)
class DivergencePlots:
    audit: Audit
    found: KldMetrics

    @cached_property
    def series(self) -> dict[str, Series]:
        return {
            each.name: Series(results.labelled(self.audit, each.name), number)
            for number, each in enumerate(self.found.candidates)
        }

    def overall(self) -> Iterator[Plot]:
        if known := results.sizes(self.audit, self.found):
            caption = (
                "Lower and further left is better. Filled points lie on the frontier: no other"
                " model beats them without being larger."
            )
            yield Plot("KLD against file size", caption, self._size, self._legend(known))
        if names := [each.name for each in self.found.candidates if len(each.domains) > 1]:
            rows = len(names) * len(self._domains)
            caption = "Each model's mean KLD on each kind of text."
            yield Plot("KLD by domain", caption, self._by_domain, self._legend(names), _tall(rows))

    def paired(self) -> Iterator[Plot]:
        pairs = results.against_first(self.found)
        if not pairs:
            return
        baseline, legend = pairs[0].baseline, self._legend([pair.candidate for pair in pairs])
        yield Plot(
            "Paired ratio by domain",
            f"Mean KLD over that of {baseline}, on the same windows. Left of the dashed line is"
            " better.",
            self._ratios,
            legend,
            _tall(len(pairs) * (len(self._domains) + 1)),
        )
        if self.found.candidates[0].per_window:
            caption = f"One point for each window. Below the dashed line, it beats {baseline}."
            yield Plot("Window by window", caption, self._windows, legend)

    def distributions(self) -> Iterator[Plot]:
        if names := [each.name for each in self.found.candidates if each.kld_percentiles]:
            caption = "Percentiles of the KLD of single tokens. A mean can hide rare large errors."
            yield Plot("The tail", caption, self._tail, self._legend(names))
        if names := [each.name for each in self.found.candidates if each.confidence]:
            caption = "On the dashed line, a model is right as often as it expects to be."
            yield Plot("Reliability", caption, self._reliability, self._legend(names))

    def _legend(self, names: Iterable[str]) -> list[Series]:
        return [self.series[name] for name in names if name in self.series]

    @cached_property
    def _domains(self) -> list[str]:
        domains = sorted({domain for each in self.found.candidates for domain in each.domains})
        return domains if len(domains) > 1 else []

    def _size(self, axes: Axes) -> None:
        known = results.sizes(self.audit, self.found)
        unit, scale = binary_unit(max(known.values()))
        best = results.worth_their_size(self.audit, self.found)
        across = [known[each.name] / scale for each in best]
        axes.plot(across, [each.mean_kld for each in best], color=MUTED, linewidth=1, linestyle=":")
        shown = [each for each in self.found.candidates if each.name in known]
        low, high = min(known.values()) / scale, max(known.values()) / scale
        for each in shown:
            look, x = self.series[each.name], known[each.name] / scale
            if span := each.intervals.get("mean_kld"):
                axes.plot([x, x], [span.low, span.high], color=look.colour)
            face = look.colour if each in best else CARD
            axes.plot(x, each.mean_kld, look.marker, color=look.colour, mfc=face, ms=6.5)
            if len(shown) <= _NAMED_POINTS:
                side = -1 if x > low + 0.7 * (high - low) else 1
                axes.annotate(
                    short(each.name, 18),
                    (x, each.mean_kld),
                    (8 * side, 0),
                    textcoords="offset points",
                    ha="left" if side > 0 else "right",
                    va="center",
                )
        margin = max(0.1 * (high - low), 0.05 * high, 1e-6)
        axes.set(xlim=(low - margin, high + margin), xlabel=f"File size, {unit}")
        axes.set_ylabel("Mean KLD, nats")
        axes.margins(y=0.12)
        if not logarithmic(axes, "y", [each.mean_kld for each in shown]):
            axes.set_ylim(bottom=0)

    def _by_domain(self, axes: Axes) -> None:
        marks = [
            _Mark(row, self.series[each.name], part.mean_kld, part.intervals.get("mean_kld"))
            for each in self.found.candidates
            for row, domain in enumerate(self._domains)
            if (part := each.domains.get(domain))
        ]
        _forest(axes, self._domains, marks)
        axes.set_xlabel("Mean KLD, nats")

    def _ratios(self, axes: Axes) -> None:
        marks = [
            _Mark(row, self.series[pair.candidate], kld.ratio, kld.ratio_interval)
            for pair in results.against_first(self.found)
            for row, part in enumerate([pair.metrics, *map(pair.domains.get, self._domains)])
            if part and (kld := part.get("mean_kld")) and kld.ratio is not None
        ]
        axes.axvline(1, color=MUTED, linewidth=1, linestyle="--")
        _forest(axes, ["all text", *self._domains], marks)
        axes.set_xlabel(f"KLD ratio to {short(self.found.candidates[0].name)}")

    def _windows(self, axes: Axes) -> None:
        first, *others = self.found.candidates
        baseline = [window.mean_kld for window in first.per_window]
        values = baseline.copy()
        for each in others:
            own = [window.mean_kld for window in each.per_window]
            if len(own) == len(baseline):
                look, dot = self.series[each.name], 4.5 if len(own) <= 60 else 2.5
                axes.plot(baseline, own, look.marker, color=look.colour, ms=dot, mew=0, alpha=0.8)
                values += own
        ends = [min(baseline), max(baseline)]
        if logarithmic(axes, "y", values):
            logarithmic(axes, "x", baseline)
        else:
            ends[0] = 0
        if axes.get_yscale() == "log" and axes.get_xscale() != "log":
            ends = [ends[0] + (ends[1] - ends[0]) * step / 20 for step in range(21)]
        versus = short(others[0].name) if len(others) == 1 else "the others"
        axes.plot(ends, ends, color=MUTED, linewidth=1, linestyle="--")
        axes.set(xlabel=f"Window's KLD, {short(first.name)}", ylabel=f"Window's KLD, {versus}")

    def _tail(self, axes: Axes) -> None:
        values: list[float] = []
        for each in self.found.candidates:
            tail = [*map(each.kld_percentiles.get, _TAIL), each.max_kld]
            points = {x: value for x, value in enumerate(tail) if value is not None}
            look = self.series[each.name]
            axes.plot(list(points), list(points.values()), marker=look.marker, color=look.colour)
            values += points.values()
        axes.set_xticks(range(len(_TAIL) + 1), [*_TAIL.values(), "worst"])
        axes.set(xlabel="Percentile of tokens", ylabel="KLD, nats")
        logarithmic(axes, "y", values)

    def _reliability(self, axes: Axes) -> None:
        axes.plot([0, 1], [0, 1], color=MUTED, linewidth=1, linestyle="--")
        for each in self.found.candidates:
            if each.confidence:
                bins, look = [b for b in each.confidence.bins if b.tokens], self.series[each.name]
                expected, right = [b.confidence for b in bins], [b.accuracy for b in bins]
                axes.plot(expected, right, marker=look.marker, color=look.colour, ms=4, lw=1.2)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.set(xlabel="Probability of the top token", ylabel="How often it is right")


@dataclass(frozen=True)
class _Mark:
    row: int
    look: Series
    value: float
    interval: Interval | None


def _tall(marks: int) -> float:
    return min(max(2.9, 0.7 + 0.13 * marks), 9)


def _forest(axes: Axes, rows: list[str], marks: list[_Mark]) -> None:
    looks = list(dict.fromkeys(mark.look for mark in marks))
    step = min(0.22, 0.7 / max(len(looks), 1))
    for mark in marks:
        y = mark.row + step * (looks.index(mark.look) - (len(looks) - 1) / 2)
        if mark.interval:
            axes.plot([mark.interval.low, mark.interval.high], [y, y], color=mark.look.colour)
        axes.plot(mark.value, y, mark.look.marker, color=mark.look.colour)
    axes.set_yticks(range(len(rows)), [short(row, 16) for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(False, axis="y")
    for row in range(1, len(rows)):
        axes.axhline(row - 0.5, color=LINE, linewidth=0.6)
    if not logarithmic(axes, "x", [mark.value for mark in marks]):
        axes.set_xlim(left=0)
