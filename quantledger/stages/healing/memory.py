"""Estimates the memory of a healing run, apart from the mapped files, which can be evicted."""

from quantledger.kernels.solver import NARROW
from quantledger.stages.healing.pairing import SLAB
from quantledger.stages.healing.survey import CACHE_PADDING, Survey, Use

_PROCESS = 500 << 20
"""The interpreter, numba's compiler and the libraries' buffers."""
_LOGITS = 1 << 30


def output_stride(tokens: int, vocabulary: int) -> int:
    """Every how many tokens one stays in the batch through the last layer's feed-forward part.

    The engine drops the others there, and sets aside a row of logits for each that it keeps.
    """
    return min(4, -(-2 * tokens * vocabulary * 4 // _LOGITS))


def estimate_memory(
    survey: Survey, windows: int, length: int, vocabulary: int, threads: int
) -> int:
    """Bytes for the cache, the logits, one layer's activations and the largest solve."""
    tokens = windows * length
    cells = length + -length % CACHE_PADDING
    cache = 2 * windows * (2 * cells * survey.cache_width + 4 * survey.state_width)
    logits = 2 * tokens // output_stride(tokens, vocabulary) * vocabulary
    layer = 2 * tokens * max(survey.heads * cells + survey.widest, 4 * survey.widest)
    # The engine's buffer holds one layer or the logits, and these only if the head is reached.
    engine = logits + max(layer, logits if survey.uses[-1].pair.outputs == vocabulary else 0)
    solve = max(_solve_values(use, tokens, threads) for use in survey.uses if use.heal)
    return _PROCESS + cache + 4 * (engine + solve)


def _solve_values(use: Use, tokens: int, threads: int) -> int:
    pair = use.pair
    squares = 6 * pair.inputs**2
    matrices = 5 * min(pair.inputs * pair.outputs, SLAB)
    packed = pair.quant.size  # As many bytes as four tensors that share an input.
    if pair.experts == 1:
        copies = pair.inputs + (pair.outputs if use.route else pair.inputs)
        return squares + matrices + packed + tokens * copies
    # Any one expert may get every token.
    each = squares + matrices + tokens * (4 * pair.inputs + 3 * pair.outputs)
    return packed + each * (min(threads, pair.experts) if pair.inputs <= NARROW else 1)
