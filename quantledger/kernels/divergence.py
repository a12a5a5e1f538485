"""KL divergence and its companions, row by row, from logits of shape (rows, vocabulary).

With r and c the reference's and the candidate's logits less their maxima, and Z their sums of
exponentials, KL(reference ‖ candidate) = Σ exp(r)·(r - c) / Z_r + log(Z_c / Z_r). All of it is
float64, and nothing the size of a row is allocated. A logit of -inf is a masked token.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numba import njit
from numpy.typing import NDArray

Logits = NDArray[np.floating]

TOKEN_FIGURES = np.dtype(
    [
        ("kld", "<f8"),
        ("reference_loss", "<f8"),  # -log of the true token's probability
        ("candidate_loss", "<f8"),
        ("confidence", "<f8"),  # the candidate's highest probability
        ("reference_top", "<i8"),
        ("candidate_top", "<i8"),
        ("rank", "<i8"),  # how many tokens the candidate puts above the reference's top one
    ]
)

_TEMPERING_STEP = 0.125
_TEMPERINGS = 16
INVERSE_TEMPERATURES = _TEMPERING_STEP * np.arange(1.0, _TEMPERINGS + 1)
_BLOCK = 1024
_EXP_FLOOR = -700.0
# Adding this rounds to a whole number and leaves it, with the exponent bias, in the low bits.
_ROUNDER = 1.5 * 2.0**52 + 1023
_LOG2_E = math.log2(math.e)
_LOWEST = float(np.finfo(np.float64).min)
# From x to x^8, of the polynomial that meets 2^x at 0 and the other Chebyshev nodes of [-1/2, 1/2].
_POWER_OF_TWO = (
    0.6931471805459332,
    0.24022650695813033,
    0.05550410941206692,
    0.009618129159391723,
    0.0013333450567275843,
    0.0001540345585885378,
    1.531007958811502e-05,
    1.3255223691114176e-06,
)
# Lets sums be vectorized, and still honours NaN and infinity.
_ANY_ORDER = {"reassoc", "contract", "nsz"}


def compare_rows(
    reference: Logits, candidate: Logits, targets: NDArray[np.int32], threads: int
) -> NDArray[np.void]:
    """`TOKEN_FIGURES` for each row. `targets` are the true tokens.

    The divergence is NaN where either row holds NaN or +inf, or is wholly masked.
    """
    figures = np.zeros(len(reference), TOKEN_FIGURES)
    _across_threads(_compare, threads, reference, candidate, targets, figures)
    return figures


def tempered_losses(
    logits: Logits, targets: NDArray[np.int32], threads: int
) -> NDArray[np.float64]:
    """Each row's loss, with its logits multiplied by each of `INVERSE_TEMPERATURES`."""
    losses = np.zeros((len(logits), _TEMPERINGS))
    _across_threads(_temper, threads, logits, logits.max(axis=1), targets, losses)
    return losses


def _across_threads(
    kernel: Callable[..., None], threads: int, *arrays: NDArray[np.generic]
) -> None:
    # Plain threads sleep when idle; numba's own pool would spin against the engine's.
    shares = [np.array_split(np.ascontiguousarray(array), threads) for array in arrays]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(kernel, *shares))


@njit(cache=True, fastmath={"contract"})
def _exp(x: float) -> float:
    """For x from `_EXP_FLOOR` to 0, to about 1e-12. Unlike libm's, it can be vectorized."""
    rounded = np.float64(x * _LOG2_E + _ROUNDER)
    fraction = x * _LOG2_E - (rounded - _ROUNDER)
    c1, c2, c3, c4, c5, c6, c7, c8 = _POWER_OF_TWO
    square = fraction * fraction
    even = (((c8 * square + c6) * square + c4) * square + c2) * square + 1.0
    odd = ((c7 * square + c5) * square + c3) * square + c1
    whole = np.int64(rounded.view(np.int64) << 52).view(np.float64)
    return float((odd * fraction + even) * whole)


@njit(cache=True, fastmath=_ANY_ORDER)
def _sums(
    reference: Logits, candidate: Logits, reference_max: float, candidate_max: float
) -> tuple[float, float, float, bool]:
    """Z_r, Z_c and Σ exp(r)·(r - c) over a block, and whether the maxima hold, as they must."""
    reference_sum = candidate_sum = weighted_gap = 0.0
    maxima_hold = True
    for token in range(reference.size):
        expected = reference[token] - reference_max
        actual = candidate[token] - candidate_max
        maxima_hold &= (expected <= 0) & (actual <= 0)
        weight = _exp(expected if expected > _EXP_FLOOR else _EXP_FLOOR)
        reference_sum += weight
        candidate_sum += _exp(actual if actual > _EXP_FLOOR else _EXP_FLOOR)
        weighted_gap += weight * (expected - actual if expected > _EXP_FLOOR else 0.0)
    return reference_sum, candidate_sum, weighted_gap, maxima_hold


@njit(cache=True)
def _new_top(block: Logits, start: int, top: int, highest: float) -> tuple[int, float, float]:
    """The top token so far, its logit, and how far that rose. NaN and +inf give a rise of NaN."""
    before = highest
    for index in range(block.size):
        if not block[index] <= highest:
            if not block[index] < np.inf:
                return top, highest, np.nan
            top, highest = start + index, np.float64(block[index])
    return top, highest, highest - before


@njit(cache=True)
def _compare_row(reference: Logits, candidate: Logits, target: int, figures: np.void) -> None:
    """One pass over memory. The rare block that raises a maximum is summed a second time."""
    reference_top = candidate_top = -1
    reference_max = candidate_max = _LOWEST
    reference_sum = candidate_sum = weighted_gap = 0.0
    figures["kld"] = np.nan
    for start in range(0, reference.size, _BLOCK):
        expected, actual = reference[start : start + _BLOCK], candidate[start : start + _BLOCK]
        sums = _sums(expected, actual, reference_max, candidate_max)
        if not sums[3]:
            reference_top, reference_max, rise = _new_top(
                expected, start, reference_top, reference_max
            )
            candidate_top, candidate_max, other_rise = _new_top(
                actual, start, candidate_top, candidate_max
            )
            if math.isnan(rise + other_rise):
                return
            weighted_gap += (other_rise - rise) * reference_sum
            weighted_gap = weighted_gap * math.exp(-rise) if -rise > _EXP_FLOOR else 0.0
            reference_sum *= math.exp(-rise)
            candidate_sum *= math.exp(-other_rise)
            sums = _sums(expected, actual, reference_max, candidate_max)
        reference_sum += sums[0]
        candidate_sum += sums[1]
        weighted_gap += sums[2]
    if reference_top < 0 or candidate_top < 0:
        return

    kld = weighted_gap / reference_sum + math.log(candidate_sum / reference_sum)
    figures["kld"] = max(kld, 0.0)
    figures["reference_loss"] = math.log(reference_sum) + (reference_max - reference[target])
    figures["candidate_loss"] = math.log(candidate_sum) + (candidate_max - candidate[target])
    figures["confidence"] = 1 / candidate_sum
    figures["reference_top"], figures["candidate_top"] = reference_top, candidate_top
    rank, rival = 0, candidate[reference_top]
    if rival < candidate_max:
        for token in range(candidate.size):
            rank += candidate[token] > rival
    figures["rank"] = rank


@njit(cache=True, nogil=True)
def _compare(
    reference: Logits, candidate: Logits, targets: NDArray[np.int32], figures: NDArray[np.void]
) -> None:
    for row in range(len(reference)):
        _compare_row(reference[row], candidate[row], targets[row], figures[row])


@njit(cache=True, nogil=True, fastmath=_ANY_ORDER)
def _temper(
    logits: Logits, maxima: Logits, targets: NDArray[np.int32], losses: NDArray[np.float64]
) -> None:
    """The inverse temperatures are multiples of one step, so one exponential serves them all."""
    floor = _EXP_FLOOR / _TEMPERINGS
    bases, powers = np.empty(_BLOCK), np.empty(_BLOCK)
    for row in range(len(logits)):
        highest = np.float64(maxima[row])
        sums = np.zeros(_TEMPERINGS)
        for start in range(0, logits.shape[1], _BLOCK):
            block = logits[row, start : start + _BLOCK]
            for index in range(block.size):
                scaled = (block[index] - highest) * _TEMPERING_STEP
                bases[index] = _exp(scaled if scaled > floor else floor)
                powers[index] = 1.0
            for step in range(_TEMPERINGS):
                total = 0.0
                for index in range(block.size):
                    powers[index] *= bases[index]
                    total += powers[index]
                sums[step] += total
        gap = (highest - logits[row, targets[row]]) * _TEMPERING_STEP
        for step in range(_TEMPERINGS):
            losses[row, step] = math.log(sums[step]) + (step + 1) * gap
