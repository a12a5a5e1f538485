"""Learns from a run of a few tokens how a graph uses each weight. No architecture is named."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path

import numpy as np

from quantledger.errors import BadInput
from quantledger.kernels.grids import GRIDS
from quantledger.runners.engine import Model, Node
from quantledger.stages.healing.metrics import Reason, UntouchedTensor
from quantledger.stages.healing.pairing import Pair, is_quantized

CACHE_PADDING = 256
"""The engine rounds each sequence's cache up to a multiple of this many cells."""
_WANTED = np.tile([False, False, True, True, True], (2, 1))
_NORMS = ("RMS_NORM", "NORM")


@dataclass(frozen=True)
class Use:
    """One node that reads a weight in which the quant differs from the reference."""

    pair: Pair
    heal: bool
    route: tuple[str, ...]
    """The operations that carry a healed product into the residual stream, if any do."""
    operands: int
    """The same number for all the products that read the same input."""
    router: str | None
    """For experts, the earlier node that holds the weights by which their outputs are mixed."""
    reads_experts: bool
    """Whether these experts read what others gave, so that each has channels of its own."""


@dataclass(frozen=True)
class Survey:
    uses: list[Use]
    """In graph order, up to the last one that is healed."""
    untouched: list[UntouchedTensor]
    cache_width: int
    """Values that the cache holds for each token."""
    state_width: int
    """Values that recurrent layers hold for each sequence."""
    mask_restarts: bool
    """Whether a token that attends only to itself is a first token: no state, no position table."""
    heads: int
    widest: int
    """The most values for each token in a product's input or output, logits aside."""


@dataclass(eq=False)
class _Vertex:
    name: str
    op: str
    shape: tuple[int, ...]
    sources: "list[_Vertex]" = field(default_factory=list)
    readers: "list[_Vertex]" = field(default_factory=list)


class _Recorder:
    def __init__(self) -> None:
        self.vertices: dict[int, _Vertex] = {}

    def wants(self, node: Node) -> bool:
        sources = [self._vertex(source) for source in node.sources]
        vertex = self._vertex(node)
        vertex.sources = sources
        for source in sources:
            source.readers.append(vertex)
        return False

    def visit(self, node: Node) -> None:
        """Never called: nothing is wanted."""

    def _vertex(self, node: Node) -> _Vertex:
        return self.vertices.setdefault(node.address, _Vertex(node.name, node.op, node.shape))


def survey(model: Model, pairs: Mapping[str, Pair], in_scope: set[str], quant: Path) -> Survey:
    recorder = _Recorder()
    with model.context(tokens=_WANTED.size, sequences=2, outputs=_WANTED.size, tap=recorder) as run:
        run.run_together(np.zeros(_WANTED.shape, np.int32), _WANTED)
    graph = list(recorder.vertices.values())

    differing = {name: pair for name, pair in pairs.items() if not pair.is_identical()}
    readers: dict[str, list[_Vertex]] = defaultdict(list)
    followed: list[tuple[Pair, _Vertex]] = []
    for vertex in graph:
        for place, source in enumerate(vertex.sources):
            if source.op == "NONE" and (pair := differing.get(source.name)):
                if place == 0 and _can_follow(vertex, pair):
                    readers[pair.name].append(vertex)
                    followed.append((pair, vertex))
                elif is_quantized(pair.quant):
                    raise BadInput(
                        f"{quant} cannot be healed: its graph reads {pair.name} through "
                        f"{vertex.op} ({vertex.name}), which is not a plain product or look-up "
                        "for each token"
                    )

    untouched = [
        UntouchedTensor(name=name, type=pair.type, reason=reason)
        for name, pair in differing.items()
        if (reason := _reason_to_leave(pair, readers[name], name in in_scope))
    ]
    healed = differing.keys() - {tensor.name for tensor in untouched}
    if not healed:
        raise BadInput(_nothing_to_heal(quant, untouched))
    operands: dict[tuple[_Vertex, ...], int] = {}
    uses = [
        Use(
            pair,
            pair.name in healed,
            _route(vertex) if pair.name in healed else (),
            operands.setdefault(tuple(vertex.sources[1:]), len(operands)),
            _router(vertex, graph),
            _reads_experts(vertex),
        )
        for pair, vertex in followed
    ]
    while not uses[-1].heal:
        uses.pop()

    caches = [v for v in graph if v.op == "NONE" and v.name.startswith("cache_")]
    states = [cache for cache in caches if cache.name.startswith(("cache_r_", "cache_s_"))]
    products = [v for v in graph if v.op.startswith("MUL_MAT") and v.sources[0].name in pairs]
    return Survey(
        uses,
        untouched,
        cache_width=sum(prod(v.shape) for v in caches if v not in states) // (2 * CACHE_PADDING),
        state_width=sum(prod(state.shape) for state in states) // 2,
        mask_restarts=not states and "position_embd.weight" not in pairs,
        heads=max((v.shape[1] for v in graph if v.op == "SOFT_MAX" and v.shape[0] > 1), default=0),
        widest=max(
            max(prod(v.shape), prod(v.sources[1].shape)) // _tokens(v)
            for v in products
            if v.shape[-1] != model.vocabulary_size
        ),
    )


def _tokens(product: _Vertex) -> int:
    return product.shape[1] if product.op == "MUL_MAT_ID" else prod(product.shape[:-1])


def _can_follow(vertex: _Vertex, pair: Pair) -> bool:
    """Whether the node has one row for each token, so that its second half is the student's."""
    is_matrix = vertex.op in ("MUL_MAT", "GET_ROWS") and pair.experts == 1
    has_token_rows = _tokens(vertex) in (_WANTED.size, _WANTED.sum())
    return (is_matrix or vertex.op == "MUL_MAT_ID") and has_token_rows


def _reason_to_leave(pair: Pair, readers: Sequence[_Vertex], in_scope: bool) -> Reason | None:
    if not in_scope:
        return "scope"
    if any(reader.op == "GET_ROWS" for reader in readers):
        return "embedding"
    if pair.type not in GRIDS:
        return "type"
    if len(readers) != 1:
        return "shared" if readers else "unused"
    return None


def _nothing_to_heal(quant: Path, untouched: Sequence[UntouchedTensor]) -> str:
    if not untouched:
        return f"{quant} has nothing to heal: its tensors are the same as the reference's"
    if types := sorted({tensor.type for tensor in untouched if tensor.reason == "type"}):
        return (
            f"{quant} has nothing to heal: the chosen weights are {', '.join(types)}, "
            f"and the types that can be healed are {', '.join(GRIDS)}"
        )
    return (
        f"{quant} has nothing to heal: the chosen tensors are embeddings, are the same as the "
        "reference's, or are not multiplied by exactly once"
    )


def _router(product: _Vertex, graph: Sequence[_Vertex]) -> str | None:
    """The next factor that has one value for each token and slot, if it is computed already."""
    if product.op != "MUL_MAT_ID":
        return None
    place = graph.index(product)
    for vertex in graph[place:]:
        if vertex.op == "MUL" and (factor := vertex.sources[1]).shape == (*product.shape[:-1], 1):
            return factor.name if graph.index(factor) < place else None
    return None


def _reads_experts(product: _Vertex) -> bool:
    if product.op != "MUL_MAT_ID":
        return False
    _, inputs, choices = product.sources
    first = next(reader for reader in choices.readers if reader.op == "MUL_MAT_ID")
    return first.sources[1] is not inputs


def _route(product: _Vertex) -> tuple[str, ...]:
    """The steps from a product to a sum that is normalised, if nothing else reads it on the way."""
    steps: list[str] = []
    tip, joined = product, False
    while product.op == "MUL_MAT" and len(tip.readers) == 1 and _carries(tip.readers[0], tip):
        tip = tip.readers[0]
        steps.append(tip.op)
        joined |= tip.op == "ADD" and all(source.op != "NONE" for source in tip.sources)
    return tuple(steps) if joined and any(reader.op in _NORMS for reader in tip.readers) else ()


def _carries(reader: _Vertex, value: _Vertex) -> bool:
    """Whether a change to a row of `value` changes one row of `reader` by a multiple of it."""
    if reader.shape[-1] != value.shape[-1]:
        return False
    if reader.op == "GET_ROWS":
        return True
    if prod(reader.shape) != prod(value.shape):
        return False
    if reader.op == "MUL":
        return reader.sources[1].shape[-1] == 1
    return reader.op in ("ADD", "SCALE", "RESHAPE")
