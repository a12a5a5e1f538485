"""The tap that heals each weight as the reference's graph reaches it.

Every node holds the teacher's rows and then the student's. The products are computed here, not by
the engine: the teacher's with the reference's weights and the student's with the quant's, so that
each solve sees, and makes up for, the error of what came before it.

The drift that a fit leaves is mostly what no later fit can predict either, and as noise it would
spoil their regressions. So each fit moves the student a little toward the teacher: old drift fades.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import numpy as np

from quantledger.formats.replacements import ReplacementWriter
from quantledger.kernels.drift import measure_and_fade
from quantledger.kernels.grids import Floats
from quantledger.kernels.solver import Solver
from quantledger.runners.engine import Finished, Node, dequantize
from quantledger.stages.base import Progress
from quantledger.stages.healing.fitting import fit
from quantledger.stages.healing.metrics import Coverage, SolvedTensor
from quantledger.stages.healing.pairing import Pair, packed_rows, values
from quantledger.stages.healing.samples import Product, Residual, Routing, Site
from quantledger.stages.healing.solutions import Checkpoint, Solution
from quantledger.stages.healing.survey import Use

_SCALINGS = ("SCALE", "MUL")


def _rows(node: Node) -> Floats:
    return node.read().reshape(-1, node.shape[-1])


def _student_rows(node: Node) -> Floats:
    return np.split(_rows(node), 2)[1]


def _values(pair: Pair, solution: Solution, rows: slice) -> Floats:
    return dequantize(pair.quant.type_id, solution.packed[rows])


def _cost(use: Use) -> int:
    """Roughly proportional to the time that a weight takes."""
    return use.pair.inputs * use.pair.outputs * use.pair.experts if use.heal else 0


@dataclass
class _Waiting:
    """A product on its way to the residual stream, with the student's input to it."""

    use: Use
    steps: deque[str]
    tip: int
    inputs: Floats
    gains: Floats
    unscaled: Floats | None = None

    def follow(self, node: Node) -> None:
        step = self.steps.popleft()
        if step == "GET_ROWS":
            kept = np.split(node.sources[1].read().ravel(), 2)[1] - len(self.inputs)
            self.inputs, self.gains = self.inputs[kept], self.gains[kept]
        elif self.unscaled is not None:
            power = np.vecdot(self.unscaled, self.unscaled)
            self.gains *= np.vecdot(_student_rows(node), self.unscaled) / np.where(power, power, 1)
        self.rest_at(node)

    def rest_at(self, node: Node) -> None:
        self.tip = node.address
        # The engine scales in place, so the gain can be read only against a copy.
        scaled_next = self.steps and self.steps[0] in _SCALINGS
        self.unscaled = _student_rows(node).copy() if scaled_next else None


class Healer:
    def __init__(
        self,
        uses: Iterable[Use],
        solver: Solver,
        writer: ReplacementWriter,
        checkpoint: Checkpoint,
        progress: Progress,
    ) -> None:
        self.solved: list[SolvedTensor] = []
        self._ahead = deque(uses)
        self._solver, self._writer, self._progress = solver, writer, progress
        self._checkpoint = checkpoint
        self._places = {use.pair.name: place for place, use in enumerate(self._ahead)}
        self._routers = {use.router for use in self._ahead}
        self._mixing: Floats | None = None
        self._waiting: list[_Waiting] = []
        self._ready: dict[str, Solution] = {}
        self._done, self._total = 0, sum(map(_cost, self._ahead))

    @property
    def unfinished(self) -> list[str]:
        return [use.pair.name for use in (*(each.use for each in self._waiting), *self._ahead)]

    def wants(self, node: Node) -> bool:
        if self._is_next_use(node):
            # A look-up is left to the engine, which fills the teacher's rows.
            node.is_computed = node.op == "GET_ROWS"
            return True
        return node.name in self._routers or bool(self._arriving(node))

    def visit(self, node: Node) -> None:
        if node.name in self._routers:
            self._mixing = node.read().copy()
        for waiting in self._arriving(node):
            waiting.follow(node)
            if not waiting.steps:
                self._waiting = [other for other in self._waiting if other is not waiting]
                self._heal_at_residual(waiting, node)
        if self._is_next_use(node):
            use = self._ahead.popleft()
            if node.op == "GET_ROWS":
                self._look_up(use, node)
            elif node.op == "MUL_MAT_ID":
                self._route(use, node)
            elif use.route:
                self._wait(use, node)
            else:
                self._multiply(use, node)
        if not self._ahead and not self._waiting:
            raise Finished

    def _is_next_use(self, node: Node) -> bool:
        return (
            bool(self._ahead)
            and node.op in ("MUL_MAT", "MUL_MAT_ID", "GET_ROWS")
            and node.sources[0].name == self._ahead[0].pair.name
        )

    def _arriving(self, node: Node) -> list[_Waiting]:
        return [
            waiting
            for waiting in self._waiting
            if any(source.address == waiting.tip for source in node.sources)
        ]

    def _look_up(self, use: Use, node: Node) -> None:
        ids = np.split(node.sources[1].read().ravel(), 2)[1]
        with node.rewriting() as rows:
            rows[len(ids) :] = values(use.pair.quant, ids)

    def _multiply(self, use: Use, node: Node) -> None:
        pair, site = use.pair, Product(_rows(node.sources[1]))
        solution = self._solution(use, site)
        with node.rewriting() as rows:
            site.multiply(
                pair, partial(values, pair.reference), partial(_values, pair, solution), rows
            )
            if use.heal:
                teacher, student = np.split(rows, 2)
                measured = measure_and_fade(teacher, student, site.shares, solution.fading)
                self._record(use, solution, *measured)

    def _route(self, use: Use, node: Node) -> None:
        pair, (_, inputs, choices) = use.pair, node.sources
        mixing = self._mixing if use.router else None
        site = Routing(inputs.read()[0], choices.read()[0, 0], mixing, use.reads_experts)
        solution = self._solution(use, site)
        measured = np.zeros((pair.experts, 2))

        def multiply(expert: int, _: Solver) -> None:
            own = slice(expert * pair.outputs, (expert + 1) * pair.outputs)
            weights = values(pair.reference, own), _values(pair, solution, own)
            measured[expert] = site.multiply(expert, *weights, solution.fading, rows)

        with node.rewriting() as rows:
            self._solver.for_each(multiply, pair.experts, pair.inputs)
        if use.heal:
            error, signal = measured.sum(axis=0)
            self._record(use, solution, error, signal, site.coverage(pair.experts))

    def _wait(self, use: Use, node: Node) -> None:
        inputs = _rows(node.sources[1])
        with node.rewriting() as rows:
            np.matmul(inputs, values(use.pair.reference, slice(None)).T, out=rows)
        student = np.split(inputs, 2)[1].copy()
        gains = np.ones(len(student), np.float32)
        self._waiting.append(_Waiting(use, deque(use.route), node.address, student, gains))
        self._waiting[-1].rest_at(node)

    def _heal_at_residual(self, waiting: _Waiting, node: Node) -> None:
        use = waiting.use
        with node.rewriting() as rows:
            site = Residual(waiting.inputs, waiting.gains, rows)
            solution = self._solution(use, site)
            change = _values(use.pair, solution, slice(None))
            change -= values(use.pair.reference, slice(None))
            site.apply(change)
            teacher, student = np.split(rows, 2)
            measured = measure_and_fade(teacher, student, site.shares, solution.fading)
        self._record(use, solution, *measured)

    def _solution(self, use: Use, site: Site) -> Solution:
        """With the rows that the model will hold: the old ones, unless the new are better."""
        pair = use.pair
        kept = Solution(packed_rows(pair.quant), np.zeros(site.rows, np.float32), 0)
        if not use.heal:
            return kept
        if pair.name not in self._ready:
            self._solve([pair, *self._sharing_the_input(use)], site)
        new = self._ready.pop(pair.name)
        return new if new.saving > 0 else Solution(kept.packed, kept.fading, new.saving)

    def _sharing_the_input(self, use: Use) -> list[Pair]:
        if use.route:
            return []
        following = takewhile(lambda other: other.operands == use.operands, self._ahead)
        return [other.pair for other in following if other.heal and not other.route]

    def _solve(self, pairs: list[Pair], site: Site) -> None:
        for pair in pairs:
            if saved := self._checkpoint.load(self._places[pair.name]):
                self._ready[pair.name] = saved
        if missing := [pair for pair in pairs if pair.name not in self._ready]:
            for pair, solution in zip(missing, fit(site, missing, self._solver), strict=True):
                self._checkpoint.save(self._places[pair.name], solution)
                self._ready[pair.name] = solution

    def _record(
        self,
        use: Use,
        solution: Solution,
        error: float,
        signal: float,
        coverage: Coverage | None = None,
    ) -> None:
        """`error` is that of the tensor that is kept."""
        pair, replaced = use.pair, solution.saving > 0
        before = error + max(solution.saving, 0)
        if replaced:
            self._writer.add(pair.name, pair.quant.type_id, pair.quant.shape, solution.packed)
        self.solved.append(
            SolvedTensor(
                name=pair.name,
                type=pair.type,
                measured_at="residual" if use.route else "output",
                error_before=before / (signal or 1),
                error_after=(before - solution.saving) / (signal or 1),
                replaced=replaced,
                coverage=coverage,
            )
        )
        self._done += _cost(use)
        self._progress(self._done, self._total)
