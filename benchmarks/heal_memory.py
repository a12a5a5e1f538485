"""The memory that healing takes, against its estimate, on two layers of an 8B model's shapes.

    python -m benchmarks.heal_memory

The weights are random. Only the first down projection is solved: no other solve is larger.
"""

import argparse
import itertools
import os
import string
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.heal import Bench
from quantledger.runners.engine import Model
from quantledger.runners.watchdog.limits import limits_for
from quantledger.schemas.engine import EngineSettings
from quantledger.schemas.resources import Limits
from quantledger.stages.heal_tensors import HealTensors
from quantledger.stages.healing.memory import estimate_memory
from quantledger.stages.healing.pairing import pair_tensors
from quantledger.stages.healing.survey import survey
from quantledger.stages.quantize import Quantize
from tests import tiny_models

WIDTH, FEED_FORWARD, HEADS, KV_HEADS, VOCABULARY, LAYERS = 4096, 14_336, 32, 8, 128_256, 32
BUILT_LAYERS = 2
GIB = 2**30


def write_model(path):
    triples = itertools.product(
        string.ascii_uppercase + string.digits + "+-*/=<>()[]{}#%&", repeat=3
    )
    merges = [f"{a} {b}{c}" for a, b, c in triples][: VOCABULARY - 256 - len(tiny_models.SPECIAL)]
    with mock.patch.multiple(tiny_models, HEADS=HEADS, _kv_heads=lambda _: KV_HEADS):
        shape = {"width": WIDTH, "feed_forward": FEED_FORWARD, "layers": BUILT_LAYERS}
        return tiny_models.write_tiny_model(path, merges=merges, **shape)


def peak_of_children(running):
    """Resident bytes that no file backs, which is what the estimate covers. Linux only."""
    peak = 0
    while not running.done():
        try:
            held = [child.memory_info() for child in psutil.Process().children()]
            peak = max([peak, *(each.rss - each.shared for each in held)])
        except psutil.NoSuchProcess:
            pass
        time.sleep(0.01)
    return peak


def extrapolate(bench, ctx):
    reference, quant = bench.paths["reference"], bench.paths["quant"]
    pairs = pair_tensors(quant, reference)
    with Model(reference, EngineSettings(), bench.threads) as model:
        graph = survey(model, pairs, set(pairs), quant)
    whole = replace(graph, cache_width=graph.cache_width * LAYERS // BUILT_LAYERS)
    limit = limits_for(24 * GIB, Limits()).max_memory
    print(
        f"Estimated for {LAYERS} layers and the head. The limit with 24 GiB is {limit / GIB:.0f}:"
    )
    for windows in (16, 32, 48, 64, 96):
        need = estimate_memory(whole, windows, ctx, VOCABULARY, bench.threads)
        print(f"  {windows * ctx:6} tokens  {need / GIB:5.1f} GiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=12_288)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_THREAD_TIMEOUT="4")
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(1) as pool:
        bench = Bench(folder := Path(temporary), options.threads)
        bench.add("reference", write_model(folder / "reference.gguf"))
        (folder / "text.txt").write_text(tiny_models.sample_text(0, options.tokens))
        bench.add("text", folder / "text.txt")
        bench.run("quant", Quantize(model="reference", type="Q4_0", output_type="Q4_0"))
        heal = HealTensors(
            model="quant",
            reference="reference",
            calibration="text",
            tokens=options.tokens,
            tensors=r"blk\.0\.ffn_down",
        )
        running = pool.submit(bench.run, "healed", heal)
        peak, (result,) = peak_of_children(running), running.result()
        print(
            f"{options.tokens} tokens in {result.seconds:.0f} s: peak {peak / GIB:.2f} GiB, "
            f"estimated {result.metrics['estimated_memory'] / GIB:.2f}; "
            f"{result.peak_bytes / GIB:.2f} with the mapped files"
        )
        extrapolate(bench, heal.ctx)


if __name__ == "__main__":
    main()
