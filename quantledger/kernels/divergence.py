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

_UNUSABLE = -1
_TEMPERING_STEP = 0.125
_TEMPERINGS = 16
INVERSE_TEMPERATURES = _TEMPERING_STEP * np.arange(1.0, _TEMPERINGS + 1)
_BLOCK = 512
_EXP_FLOOR = -700.0
# Adding this rounds to a whole number and leaves it, with the exponent bias, in the low bits.
_ROUNDER = 1.5 * 2.0**52 + 1023
_LOG2_E = math.log2(math.e)
_POWER_OF_TWO_SERIES = tuple(math.log(2) ** k / math.factorial(k) for k in range(11, -1, -1))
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
    _across_threads(_temper, threads, logits, targets, losses)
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
    """For x from `_EXP_FLOOR` to 0, to 1e-13. Unlike libm's, it can be vectorized."""
    power = x * _LOG2_E
    rounded = np.float64(power + _ROUNDER)
    fraction = power - (rounded - _ROUNDER)
    series = 0.0
    for coefficient in _POWER_OF_TWO_SERIES:
        series = series * fraction + coefficient
    return series * np.int64(rounded.view(np.int64) << 52).view(np.float64)


@njit(cache=True)
def _top(row: Logits) -> int:
    top, highest = _UNUSABLE, row.dtype.type(-np.inf)
    for start in range(0, row.size, _BLOCK):
        block = row[start : start + _BLOCK]
        lower = True
        for index in range(block.size):
            lower &= block[index] <= highest
        if not lower:
            for index in range(block.size):
                if not block[index] < np.inf:
                    return _UNUSABLE
                if block[index] > highest:
                    top, highest = start + index, block[index]
    return top


@njit(cache=True, nogil=True, fastmath=_ANY_ORDER)
def _compare(
    references: Logits, candidates: Logits, targets: NDArray[np.int32], out: NDArray[np.void]
) -> None:
    for row in range(len(references)):
        reference, candidate, figures = references[row], candidates[row], out[row]
        figures["reference_top"] = reference_top = _top(reference)
        figures["candidate_top"] = candidate_top = _top(candidate)
        if reference_top == _UNUSABLE or candidate_top == _UNUSABLE:
            figures["kld"] = np.nan
            continue
        reference_max = np.float64(reference[reference_top])
        candidate_max = np.float64(candidate[candidate_top])
        rival = candidate[reference_top]
        reference_sum = candidate_sum = weighted_gap = 0.0
        rank = 0
        for token in range(reference.size):
            expected = reference[token] - reference_max
            actual = candidate[token] - candidate_max
            weight = _exp(expected if expected > _EXP_FLOOR else _EXP_FLOOR)
            reference_sum += weight
            candidate_sum += _exp(actual if actual > _EXP_FLOOR else _EXP_FLOOR)
            weighted_gap += weight * (expected - actual if expected > _EXP_FLOOR else 0.0)
            rank += candidate[token] > rival
        kld = weighted_gap / reference_sum + math.log(candidate_sum / reference_sum)
        figures["kld"] = max(kld, 0.0)
        target = targets[row]
        figures["reference_loss"] = math.log(reference_sum) + (reference_max - reference[target])
        figures["candidate_loss"] = math.log(candidate_sum) + (candidate_max - candidate[target])
        figures["confidence"] = 1 / candidate_sum
        figures["rank"] = rank


@njit(cache=True, nogil=True, fastmath=_ANY_ORDER)
def _temper(logits: Logits, targets: NDArray[np.int32], losses: NDArray[np.float64]) -> None:
    """The inverse temperatures are multiples of one step, so one exponential serves them all."""
    floor = _EXP_FLOOR / _TEMPERINGS
    bases, powers = np.empty(_BLOCK), np.empty(_BLOCK)
    for row in range(len(logits)):
        highest = np.float64(logits[row, _top(logits[row])])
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
