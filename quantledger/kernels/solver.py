"""One solve: the quantized weights whose outputs come closest to the teacher's.

X is the student's input (tokens, inputs), W the reference weights (outputs, inputs), and the drift
E (tokens, outputs) is what the teacher has and X · Wᵀ lacks. Replacing W with W + D leaves

    ‖E - X · Dᵀ‖² = ‖E‖² + ⟨D · H - 2 · pull, D⟩,   with H = XᵀX and pull = EᵀX,

so the solver needs only H and the pull, whatever the number of tokens.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self, TypeVar

import numpy as np
import scipy.linalg
from threadpoolctl import ThreadpoolController

from quantledger.kernels.grids import Floats, Grid
from quantledger.kernels.packing import Blocks, Bytes
from quantledger.kernels.quantizer import Curvature, Quantizer, half

Method = Literal["full", "scales"]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

DAMPING = 5.0
"""H gains this share of its mean diagonal, times inputs over tokens: the fewer tokens there are for
each input, the less H says about text that it has not seen."""
DAMPING_RANGE = (0.03, 1.0)
RIDGE = 2.0
"""How much harder the regression of the drift is damped. Most of the drift is noise."""
SWEEPS = 3
OUTLIER = 4.0
"""In the mean diagonal, no channel counts for more than this many times the median one."""
_PROBES = 32
NARROW = 2048
"""Experts with at most this many inputs are solved side by side, one on each thread."""
STRIP = 192
"""Outputs that one thread quantizes at once, few enough that their rows stay in its cache."""


class Hessian:
    """XᵀX and its factors, which all the weights that read X share.

    A `prior` stands in for tokens that were not seen. It steers the solve but counts in no error.
    `tokens` counts both kinds.
    """

    def __init__(self, measured: Floats, tokens: int, prior: Floats | None = None) -> None:
        self.measured = measured
        self._damping = float(np.clip(DAMPING * len(measured) / tokens, *DAMPING_RANGE))
        self.steering = measured if prior is None else measured + prior
        # Factors are of H over its mean diagonal, so that float32 suits inputs of any magnitude.
        diagonal = self.steering.diagonal().astype(np.float64)
        usual = np.minimum(diagonal, OUTLIER * np.median(diagonal)).mean()
        self._mean = float(usual or diagonal.mean() or 1)

    def absorb(self, pull: Floats) -> Floats:
        """The ridge regression of the drift on X: the change of weights that would undo it."""
        change: Floats = scipy.linalg.cho_solve((self._ridge, True), pull.T, check_finite=False).T
        change /= self._mean
        return change

    def leverage(self, inputs: Floats) -> Floats:
        """xᵀ · (H + ridge)⁻¹ · x for each row: how much of its own error the regression removes.

        A few random directions estimate it well enough, for a small part of the exact cost.
        """
        signs = np.random.default_rng(0).choice([-1, 1], (len(self._ridge), _PROBES))
        probes = scipy.linalg.solve_triangular(
            self._ridge, signs.astype(np.float32), trans="T", lower=True, check_finite=False
        )
        whitened = inputs @ (probes / np.float32(np.sqrt(_PROBES * self._mean)))
        found: Floats = np.vecdot(whitened, whitened)
        return found

    @cached_property
    def importance(self) -> Floats:
        return self.steering.diagonal() / np.float32(self._mean) + np.float32(DAMPING_RANGE[0])

    @cached_property
    def curvature(self) -> Curvature:
        return Curvature.of(self._damped(self._damping))

    @cached_property
    def _ridge(self) -> Floats:
        damped = self._damped(RIDGE * self._damping).T
        lower = scipy.linalg.cholesky(damped, lower=True, overwrite_a=True, check_finite=False)
        return lower.astype(np.float32, copy=False)

    def _damped(self, damping: float) -> Floats:
        damped = self.steering / np.float32(self._mean)
        # The factor keeps float32 positive definite beside a massive channel.
        np.fill_diagonal(damped, damped.diagonal() * np.float32(1.001) + damping)
        return damped


@dataclass(frozen=True)
class Problem:
    hessian: Hessian
    weights: Floats
    pull: Floats

    def saving(self, old: Floats, new: Floats) -> float:
        """The squared error with `old` in place of the weights, less that with `new`."""
        difference = old - new
        both = old - self.weights
        both += new - self.weights
        return inner(difference @ self.hessian.measured, both) - 2 * inner(self.pull, difference)

    def best_gain(self, candidate: Floats) -> float:
        """⟨y, ŷ⟩ / ‖ŷ‖² of the teacher's output and the candidate's, the prior's tokens too."""
        response = candidate @ self.hessian.steering
        power = inner(response, candidate)
        agreement = inner(response, self.weights) + inner(self.pull, candidate)
        return agreement / power if power > 0 else 1.0


def inner(first: Floats, second: Floats) -> float:
    """⟨first, second⟩ of two matrices, with the rows' sums added in float64."""
    return float(np.vecdot(first, second).sum(dtype=np.float64))


class Solver:
    """Owns the threads. Strips are cut by shape alone, so scheduling cannot change a result."""

    def __init__(self, method: Method, threads: int) -> None:
        self.method = method
        self._pool = ThreadPoolExecutor(threads)
        self._is_alone = False
        self._blas = ThreadpoolController().select(user_api="blas")
        self._limits = self._blas.limit(limits=threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()
        self._limits.restore_original_limits()

    def for_each(self, work: "Callable[[int, Solver], None]", experts: int, inputs: int) -> None:
        """Call `work` with each expert and the solver to use for it."""
        if experts == 1 or inputs > NARROW:
            for expert in range(experts):
                work(expert, self)
        else:
            alone = copy(self)
            alone._is_alone = True
            self._map(lambda expert: work(expert, alone), range(experts))

    def solve(self, problem: Problem, grid: Grid) -> tuple[Bytes, Floats]:
        """The packed rows, and the values that they stand for."""
        strips = self._full(problem, grid) if self.method == "full" else self._scales(problem, grid)
        packed = np.concatenate([grid.pack(blocks) for blocks in strips])
        return packed.reshape(len(problem.weights), -1), self._values(problem, grid, strips)

    def _full(self, problem: Problem, grid: Grid) -> list[Blocks]:
        target = problem.hessian.absorb(problem.pull)
        target += problem.weights
        curvature = problem.hessian.curvature

        def quantize(rows: slice) -> Blocks:
            quantizer = Quantizer(grid, target[rows].T.copy(), curvature.importance)
            quantizer.round_with_feedback(curvature)
            quantizer.polish(curvature.hessian, SWEEPS)
            return quantizer.blocks()

        return self._by_strip(quantize, len(target))

    def _scales(self, problem: Problem, grid: Grid) -> list[Blocks]:
        importance = problem.hessian.importance

        def quantize(rows: slice) -> Blocks:
            quantizer = Quantizer(grid, problem.weights[rows].T.copy(), importance)
            quantizer.round_to_nearest()
            return quantizer.blocks()

        strips = self._by_strip(quantize, len(problem.weights))
        gain = np.float32(problem.best_gain(self._values(problem, grid, strips)))
        return [
            replace(
                blocks,
                scale_unit=half(blocks.scale_unit * gain),
                offset_unit=half(blocks.offset_unit * gain),
            )
            for blocks in strips
        ]

    def _values(self, problem: Problem, grid: Grid, strips: list[Blocks]) -> Floats:
        return np.concatenate(self._map(grid.values, strips)).reshape(problem.weights.shape)

    def _by_strip(self, work: Callable[[slice], _Result], outputs: int) -> list[_Result]:
        # An even number of strips of one size, so that no thread is left with the last alone.
        count = 2 * -(-outputs // (2 * STRIP))
        size = 16 * -(-outputs // (16 * count))
        strips = [slice(start, start + size) for start in range(0, outputs, size)]
        return self._map(work, strips)

    def _map(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        if self._is_alone:
            return list(map(work, items))
        with self._blas.limit(limits=1):
            return list(self._pool.map(work, items))
