"""`quantledger kld` against the engine's bare forward time and against llama-perplexity.

Targets: within 20% of the forward time; no slower than llama-perplexity; mean KLD within 1e-5 of
that from full logits; and from 100,000 tokens (393 windows), a reference 10 times smaller.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from quantledger.formats.windows import WindowSet
from quantledger.kernels.divergence import compare_rows
from quantledger.runners.engine import Model, Tokenizer
from quantledger.schemas.engine import EngineSettings
from quantledger.stages.measuring.cutting import cut_windows
from quantledger.stages.measuring.settings import CutsWindows

CTX, PROMPT = 512, 257  # llama-perplexity's own


def timed(*command):
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - start, done.stdout


def bare_forward(options, threads):
    """The seconds spent inside the engine, and the mean KLD from its full logits."""
    settings = CutsWindows(ctx=CTX, prompt=PROMPT, windows=options.windows)
    cuts, _ = cut_windows(options.text, Tokenizer(options.reference), settings)
    seconds, kld = 0.0, []
    with ExitStack() as stack:
        contexts = [
            stack.enter_context(Model(path, EngineSettings(), threads)).context(
                tokens=CTX, outputs=CTX - PROMPT
            )
            for path in (options.reference, options.candidate)
        ]
        for _, tokens in WindowSet.of(cuts, None):
            start = time.perf_counter()
            expected, actual = (next(context.logits(tokens, PROMPT)) for context in contexts)
            seconds += time.perf_counter() - start
            kld.append(compare_rows(expected, actual, tokens[PROMPT:], threads)["kld"])
    return seconds, np.concatenate(kld).mean()


def quantledger(options, folder):
    seconds, printed = timed(
        *(Path(sys.executable).with_name("quantledger"), "kld", options.candidate, "--json"),
        *("--reference", options.reference, "--text", options.text, "--workspace", folder),
        *("--ctx", CTX, "--prompt", PROMPT, "--windows", options.windows),
    )
    size = max(path.stat().st_size for path in folder.rglob("*.logits"))
    return seconds, json.loads(printed)["candidates"][0], size


def llama_perplexity(options, threads, base):
    common = [options.llama_perplexity, "-f", options.text, "-c", CTX, "-t", threads]
    common += ["--chunks", options.windows, "--no-warmup", "--kl-divergence-base", base]
    writing, _ = timed(*common, "-m", options.reference)
    scoring, printed = timed(*common, "-m", options.candidate, "--kl-divergence")
    kld = float(re.search(r"Mean +KLD: +([\d.]+)", printed)[1])
    return writing + scoring, kld, base.stat().st_size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("reference", "candidate", "text"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--llama-perplexity", type=Path, help="the program; skipped if not given")
    options = parser.parse_args()
    threads = os.cpu_count()

    forward, full_kld = bare_forward(options, threads)
    print(f"bare forward      {forward:7.1f} s  mean KLD {full_kld:.8f}")
    with tempfile.TemporaryDirectory() as folder:
        seconds, ours, size = quantledger(options, Path(folder, "workspace"))
        print(
            f"quantledger kld   {seconds:7.1f} s  mean KLD {ours['mean_kld']:.8f}  {size:,} bytes"
        )
        print(f"{ours['tokens']:,} tokens in {seconds / forward:.2f} times the forward time")
        met = seconds <= 1.2 * forward and abs(ours["mean_kld"] - full_kld) <= 1e-5
        if options.llama_perplexity:
            theirs, kld, their_size = llama_perplexity(options, threads, Path(folder, "base"))
            print(f"llama-perplexity  {theirs:7.1f} s  mean KLD {kld:.6f}    {their_size:,} bytes")
            print(
                f"{theirs / seconds:.2f} times its speed, from 1/{their_size / size:.1f} the size"
            )
            met &= seconds <= theirs and (ours["tokens"] < 100_000 or 10 * size <= their_size)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
