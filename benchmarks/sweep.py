"""The sweep client beside llama-benchy, on a scripted loopback server."""

import json
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.harness import QUANTLEDGER, benchmark, run
from quantledger.errors import StageFailed
from tests.scripted_server import honest, serving
from tests.tiny_models import sample_text

FIRST_TOKEN_SECONDS, GAP_SECONDS = 0.2, 0.025
PROMPT_TOKENS, SHORT, LONG, RUNS = 256, 16, 144, 3


def ours(url, streams, tokens):
    ran = run(
        *(QUANTLEDGER, "sweep", "--url", url, "--json", "--levels", streams, "--runs", RUNS),
        *("--max-tokens", tokens, "--prompt-tokens", PROMPT_TOKENS),
    )
    (level,) = json.loads(ran.printed)["levels"]
    return level["ttft_ms_p50"], ran.cpu_seconds


def peer(llama_benchy, tokenizer, url, streams, tokens):
    ran = run(
        *(llama_benchy, "--base-url", f"{url}/v1", "--model", "scripted"),
        *("--tokenizer", tokenizer, "--book-url", f"{url}/book", "--concurrency", streams),
        *("--runs", RUNS, "--tg", tokens, "--pp", PROMPT_TOKENS),
        *("--skip-coherence", "--no-adapt-prompt", "--latency-mode", "none"),
        *("--format", "json", "--save-result", "peer.json"),
        # It keeps the book under its home.
        env={"HOME": str(Path.cwd()), "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"},
    )
    (found,) = json.loads(Path("peer.json").read_text())["benchmarks"]
    return median(found["e2e_ttft"]["values"]), ran.cpu_seconds


def script(request):
    if not request.body.get("stream"):  # the peer's warm-up
        return {"usage": {"prompt_tokens": len(request.prompt.split())}}
    return honest(request, FIRST_TOKEN_SECONDS, GAP_SECONDS)


def trial(tool, streams, tokens):
    """The error in the median time to first token, in ms; CPU seconds; tokens served."""
    book = {"/book": sample_text(0, 20_000).encode()}
    with serving(script, book) as server, chdir(tempfile.mkdtemp(dir=".")):
        reported, cpu = tool(server.url, streams, tokens)
    served = [request for request in server.requests if request.sent]
    true = median(1000 * (each.sent[0] - each.arrived) for each in served[-RUNS * streams :])
    return abs(reported - true), cpu, sum(each.tokens for each in served)


def one_round(tool, streams):
    """CPU per token is the slope between two lengths, so that start-up counts for neither tool."""
    (early, less, few), (late, more, many) = (trial(tool, streams, n) for n in (SHORT, LONG))
    if more <= less:
        raise StageFailed("More tokens took no more CPU time: the machine is too noisy.")
    return {"error_ms": (early + late) / 2, "cpu_us": 1e6 * (more - less) / (many - few)}


@benchmark
def measure(llama_benchy, tokenizer, streams, rounds):
    tools = {"ours": ours, "peer": partial(peer, llama_benchy, tokenizer)}
    version = run(llama_benchy, "--version").printed.split()[-1]
    found = [{name: one_round(tools[name], streams) for name in tools} for _ in range(rounds)]
    return {"llama_benchy": version} | {
        figure: {name: median(each[name][figure] for each in found) for name in tools}
        for figure in ("error_ms", "cpu_us")
    }
