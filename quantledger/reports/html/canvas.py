"""Turns matplotlib drawings into inline SVG that follows the page's colours and never varies."""

import io
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from xml.etree import ElementTree

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from quantledger.reports.text import printable

# Drawings use stand-in colours, each of which becomes a CSS variable of the page.
_VARIABLES = ["ink", "muted", "line", "card", "failed", *(f"series-{n}" for n in range(8))]
INK, MUTED, LINE, CARD, FAILED, *_SERIES = (f"#0100{n:02x}" for n in range(len(_VARIABLES)))
_SHAPES = {"o": "●", "s": "■", "D": "◆", "^": "▲", "v": "▼"}
_WIDTH_INCHES = 4.8
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "quantledger",
    "text.parse_math": False,
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": LINE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": LINE,
    "grid.linewidth": 0.6,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.linewidth": 1.6,
    "lines.markersize": 5,
}
_DECIMAL = re.compile(r"-?\d+\.\d{3,}")
_REFERENCE = re.compile(r"(?<=url\(#)\w+")


@dataclass(frozen=True)
class Series:
    """One model's look, the same in every plot."""

    name: str
    number: int

    @property
    def colour(self) -> str:
        return _SERIES[self.slot]

    @property
    def slot(self) -> int:
        return self.number % len(_SERIES)

    @property
    def marker(self) -> str:
        return list(_SHAPES)[self.number % len(_SHAPES)]

    @property
    def symbol(self) -> str:
        return _SHAPES[self.marker]


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    draw: Callable[[Axes], None]
    legend: Sequence[Series] = field(default_factory=list)
    height: float = 2.9

    def svg(self, prefix: str) -> Markup:
        """`prefix` keeps its ids apart from those of the page's other plots."""
        out = io.StringIO()
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            # The browser draws the text, with fonts of its own.
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = Figure(figsize=(_WIDTH_INCHES, self.height), layout="constrained")
            self.draw(figure.add_subplot())
            undated = dict.fromkeys(("Date", "Creator", "Format", "Type"))
            figure.savefig(out, format="svg", transparent=True, metadata=undated)
        return _inline(ElementTree.fromstring(out.getvalue()), prefix, printable(self.title))


def _inline(root: ElementTree.Element, prefix: str, title: str) -> Markup:
    ids: dict[str, str] = {}

    def renamed(name: str) -> str:
        return ids.setdefault(name, f"{prefix}-{len(ids)}")

    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element[:] = [child for child in element if not child.tag.endswith("}style")]
        element.tail = None
        element.text = element.text if element.tag == "text" else None
        attributes = {key.rpartition("}")[2]: value for key, value in element.attrib.items()}
        element.attrib.clear()
        for key, value in attributes.items():
            if key == "href":
                element.set(key, f"#{renamed(value[1:])}")
            elif key != "id":
                element.set(key, _tidy(_REFERENCE.sub(lambda found: renamed(found[0]), value)))
            elif element.tag != "g":
                element.set(key, renamed(value))
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": title}
    return Markup(ElementTree.tostring(root, encoding="unicode"))


def _tidy(value: str) -> str:
    """Rounding also hides the last digits, in which machines differ."""
    value = _DECIMAL.sub(lambda found: f"{round(float(found[0]), 2) + 0.0:g}", value)
    value = re.sub(r"#0100(..)", lambda found: f"var(--{_VARIABLES[int(found[1], 16)]})", value)
    return " ".join(re.sub(r"; font-family: [^;]*", "", value).split())


def short(name: str, width: int = 24) -> str:
    """Names of quants differ at their ends."""
    text = printable(name)
    return text if len(text) <= width else f"…{text[1 - width :]}"


def logarithmic(axes: Axes, which: str, values: Iterable[float], least_span: float = 20) -> bool:
    """Use a logarithmic axis if the values are positive and far enough apart to need it."""
    known = sorted(values)
    if not known or known[0] <= 0 or known[-1] < least_span * known[0]:
        return False
    axes.set(**{f"{which}scale": "log"})
    axis: Axis = getattr(axes, f"{which}axis")
    steps = (1, 2, 5) if known[-1] < 1000 * known[0] else (1,)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    return True


def binary_unit(largest: int) -> tuple[str, int]:
    return ("GiB", 1 << 30) if largest >= 1 << 30 else ("MiB", 1 << 20)
