"""Solves the tensors that read one input, matrix by matrix, with one Hessian for them all."""

from collections.abc import Sequence
from math import isfinite

import numpy as np

from quantledger.errors import StageFailed
from quantledger.kernels.grids import GRIDS
from quantledger.kernels.solver import Problem, Solver, inner
from quantledger.stages.healing.pairing import Pair, packed_rows, values
from quantledger.stages.healing.samples import Site
from quantledger.stages.healing.solutions import Solution

FADING = 1.0
"""Times a token's leverage, the share of its drift that a regression takes for real."""


def fit(site: Site, pairs: Sequence[Pair], solver: Solver) -> list[Solution]:
    packed = [np.empty_like(packed_rows(pair.quant)) for pair in pairs]
    fading = np.zeros(site.rows, np.float32)
    savings = np.zeros((len(pairs), pairs[0].experts))

    def fit_expert(expert: int, solver: Solver) -> None:
        sample = site.sample(expert)
        for index, pair in enumerate(pairs):
            for rows in pair.slabs(expert):
                weights = values(pair.reference, rows)
                problem = Problem(sample.hessian, weights, sample.pull(rows, weights))
                old = values(pair.quant, rows)
                _require_finite(pair, inner(old, problem.pull))
                packed[index][rows], solved = solver.solve(problem, GRIDS[pair.type])
                savings[index, expert] += problem.saving(old, solved)
        if solver.method == "full":
            fading[sample.places] = FADING * sample.hessian.leverage(sample.inputs)

    solver.for_each(fit_expert, pairs[0].experts, pairs[0].inputs)
    return [
        Solution(rows, fading, float(saving.sum()))
        for rows, saving in zip(packed, savings, strict=True)
    ]


def _require_finite(pair: Pair, total: float) -> None:
    if not isfinite(total):
        raise StageFailed(
            f"The values at {pair.name} are NaN or infinite: {pair.quant.path} or "
            f"{pair.reference.path} is damaged there or just before, or the engine overflowed"
        )
