"""The solver's inner loops.

Weights are laid out (inputs, outputs), and scales and offsets (groups, outputs). Outputs are
independent of each other, so every innermost loop runs over them and compiles to SIMD.
`low` and `high` are a grid's ends, and `uneven` its levels unless they are consecutive integers.
"""

import math
from collections.abc import Callable
from typing import TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

from quantledger.kernels.grids import UNEVEN_LEVELS, Floats, Uneven

LARGEST_HALF = 65504.0
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)
_Function = TypeVar("_Function", bound=Callable[..., object])


def _compiled(function: _Function, forceinline: bool = False) -> _Function:
    compiler = numba.njit(
        cache=True, nogil=True, error_model="numpy", fastmath={"contract"}, forceinline=forceinline
    )
    return cast(_Function, compiler(function))


def _inlined(function: _Function) -> _Function:
    return _compiled(function, forceinline=True)


@_inlined
def _nearest(value: np.float32, low: np.float32, high: np.float32, uneven: Uneven) -> np.float32:
    if uneven is None:
        value = value if value > low else low  # in this form NaN becomes `low` too
        return np.float32(np.rint(value if value < high else high))
    # A fixed number of comparisons compiles to SIMD, which a look-up table does not.
    level = low
    for index in range(1, UNEVEN_LEVELS):
        level = uneven[index] if value > (uneven[index - 1] + uneven[index]) * _HALF else level
    return level


@_compiled
def _ratio(numerator: np.float32, denominator: np.float32) -> np.float32:
    return numerator / denominator if denominator != _ZERO else _ZERO


@_compiled
def _storable(value: float, unit: float, fewest: int, most: int) -> np.float32:
    """The nearest multiple of `unit` in a range of steps, or with no range the nearest fp16."""
    if fewest < most:
        steps = np.rint(value / unit) if unit != 0 else 0.0
        return np.float32(unit * min(max(steps, fewest), most))
    spacing = math.ldexp(1.0, max(math.frexp(value)[1], -13) - 11)
    return np.float32(min(max(np.rint(value / spacing) * spacing, -LARGEST_HALF), LARGEST_HALF))


@_compiled
def search_scales(
    weights: Floats,
    importance: Floats,
    trials: Floats,
    low: np.float32,
    high: np.float32,
    uneven: Uneven,
    has_offset: bool,
    highest_offset: np.float32,
    scales: Floats,
    offsets: Floats,
) -> None:
    """Per group, minimise Σ importance · (weight - scale · level - offset)² over the trials.

    Each trial fixes the levels; the scale and offset for those are then a least-squares fit.
    """
    outputs = weights.shape[1]
    size = len(weights) // len(scales)
    lowest, highest = np.empty(outputs, np.float32), np.empty(outputs, np.float32)
    slope, shift = np.empty(outputs, np.float32), np.empty(outputs, np.float32)
    sum_w, sum_l = np.empty(outputs, np.float32), np.empty(outputs, np.float32)
    sum_ll, sum_lw = np.empty(outputs, np.float32), np.empty(outputs, np.float32)
    best = np.empty(outputs, np.float64)
    for group in range(len(scales)):
        total = _ZERO
        for out in range(outputs):
            lowest[out], highest[out], sum_w[out], best[out] = highest_offset, -np.inf, 0, -np.inf
        for index in range(group * size, (group + 1) * size):
            row, share = weights[index], importance[index]
            total += share
            for out in range(outputs):
                lowest[out] = min(lowest[out], row[out])
                highest[out] = max(highest[out], row[out])
                sum_w[out] += share * row[out]
        for trial in range(len(trials)):
            bottom, top = trials[trial, 0], trials[trial, 1]
            for out in range(outputs):
                peak = lowest[out] if -lowest[out] > highest[out] else highest[out]
                span = highest[out] - lowest[out] if has_offset else peak
                slope[out] = _ratio(top - bottom if has_offset else top, span)
                shift[out] = bottom - lowest[out] * slope[out] if has_offset else _ZERO
                sum_l[out], sum_ll[out], sum_lw[out] = 0, 0, 0
            for index in range(group * size, (group + 1) * size):
                row, share = weights[index], importance[index]
                for out in range(outputs):
                    level = _nearest(row[out] * slope[out] + shift[out], low, high, uneven)
                    sum_l[out] += share * level
                    sum_ll[out] += share * level * level
                    sum_lw[out] += share * level * row[out]
            for out in range(outputs):
                ones, squares = np.float64(sum_l[out]), np.float64(sum_ll[out])
                plain, products = np.float64(sum_w[out]), np.float64(sum_lw[out])
                offset = 0.0
                if has_offset:
                    spread = total * squares - ones * ones
                    fitted = (squares * plain - ones * products) / spread
                    offset = fitted if spread > 1e-5 * total * squares else plain / total
                    offset = min(offset, np.float64(highest_offset))
                scale = (products - offset * ones) / squares if squares > 0 else 0.0
                explained = scale * (products - offset * ones)
                explained += offset * (2 * plain - offset * total)
                if explained > best[out]:
                    best[out], scales[group, out], offsets[group, out] = explained, scale, offset


@_compiled
def keep_better_scales(
    weights: Floats,
    importance: Floats,
    low: np.float32,
    high: np.float32,
    uneven: Uneven,
    new_scales: Floats,
    new_offsets: Floats,
    scales: Floats,
    offsets: Floats,
    errors: Floats,
) -> None:
    """Take the new scale and offset for each group where they round with less than `errors`."""
    outputs = weights.shape[1]
    size = len(weights) // len(scales)
    slope, error = np.empty(outputs, np.float32), np.empty(outputs, np.float32)
    for group in range(len(scales)):
        scale, offset = new_scales[group], new_offsets[group]
        for out in range(outputs):
            slope[out], error[out] = _ratio(_ONE, scale[out]), 0
        for index in range(group * size, (group + 1) * size):
            row, share = weights[index], importance[index]
            for out in range(outputs):
                wanted = row[out] - offset[out]
                miss = wanted - scale[out] * _nearest(wanted * slope[out], low, high, uneven)
                error[out] += share * miss * miss
        for out in range(outputs):
            if error[out] < errors[group, out]:
                errors[group, out] = error[out]
                scales[group, out], offsets[group, out] = scale[out], offset[out]


@_compiled
def _add_multiple(row: Floats, factor: np.float32, other: Floats) -> None:
    for out in range(len(row)):
        row[out] += factor * other[out]


@_compiled
def round_with_feedback(
    weights: Floats,
    inputs: NDArray[np.intp],
    feedback: Floats,
    carried: Floats,
    low: np.float32,
    high: np.float32,
    uneven: Uneven,
    scales: Floats,
    offsets: Floats,
    levels: Floats,
    misses: Floats,
) -> None:
    """Round `inputs` in turn, each shifted by the `feedback` of the misses before it.

    `carried` holds the shifts from earlier calls. It and `misses` have one row for each of
    `inputs`, and `feedback` one row and column.
    """
    size = len(weights) // len(scales)
    for turn in range(len(inputs)):
        index = inputs[turn]
        row, level, shift, miss = weights[index], levels[index], carried[turn], misses[turn]
        scale, offset = scales[index // size], offsets[index // size]
        for earlier in range(turn):
            _add_multiple(shift, feedback[turn, earlier], misses[earlier])
        for out in range(len(row)):
            wanted = _ratio(row[out] + shift[out] - offset[out], scale[out])
            level[out] = _nearest(wanted, low, high, uneven)
        for out in range(len(row)):
            miss[out] = row[out] - offset[out] - scale[out] * level[out]


@_compiled
def _refit(
    hessian: Floats,
    first: int,
    direction: Floats,
    coefficients: Floats,
    units: Floats,
    fewest: int,
    most: int,
    pull: Floats,
    misses: Floats,
) -> None:
    """Move a group's `coefficients · direction`, from input `first` on, to its storable best."""
    size, outputs = direction.shape
    response = np.zeros((len(hessian), outputs), np.float32)
    slope, curvature = np.zeros(outputs, np.float32), np.zeros(outputs, np.float32)
    change = np.empty(outputs, np.float32)
    for index in range(first, len(hessian)):
        for member in range(size):
            _add_multiple(response[index], hessian[index, first + member], direction[member])
    for member in range(size):
        for out in range(outputs):
            slope[out] += direction[member, out] * pull[first + member, out]
            curvature[out] += direction[member, out] * response[first + member, out]
    for out in range(outputs):
        wanted = coefficients[out] + _ratio(slope[out], curvature[out])
        stored = _storable(wanted, units[out], fewest, most)
        change[out], coefficients[out] = stored - coefficients[out], stored
    for index in range(first, len(hessian)):
        for out in range(outputs):
            pull[index, out] -= change[out] * response[index, out]
    for member in range(size):
        for out in range(outputs):
            misses[first + member, out] -= change[out] * direction[member, out]


@_compiled
def polish(
    hessian: Floats,
    pull: Floats,
    low: np.float32,
    high: np.float32,
    uneven: Uneven,
    has_offset: bool,
    fewest: int,
    most: int,
    scale_units: Floats,
    offset_units: Floats,
    scales: Floats,
    offsets: Floats,
    levels: Floats,
    misses: Floats,
) -> None:
    """One sweep of coordinate descent on missesᵀ · H · misses, over a run of whole groups.

    Every array is cut to that run, which shares its units. `pull` is its rows of H · misses.
    """
    outputs = levels.shape[1]
    size = len(levels) // len(scales)
    ones, change = np.ones((size, outputs), np.float32), np.empty(outputs, np.float32)
    for group in range(len(scales)):
        first, scale = group * size, scales[group]
        members = levels[first : first + size]
        _refit(hessian, first, members, scale, scale_units, fewest, most, pull, misses)
        if has_offset:
            _refit(hessian, first, ones, offsets[group], offset_units, fewest, most, pull, misses)
        for index in range(first, first + size):
            level, slope, curvature = levels[index], pull[index], hessian[index, index]
            for out in range(outputs):
                wanted = level[out] + _ratio(slope[out], curvature * scale[out])
                moved = _nearest(wanted, low, high, uneven)
                change[out], level[out] = (level[out] - moved) * scale[out], moved
            _add_multiple(misses[index], _ONE, change)
            for later in range(index + 1, len(hessian)):
                _add_multiple(pull[later], hessian[later, index], change)
