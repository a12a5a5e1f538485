"""The KLD kernel beside chunked scipy in float64."""

import numpy as np
from scipy.special import log_softmax

from benchmarks.harness import benchmark, seconds_of
from quantledger.kernels.divergence import compare_rows
from quantledger.ledger.environment import default_threads

CHUNKS = (1, 4, 16, 64)


def scipy_kld(reference, candidate, chunk):
    parts = []
    for start in range(0, len(reference), chunk):
        expected = log_softmax(reference[start : start + chunk].astype(np.float64), axis=1)
        actual = log_softmax(candidate[start : start + chunk].astype(np.float64), axis=1)
        parts.append((np.exp(expected) * (expected - actual)).sum(axis=1))
    return np.concatenate(parts)


@benchmark
def measure(rows, vocabulary, runs):
    generator = np.random.default_rng(0)
    reference = 3 * generator.standard_normal((rows, vocabulary), np.float32)
    candidate = reference + 0.3 * generator.standard_normal((rows, vocabulary), np.float32)
    targets, threads = np.zeros(rows, np.int32), default_threads()

    def ours():
        return compare_rows(reference, candidate, targets, threads)["kld"]

    def rate(*work):
        return rows / min(seconds_of(*work) for _ in range(runs))

    return {
        "error": np.abs(ours() - scipy_kld(reference, candidate, 16)).max(),
        "peer": max(rate(scipy_kld, reference, candidate, chunk) for chunk in CHUNKS),
        "ours": rate(ours),
    }
