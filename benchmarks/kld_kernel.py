"""The KLD kernel against chunked scipy in float64. Target: 10 times its speed."""

import argparse
import os
import sys
import timeit

import numpy as np
from scipy.special import log_softmax

from quantledger.kernels.divergence import compare_rows

TARGET = 10


def scipy_kld(reference, candidate, chunk):
    parts = []
    for start in range(0, len(reference), chunk):
        expected = log_softmax(reference[start : start + chunk].astype(np.float64), axis=1)
        actual = log_softmax(candidate[start : start + chunk].astype(np.float64), axis=1)
        parts.append((np.exp(expected) * (expected - actual)).sum(axis=1))
    return np.concatenate(parts)


def best_seconds(work):
    return min(timeit.repeat(work, number=1, repeat=3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--vocabulary", type=int, default=248_320)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()

    generator = np.random.default_rng(0)
    shape = (options.rows, options.vocabulary)
    reference = 3 * generator.standard_normal(shape, np.float32)
    candidate = reference + 0.3 * generator.standard_normal(shape, np.float32)
    targets = np.zeros(options.rows, np.int32)

    def ours():
        return compare_rows(reference, candidate, targets, options.threads)["kld"]

    error = np.abs(ours() - scipy_kld(reference, candidate, 16)).max()
    peers = {
        chunk: best_seconds(lambda chunk=chunk: scipy_kld(reference, candidate, chunk))
        for chunk in (1, 4, 16, 64)
    }
    seconds = best_seconds(ours)
    for chunk, peer in peers.items():
        print(f"scipy, chunks of {chunk:<3} {options.rows / peer:8,.0f} rows/s")
    speedup = min(peers.values()) / seconds
    print(f"kernel, {options.threads} threads    {options.rows / seconds:8,.0f} rows/s")
    print(f"reading {2 * reference.nbytes / seconds / 1e9:.1f} GB/s; largest error {error:.1e}")
    print(f"{speedup:.1f} times scipy at its best chunk size (target {TARGET})")
    return int(speedup < TARGET or error > 1e-9)


if __name__ == "__main__":
    sys.exit(main())
