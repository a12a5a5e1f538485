"""The tap that heals each weight as the reference's graph reaches it.

Every node holds the teacher's rows and then the student's. The engine computes both with the
reference's weights; here the student's are replaced by what the quant gives, so that each solve
sees, and makes up for, the real error of all that came before it.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from math import isfinite

import numpy as np

from quantledger.errors import StageFailed
from quantledger.formats.replacements import ReplacementWriter
from quantledger.kernels.grids import GRIDS, Floats
from quantledger.kernels.packing import Bytes
from quantledger.kernels.solver import Solver
from quantledger.runners.engine import Finished, Node, dequantize
from quantledger.stages.base import Progress
from quantledger.stages.healing.fitting import (
    Fit,
    Residual,
    Routing,
    SharedInput,
    packed_rows,
    slabs,
    values,
)
from quantledger.stages.healing.metrics import SolvedTensor
from quantledger.stages.healing.pairing import Pair
from quantledger.stages.healing.survey import Use

_SCALINGS = ("SCALE", "MUL")


def _streams(node: Node) -> list[Floats]:
    """The teacher's rows and the student's."""
    return np.split(node.read().reshape(-1, node.shape[-1]), 2)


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
            self.gains *= np.vecdot(_streams(node)[1], self.unscaled) / np.where(power, power, 1)
        self.rest_at(node)

    def rest_at(self, node: Node) -> None:
        self.tip = node.address
        # The engine scales in place, so the gain can be read only against a copy.
        scaled_next = self.steps and self.steps[0] in _SCALINGS
        self.unscaled = _streams(node)[1].copy() if scaled_next else None


class Healer:
    def __init__(
        self, uses: Iterable[Use], solver: Solver, writer: ReplacementWriter, progress: Progress
    ) -> None:
        self.solved: list[SolvedTensor] = []
        self._ahead = deque(uses)
        self._solver, self._writer, self._progress = solver, writer, progress
        self._waiting: list[_Waiting] = []
        self._shared: dict[int, SharedInput] = {}
        self._done, self._total = 0, sum(map(_cost, self._ahead))

    @property
    def unfinished(self) -> list[str]:
        return [use.pair.name for use in (*(each.use for each in self._waiting), *self._ahead)]

    def wants(self, node: Node) -> bool:
        return self._is_next_use(node) or bool(self._arriving(node))

    def visit(self, node: Node) -> None:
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
        if self._is_done():
            raise Finished

    def _is_done(self) -> bool:
        return not self._ahead and not self._waiting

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
        node.write(values(use.pair.quant, ids), len(ids))

    def _multiply(self, use: Use, node: Node) -> None:
        pair, source = use.pair, node.sources[1]
        teacher, student = _streams(source)
        packed = packed_rows(pair.quant)
        if use.heal:
            if source.address not in self._shared:
                self._shared.clear()
                self._shared[source.address] = SharedInput(teacher, student)
            packed = self._heal(use, self._shared[source.address].fit(pair, *_streams(node)))
        if not self._is_done():
            outputs = np.empty((len(student), pair.outputs), np.float32)
            for rows in slabs(pair):
                weights = dequantize(pair.quant.type_id, packed[rows])
                np.matmul(student, weights.T, out=outputs[:, rows])
            node.write(outputs, len(student))

    def _route(self, use: Use, node: Node) -> None:
        _, inputs, choices = node.sources
        routing = Routing(inputs.read()[0], node.read()[0], choices.read()[0, 0])
        packed = self._heal(use, routing.fit(use.pair)) if use.heal else packed_rows(use.pair.quant)
        outputs = routing.student_outputs(use.pair, packed)
        node.write(outputs, outputs.shape[0] * outputs.shape[1])

    def _wait(self, use: Use, node: Node) -> None:
        self._shared.clear()
        inputs = _streams(node.sources[1])[1].copy()
        gains = np.ones(len(inputs), np.float32)
        self._waiting.append(_Waiting(use, deque(use.route), node.address, inputs, gains))
        self._waiting[-1].rest_at(node)

    def _heal_at_residual(self, waiting: _Waiting, node: Node) -> None:
        pair = waiting.use.pair
        residual = Residual(waiting.inputs, waiting.gains, *_streams(node))
        change = dequantize(pair.quant.type_id, self._heal(waiting.use, residual.fit(pair)))
        change -= values(pair.reference, slice(None))
        node.write(residual.student_after(change), len(waiting.inputs))

    def _heal(self, use: Use, fit: Fit) -> Bytes:
        """Solve, and return the packed rows that the healed model will hold."""
        pair = use.pair
        _require_finite(pair, fit.drift + fit.signal)
        old = packed_rows(pair.quant)
        new = np.empty_like(old)
        before = after = fit.drift
        for rows, problem in fit.problems:
            before += problem.added_error(values(pair.quant, rows))
            _require_finite(pair, before)
            new[rows], solution = self._solver.solve(problem, GRIDS[pair.type])
            after += problem.added_error(solution)
        replaced = after < before
        if replaced:
            self._writer.add(pair.name, pair.quant.type_id, pair.quant.shape, new)
        self.solved.append(
            SolvedTensor(
                name=pair.name,
                type=pair.type,
                measured_at=fit.measured_at,
                error_before=before / (fit.signal or 1),
                error_after=after / (fit.signal or 1),
                replaced=replaced,
                coverage=fit.coverage,
            )
        )
        self._done += _cost(use)
        self._progress(self._done, self._total)
        return new if replaced else old


def _require_finite(pair: Pair, error: float) -> None:
    if not isfinite(error):
        raise StageFailed(
            f"The values at {pair.name} are NaN or infinite: {pair.quant.path} or "
            f"{pair.reference.path} is damaged there or just before, or the engine overflowed"
        )
