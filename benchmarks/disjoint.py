"""`quantledger disjoint` on files of token ids, beside Python sets on ids that are parsed."""

from pathlib import Path

import numpy as np

from benchmarks.harness import QUANTLEDGER, benchmark, run, run_sampled, seconds_of, warm
from quantledger.errors import StageFailed

N, VOCABULARY, CHUNK = 16, 248_320, 1_000_000


def random_ids(generator, count):
    """Log-uniform, so that low ids are common and their lengths vary, as in real text."""
    return (VOCABULARY ** generator.random(count)).astype(np.int32).tolist()


def spelled(ids):
    return " ".join(map(str, ids)) + "\n"


def ngrams(ids):
    return (tuple(ids[start : start + N]) for start in range(len(ids) - N + 1))


@benchmark
def measure(millions, evaluated):
    generator = np.random.default_rng(0)
    calibration, evaluation = Path("calibration.txt"), Path("evaluation.txt")
    with calibration.open("w") as file:
        for _ in range(millions):
            file.write(spelled(chunk := random_ids(generator, CHUNK)))
    held_out = random_ids(generator, evaluated - N) + chunk[-N:]
    evaluation.write_text(spelled(held_out))

    Path("first.txt").write_text(spelled(range(N)))
    run(QUANTLEDGER, "disjoint", "first.txt", evaluation, "--workspace", "first")  # numba compiles
    command = QUANTLEDGER, "disjoint", calibration, evaluation
    warm(calibration)
    ours = run_sampled(*command, status=1)
    if str(millions * CHUNK - N) not in run(*command, "--json", status=1).printed:
        raise StageFailed("The one planted overlap was not reported.")
    wanted = set(ngrams(held_out))
    return {
        "ours": millions * CHUNK / ours["seconds"],
        "memory": ours["memory"],
        "peer": CHUNK / seconds_of(lambda: set(ngrams(chunk)) & wanted),
        "lookups": CHUNK / seconds_of(lambda: wanted.intersection(ngrams(chunk))),
    }
