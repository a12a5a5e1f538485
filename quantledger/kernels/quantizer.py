"""Chooses the scales and codes of a strip of a weight matrix, on any grid."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from quantledger.kernels import rounding
from quantledger.kernels.grids import Floats, Grid
from quantledger.kernels.packing import Blocks

_RUN = 64
"""Inputs handled between two matrix products. Every group size divides it."""


@dataclass(frozen=True)
class Curvature:
    """A positive definite H, and its factors for rounding the inputs in `order`.

    With `miss` the rounding errors in that order,
    missᵀ · H · miss = Σᵢ importanceᵢ · (missᵢ + Σⱼ feedbackᵢⱼ · missⱼ)², over j < i.
    """

    hessian: Floats
    order: NDArray[np.intp]
    feedback: Floats
    importance: Floats
    """By input, not in `order`."""

    @classmethod
    def of(cls, hessian: Floats) -> Self:
        # The inputs that matter most go first, while the most others remain to make up for them.
        rising = np.argsort(hessian.diagonal(), kind="stable")
        permuted = hessian.take(rising, axis=0).take(rising, axis=1)
        lower = scipy.linalg.cholesky(permuted.T, lower=True, overwrite_a=True, check_finite=False)
        pivots = lower.diagonal().copy()
        importance = np.empty(len(hessian), np.float32)
        importance[rising] = pivots**2
        feedback = (lower.T[::-1, ::-1] / pivots[::-1, None]).astype(np.float32, copy=False)
        return cls(hessian, rising[::-1].copy(), feedback, importance)


def half(values: Floats) -> NDArray[np.float16]:
    """Every unit that is stored passes through here, so that none is NaN or infinite."""
    return np.nan_to_num(values).clip(-rounding.LARGEST_HALF, rounding.LARGEST_HALF).astype("<f2")


class Quantizer:
    """Starts by choosing the scales of `weights` (inputs, outputs), for `importance` (inputs)."""

    def __init__(self, grid: Grid, weights: Floats, importance: Floats) -> None:
        self._grid, self._weights = grid, weights
        self._ends = (np.float32(grid.levels[0]), np.float32(grid.levels[-1]), grid.uneven)
        self._levels = np.empty_like(weights)
        shape = (len(weights) // grid.group, weights.shape[1])
        scales, offsets = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        # Offsets that count steps of one shared unit cannot differ in sign.
        highest_offset = np.float32(0 if grid.steps and grid.has_offset else np.inf)
        rounding.search_scales(
            weights,
            importance,
            grid.trials,
            *self._ends,
            grid.has_offset,
            highest_offset,
            scales,
            offsets,
        )
        self._scale_units, self._offset_units = self._units(scales), self._units(offsets)
        self._scales, self._offsets = self._scale_units, self._offset_units
        if grid.steps:
            self._settle_on_steps(scales, offsets, importance, grid.steps)

    def round_to_nearest(self) -> None:
        feedback = np.zeros((_RUN, _RUN), np.float32)
        for start in range(0, len(self._weights), _RUN):
            inputs = np.arange(start, min(start + _RUN, len(self._weights)))
            carried = np.zeros_like(self._weights[start : start + _RUN])
            self._round(inputs, feedback, carried, np.empty_like(carried))

    def round_with_feedback(self, curvature: Curvature) -> None:
        """GPTQ: the inputs that are still free make up for each rounding error."""
        misses = np.empty_like(self._weights)
        for start in range(0, len(misses), _RUN):
            run = slice(start, start + _RUN)
            carried = curvature.feedback[run, :start] @ misses[:start]
            self._round(curvature.order[run], curvature.feedback[run, run], carried, misses[run])

    def polish(self, hessian: Floats, sweeps: int) -> None:
        """Refit each scale and then each code under the whole of H. No move raises the error."""
        grid = self._grid
        grouped = self._levels.reshape(len(self._scales), grid.group, -1)
        values = grouped * self._scales[:, None] + self._offsets[:, None]
        misses = self._weights - values.reshape(self._weights.shape)
        for _, start in product(range(sweeps), range(0, len(misses), _RUN)):
            run = slice(start, start + _RUN)
            groups = slice(start // grid.group, (start + _RUN) // grid.group)
            rounding.polish(
                hessian[run, run].copy(),
                hessian[run] @ misses,
                *self._ends,
                grid.has_offset,
                *(grid.steps or (0, 0)),
                self._scale_units[start // grid.block],
                self._offset_units[start // grid.block],
                self._scales[groups],
                self._offsets[groups],
                self._levels[run],
                misses[run],
            )

    def blocks(self) -> Blocks:
        """In file order: one output's blocks, then the next one's."""
        per_block = self._grid.block // self._grid.group
        return Blocks(
            self._grid.codes(self._levels).T.reshape(-1, self._grid.block),
            half(self._scale_units).T.reshape(-1, 1),
            self._steps(self._scales, self._scale_units).astype(np.int8).T.reshape(-1, per_block),
            half(self._offset_units).T.reshape(-1, 1),
            self._steps(self._offsets, self._offset_units).astype(np.int8).T.reshape(-1, per_block),
        )

    def _round(
        self, inputs: NDArray[np.intp], feedback: Floats, carried: Floats, misses: Floats
    ) -> None:
        rounding.round_with_feedback(
            self._weights,
            inputs,
            feedback.copy(),
            carried,
            *self._ends,
            self._scales,
            self._offsets,
            self._levels,
            misses,
        )

    def _units(self, coefficients: Floats) -> Floats:
        """Per block, the fp16 unit that puts the largest coefficient on the farthest step."""
        if self._grid.steps:
            by_block = coefficients.reshape(len(self._weights) // 256, -1, coefficients.shape[1])
            lowest, highest = by_block.min(axis=1), by_block.max(axis=1)
            coefficients = np.where(-lowest > highest, lowest, highest)
            coefficients /= max(self._grid.steps, key=abs)
        return half(coefficients).astype(np.float32)

    def _per_group(self, units: Floats) -> Floats:
        return units.repeat(self._grid.block // self._grid.group, axis=0)

    def _steps(self, coefficients: Floats, units: Floats) -> Floats:
        units = self._per_group(units)
        steps: Floats = np.rint(coefficients / np.where(units == 0, np.float32(1), units))
        return steps

    def _settle_on_steps(
        self, scales: Floats, offsets: Floats, importance: Floats, steps: tuple[int, int]
    ) -> None:
        """Of the steps around each ideal scale and offset, take the pair that rounds best."""

        def around(ideal: Floats, units: Floats) -> list[Floats]:
            nearest, unit = self._steps(ideal, units), self._per_group(units)
            return [(nearest + shift).clip(*steps) * unit for shift in (0, -1, 1)]

        self._scales, self._offsets = np.zeros_like(scales), np.zeros_like(scales)
        errors = np.full_like(scales, np.inf)
        near_offsets = around(offsets, self._offset_units) if self._grid.has_offset else [offsets]
        for pair in product(around(scales, self._scale_units), near_offsets):
            rounding.keep_better_scales(
                self._weights, importance, *self._ends, *pair, self._scales, self._offsets, errors
            )
