"""The sweep client beside llama-benchy, on a scripted loopback server. Exits 1 on a missed target.

python -m benchmarks.sweep --peer PATH/TO/llama-benchy --tokenizer PATH/TO/tokenizer.json
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from tests.scripted_server import honest, serving
from tests.tiny_models import sample_text

FIRST_TOKEN_SECONDS, GAP_SECONDS = 0.2, 0.025
PROMPT_TOKENS, SHORT, LONG, RUNS = 256, 16, 144, 3


def ours(options, url, tokens, folder):
    argv = [sys.executable, "-m", "quantledger", "sweep", "--url", url, "--json"]
    argv += ["--levels", options.streams, "--runs", RUNS, "--max-tokens", tokens]
    argv += ["--prompt-tokens", PROMPT_TOKENS]
    (level,) = json.loads(call(argv, folder))["levels"]
    return level["ttft_ms_p50"]


def peer(options, url, tokens, folder):
    argv = [options.peer.absolute(), "--base-url", f"{url}/v1", "--model", "scripted"]
    argv += ["--tokenizer", options.tokenizer.absolute(), "--book-url", f"{url}/book"]
    argv += [
        "--concurrency",
        options.streams,
        "--runs",
        RUNS,
        "--tg",
        tokens,
        "--pp",
        PROMPT_TOKENS,
    ]
    argv += ["--skip-coherence", "--no-adapt-prompt", "--latency-mode", "none"]
    call([*argv, "--format", "json", "--save-result", "peer.json"], folder)
    (found,) = json.loads((folder / "peer.json").read_text())["benchmarks"]
    return median(found["e2e_ttft"]["values"])


def call(argv, folder):
    env = {name: text for name, text in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"HOME": str(folder), "HF_HUB_OFFLINE": "1"}
    argv = list(map(str, argv))
    done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{argv[0]} failed:\n{done.stdout[-1000:]}{done.stderr[-1000:]}")
    return done.stdout


def script(request):
    if not request.body.get("stream"):  # the peer's warm-up
        return {"usage": {"prompt_tokens": len(request.prompt.split())}}
    return honest(request, FIRST_TOKEN_SECONDS, GAP_SECONDS)


def children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def trial(tool, streams, tokens):
    """The error in the median time to first token, in ms; CPU seconds; tokens served."""
    book = {"/book": sample_text(0, 20_000).encode()}
    with serving(script, book) as server, tempfile.TemporaryDirectory() as folder:
        before = children_cpu()
        reported = tool(server.url, tokens, Path(folder))
        cpu = children_cpu() - before
    served = [request for request in server.requests if request.sent]
    true = median(1000 * (each.sent[0] - each.arrived) for each in served[-RUNS * streams :])
    return abs(reported - true), cpu, sum(each.tokens for each in served)


def measure(tool, streams):
    """CPU per token is the slope between two lengths, so that start-up counts for neither tool."""
    (early, less, few), (late, more, many) = (trial(tool, streams, n) for n in (SHORT, LONG))
    return (early + late) / 2, 1e6 * (more - less) / (many - few)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, required=True)
    parser.add_argument("--tokenizer", type=Path, required=True, help="For the peer's prompts.")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rounds = [
        [measure(partial(tool, options), options.streams) for tool in (ours, peer)]
        for _ in range(options.rounds)
    ]
    missed = False
    for index, name in enumerate(("TTFT error, ms", "CPU per token, µs")):
        mine, theirs = ([each[tool][index] for each in rounds] for tool in (0, 1))
        ratio = median(mine) / median(theirs)
        missed |= ratio > 0.5
        print(
            f"{name:18} ours {median(mine):5.1f} ({min(mine):.1f} to {max(mine):.1f})"
            f"  llama-benchy {median(theirs):5.1f} ({min(theirs):.1f} to {max(theirs):.1f})"
            f"  ratio {ratio:.2f}, target 0.50"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
