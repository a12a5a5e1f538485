"""Lays out the lineage as rows, one for each input and stage, with arcs from source to reader."""

from dataclasses import dataclass

from quantledger.gates.audit import Audit
from quantledger.schemas.artifact import Artifact, Relation

ROW = 48
"""Pixels; the style sheet gives each row this height."""
WIDTH = 124
_STRONGEST_FIRST = ("weights", "calibration", "data")


@dataclass(frozen=True)
class Node:
    name: str
    kind: str
    artifact: Artifact | None
    sources: list[str]
    released: bool


@dataclass(frozen=True)
class Arc:
    path: str
    style: str


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]
    arcs: list[Arc]


def graph(audit: Audit) -> Graph:
    """A stage's inner steps, such as `q4/imatrix`, are folded into it."""
    producer = audit.lineage.producer
    private = {step.name for step in audit.protocol.steps if step.private}
    kinds: dict[str, dict[str, None]] = {}
    reads: dict[str, list[tuple[str, str]]] = {}

    def owner(name: str) -> str:
        outer = name.partition("/")[0]
        return outer if name in audit.steps and outer in audit.steps else name

    def node_of(artifact: str) -> str:
        return owner(producer[artifact].name) if artifact in producer else artifact

    for step in audit.protocol.steps:
        if owner(step.name) == step.name or step.sources(Relation.WEIGHTS):
            kinds.setdefault(owner(step.name), {})[step.kind] = None
        for link in step.inputs.values():
            descends = link.relation in (Relation.WEIGHTS, Relation.CALIBRATION)
            style = link.relation.value if descends else "data"
            reads.setdefault(owner(step.name), []).append((node_of(link.source), style))
    for name, told in sorted(audit.protocol.declared.items()):
        declared = [(node_of(source), "weights") for source in told.derived_from]
        declared += [(node_of(source), "calibration") for source in told.calibration or []]
        reads.setdefault(node_of(name), []).extend(declared)

    names = sorted(audit.artifacts.keys() - producer.keys())
    names += [name for name in audit.steps if owner(name) == name]
    rows = {name: row for row, name in enumerate(names)}
    released = set(map(node_of, audit.protocol.release))
    nodes, arcs = [], []
    for name in rows:
        found = sorted(reads.get(name, []), key=lambda read: -_STRONGEST_FIRST.index(read[1]))
        styles = {source: style for source, style in found if source in rows and source != name}
        artifact = None if name in private else audit.artifacts.get(name)
        sources = sorted(styles, key=rows.__getitem__)
        nodes.append(
            Node(name, ", ".join(kinds.get(name, ["input"])), artifact, sources, name in released)
        )
        arcs += [
            Arc(_path(rows[source], rows[name], len(rows)), styles[source]) for source in sources
        ]
    return Graph(nodes, sorted(arcs, key=lambda arc: -_STRONGEST_FIRST.index(arc.style)))


def _path(first: int, last: int, rows: int) -> str:
    """Longer arcs swing wider. A curve reaches three quarters of the way to its control points."""
    x, span = WIDTH - 10, abs(last - first)
    top, bottom = (row * ROW + ROW // 2 for row in (first, last))
    bulge = x - 16 - 132 * span // max(rows - 2, span, 4)
    return f"M{x} {top}C{bulge} {top} {bulge} {bottom} {x} {bottom}"
