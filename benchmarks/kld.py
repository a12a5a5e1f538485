"""`quantledger kld` beside the engine's bare forward passes, and beside llama-perplexity."""

import json
import re
import time
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.harness import QUANTLEDGER, benchmark, run, warm
from quantledger.formats.windows import WindowSet
from quantledger.kernels.divergence import compare_rows
from quantledger.ledger.environment import default_threads
from quantledger.runners.engine import Model, Tokenizer
from quantledger.schemas.engine import EngineSettings
from quantledger.stages.measuring.cutting import cut_windows
from quantledger.stages.measuring.settings import CutsWindows

CTX, PROMPT = 512, 257  # llama-perplexity's own
TEXT, THREADS = Path("text.txt"), default_threads()


def bare_forward(reference, candidate, windows):
    """The seconds spent inside the engine, and the mean KLD from its full logits."""
    settings = CutsWindows(ctx=CTX, prompt=PROMPT, windows=windows)
    cuts, _ = cut_windows(TEXT, Tokenizer(reference), settings)
    seconds, kld = 0.0, []
    with ExitStack() as stack:
        contexts = [
            stack.enter_context(Model(path, EngineSettings(), THREADS)).context(
                tokens=CTX, outputs=CTX - PROMPT
            )
            for path in (reference, candidate)
        ]
        for _, tokens in WindowSet.of(cuts, None):
            start = time.perf_counter()
            expected, actual = (next(context.logits(tokens, PROMPT)) for context in contexts)
            seconds += time.perf_counter() - start
            kld.append(compare_rows(expected, actual, tokens[PROMPT:], THREADS)["kld"])
    return {"seconds": seconds, "mean_kld": np.concatenate(kld).mean()}


def ours(reference, candidate, windows):
    workspace = Path(f"workspace-{windows}")
    ran = run(
        *(QUANTLEDGER, "kld", candidate, "--json", "--reference", reference, "--text", TEXT),
        *("--ctx", CTX, "--prompt", PROMPT, "--windows", windows, "--workspace", workspace),
    )
    (found,) = json.loads(ran.printed)["candidates"]
    (stored,) = workspace.rglob("*.logits")
    return {
        "seconds": ran.seconds,
        "mean_kld": found["mean_kld"],
        "scored": found["tokens"],
        "bytes": stored.stat().st_size,
    }


def peer(llama_perplexity, reference, candidate, windows):
    stored = Path(f"base-{windows}")
    common = [llama_perplexity, "-f", TEXT, "-c", CTX, "-t", THREADS, "--chunks", windows]
    common += ["--no-warmup", "--kl-divergence-base", stored]
    writing = run(*common, "-m", reference)
    scoring = run(*common, "-m", candidate, "--kl-divergence")
    return {
        "seconds": writing.seconds + scoring.seconds,
        "mean_kld": float(re.search(r"Mean +KLD: +([\d.]+)", scoring.printed)[1]),
        "bytes": stored.stat().st_size,
    }


@benchmark
def measure(reference, candidate, llama_perplexity, windows):
    TEXT.write_text("\n".join(topics.values()), encoding="utf-8")
    models = reference, candidate
    warm(*models)
    # One window shows how much of each stored reference does not grow with the text.
    return {
        "one_window": {"ours": ours(*models, 1), "peer": peer(llama_perplexity, *models, 1)},
        "forward": bare_forward(*models, windows),
        "ours": ours(*models, windows),
        "peer": peer(llama_perplexity, *models, windows),
    }
