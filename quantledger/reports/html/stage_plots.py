"""The plots of healing and of memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from statistics import median

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.ticker import MaxNLocator, PercentFormatter

from quantledger.reports import healing
from quantledger.reports.html.canvas import LINE, MUTED, Plot, Series, binary_unit, short
from quantledger.reports.text import size
from quantledger.schemas.resources import Usage
from quantledger.stages.healing.metrics import HealMetrics

_OWN, _MAPPED = Series("its own memory", 0), Series("with mapped files", 1)
_STAGES_SHOWN = 8


def healing_plots(found: HealMetrics) -> Iterator[Plot]:
    gains: dict[tuple[int, str], float] = {}
    for tensor in found.tensors:
        layer, role = healing.place(tensor)
        if layer is not None:
            gains[layer, role] = healing.gain(tensor)
    if not gains:
        return
    caption = "The median of the layer's tensors. The band runs from the least gain to the most."
    yield Plot("Gain by layer", caption, partial(_by_layer, gains))
    caption = "The stronger the colour, the larger the gain, from 0 to 100%. A dot marks no gain."
    height = min(max(2.9, 0.7 + 0.2 * len({role for _, role in gains})), 9)
    yield Plot("Gain by tensor", caption, partial(_by_tensor, gains), height=height)


def _by_layer(gains: Mapping[tuple[int, str], float], axes: Axes) -> None:
    layers = defaultdict(list)
    for (layer, _), gain in sorted(gains.items()):
        layers[layer].append(gain)
    least, middle, most = ([pick(each) for each in layers.values()] for pick in (min, median, max))
    axes.fill_between(list(layers), least, most, color=_OWN.colour, alpha=0.18, linewidth=0)
    axes.plot(list(layers), middle, marker="o", ms=3, color=_OWN.colour)
    axes.set(xlabel="Layer", ylabel="Error removed", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _by_tensor(gains: Mapping[tuple[int, str], float], axes: Axes) -> None:
    roles = list(dict.fromkeys(role for _, role in gains))
    cells = {(layer, roles.index(role)): min(gain, 1) for (layer, role), gain in gains.items()}
    boxes = [
        [(x - 0.44, y - 0.46), (x + 0.44, y - 0.46), (x + 0.44, y + 0.46), (x - 0.44, y + 0.46)]
        for x, y in cells
    ]
    colours = [(_OWN.colour, max(gain, 0)) for gain in cells.values()]
    axes.add_collection(PolyCollection(boxes, facecolors=colours, linewidths=0))
    none = [place for place, gain in cells.items() if gain <= 0]
    axes.plot([x for x, _ in none], [y for _, y in none], "o", ms=1.5, color=MUTED)
    layers = [layer for layer, _ in cells]
    axes.set(xlim=(min(layers) - 0.5, max(layers) + 0.5), ylim=(len(roles) - 0.5, -0.5))
    axes.set_yticks(range(len(roles)), [short(role, 18) for role in roles])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("Layer")
    axes.grid(False)
    axes.spines[:].set_visible(False)


def memory_plots(usages: Mapping[str, Usage]) -> Iterator[Plot]:
    if not any(usage.timeline for usage in usages.values()):
        return
    caption = "The stages end to end, in the plan's order. Thin lines part them."
    yield Plot("Memory over time", caption, partial(_over_time, usages), [_OWN, _MAPPED])
    caption = "The stages that held the most memory of their own."
    yield Plot("Peak memory", caption, partial(_peaks, usages))


def _over_time(usages: Mapping[str, Usage], axes: Axes) -> None:
    total = sum(usage.wall_seconds for usage in usages.values())
    clock, tick = ("Minutes", 60) if total > 600 else ("Seconds", 1)
    unit, scale = binary_unit(max(usage.peak_resident for usage in usages.values()))
    start, edges, own, whole = 0.0, [0.0], [], []
    for usage in usages.values():
        for moment in usage.timeline:
            edges.append((start + moment.seconds) / tick)
            own.append(moment.memory / scale)
            whole.append((moment.memory + moment.mapped) / scale)
        start += usage.wall_seconds
        axes.axvline(start / tick, color=LINE, linewidth=0.6, zorder=0)
    axes.stairs(whole, edges, color=_MAPPED.colour, linewidth=1, baseline=None)
    axes.stairs(own, edges, color=_OWN.colour, fill=True, alpha=0.2)
    axes.stairs(own, edges, color=_OWN.colour, linewidth=1.4, baseline=None)
    axes.set(xlabel=clock, ylabel=unit)
    axes.margins(x=0)
    axes.grid(False, axis="x")


def _peaks(usages: Mapping[str, Usage], axes: Axes) -> None:
    names = sorted(usages, key=lambda name: -usages[name].peak_memory)[:_STAGES_SHOWN]
    peaks = [usages[name].peak_memory for name in names]
    bars = axes.barh(range(len(names)), peaks, height=0.6, color=_OWN.colour)
    axes.bar_label(bars, [size(peak) for peak in peaks], padding=4)
    axes.set_yticks(range(len(names)), [short(name, 22) for name in names])
    axes.set(xticks=[], xlim=(0, 1.3 * max(*peaks, 1)), ylim=(max(len(names), 4) - 0.5, -0.5))
    axes.grid(False)
    axes.spines["bottom"].set_visible(False)
