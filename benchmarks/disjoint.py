"""`quantledger disjoint` on token ids against Python sets. Targets: 30 times the rate, under 1 GB.

The command is timed whole: start-up, hashing its inputs, parsing and searching. The sets are given
ids that are already parsed.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np

N, VOCABULARY, CHUNK = 16, 248_320, 1_000_000
TARGET = 30


def write_ids(file, ids):
    file.write(" ".join(map(str, ids.tolist())) + "\n")


def set_rates(calibration, evaluation):
    """Ids a second: putting the calibration n-grams in a set, and only looking each one up."""

    def ngrams(ids):
        return (tuple(ids[start : start + N]) for start in range(len(ids) - N + 1))

    wanted = set(ngrams(evaluation))
    works = (
        lambda: set(ngrams(calibration)) & wanted,
        lambda: wanted.intersection(ngrams(calibration)),
    )
    return [len(calibration) / timeit.timeit(work, number=1) for work in works]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=100, help="of calibration ids")
    parser.add_argument("--evaluation", type=int, default=100_000, help="ids")
    options = parser.parse_args()

    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        calibration, evaluation = Path(folder, "calibration.txt"), Path(folder, "evaluation.txt")
        with calibration.open("w") as file:
            for _ in range(options.millions):
                # Log-uniform, so that low ids are common and their lengths vary, as in real text.
                chunk = (VOCABULARY ** generator.random(CHUNK)).astype(np.int32)
                write_ids(file, chunk)
        held_out = (VOCABULARY ** generator.random(options.evaluation)).astype(np.int32)
        held_out[-N:] = chunk[-N:]
        with evaluation.open("w") as file:
            write_ids(file, held_out)

        command = [Path(sys.executable).with_name("quantledger"), "disjoint", calibration]
        command += [evaluation, "--workspace", Path(folder, "workspace")]
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        seconds = time.perf_counter() - start
    printed = done.stdout + done.stderr
    if done.returncode != 1 or str(options.millions * CHUNK - N) not in printed.replace(",", ""):
        sys.exit(f"The one planted overlap was not reported:\n{printed}")

    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    ours = options.millions * CHUNK / seconds
    sets, lookups = set_rates(chunk.tolist(), held_out.tolist())
    print(f"quantledger disjoint  {ours / 1e6:5.1f} million ids/s, in {peak / 1e6:.0f} MB")
    for name, rate in (("Python sets", sets), ("look-ups in a set", lookups)):
        print(
            f"{name:21} {rate / 1e6:5.1f} million ids/s; disjoint is {ours / rate:.0f} times that"
        )
    return int(ours < TARGET * sets or peak >= 1e9)


if __name__ == "__main__":
    sys.exit(main())
