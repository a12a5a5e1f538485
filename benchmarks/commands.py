"""Every command, and its Python call if it has one, on a small job and on one ten times larger.

The commands of a session run in order in one folder, so later ones use what earlier ones made.
"""

import shlex
import sys
from contextlib import chdir
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.harness import QUANTLEDGER, benchmark, run, run_sampled
from benchmarks.ledger import pad_ledger, write_chain
from tests.tiny_checkpoints import write_checkpoint
from tests.tiny_models import sample_text, write_tiny_model

STAGES, RECORDS, LAYERS, WINDOWS, WORDS, ROWS, MEGABYTES, TOKENS = 20, 500, 2, 8, 20_000, 64, 20, 32
WIDTH, CTX = 128, 128
PRELUDE = "from quantledger.api import Project, verify; project = Project(); "


class Case(NamedTuple):
    line: str
    call: str | None = None
    status: int = 0


def stage(kind, **config):
    return f"project.stage({kind!r}, **{config!r})"


def plan_session(scale):
    Path("source").write_text("shared\n")
    write_chain(STAGES * scale, "source")
    receipt = "out/audit.receipt.json"
    yield "run --dry-run", Case("run --dry-run")
    yield "run", Case("run", "project.run()")
    yield "run (fresh)", Case("run", "project.run()")
    yield "status", Case("status", "project.status()")
    yield "gate", Case("gate", "project.gate()")
    yield "why", Case(f"why o{STAGES * scale}")
    yield "keygen", Case("keygen me")
    yield "receipt", Case("receipt -o signed.json --sign me.key")
    check = f"assert verify({receipt!r}, artifacts='.', plan='audit.toml').passed"
    yield "verify", Case(f"verify {receipt} --artifacts . --plan audit.toml", check)
    yield "report -o .md", Case(f"report {receipt} -o report.md")
    yield "report -o .html", Case(f"report {receipt} -o report.html")
    yield "report A B", Case(f"report {receipt} signed.json")
    yield "reproduce", Case(f"reproduce {receipt} --yes")
    yield "freeze", Case("freeze", "project.freeze()")


def ledger_session(scale):
    Path("source").write_text("shared\n")
    write_chain(2, "source")
    run(QUANTLEDGER, "run")
    pad_ledger(RECORDS * scale)
    yield "log", Case("log -n 0")
    yield "show", Case("show 1")
    yield "gc", Case("gc --yes")
    yield "ledger check", Case("ledger check")
    yield "ledger export", Case("ledger export -o records.jsonl")
    yield "ledger import", Case("ledger import records.jsonl --workspace other")


def model_session(scale):
    layers = LAYERS * scale
    write_checkpoint(Path("checkpoint"), num_hidden_layers=layers)
    write_tiny_model("f16.gguf", width=WIDTH, layers=layers)
    write_tiny_model("moe.gguf", "granitemoe", width=WIDTH, layers=layers)
    Path("text").write_text(sample_text(1, 600))
    Path("prompt").write_text("Once upon a time")
    yield "doctor", Case("doctor")
    yield "init", Case("init f16.gguf")
    call = stage("convert", source="checkpoint", output="new.gguf")
    yield "convert", Case("convert checkpoint -o new.gguf", call)
    call = stage("quantize", model="f16.gguf", type="Q4_0", calibration="text", output="q4.gguf")
    yield "quantize", Case("quantize f16.gguf --type Q4_0 --calibration text -o q4.gguf", call)
    call = stage("heal", model="q4.gguf", reference="f16.gguf", calibration="text", output="h.gguf")
    yield "heal", Case("heal q4.gguf --reference f16.gguf --calibration text -o h.gguf", call)
    call = stage("transplant", base="q4.gguf", donor="f16.gguf", tensors="ffn", output="t.gguf")
    yield "transplant", Case("transplant q4.gguf --from f16.gguf --tensors ffn -o t.gguf", call)
    call = stage("patch-export", base="q4.gguf", result="t.gguf", output="p.gguf")
    yield "patch export", Case("patch export q4.gguf t.gguf -o p.gguf", call)
    call = stage("patch-apply", base="q4.gguf", patch="p.gguf", output="a.gguf")
    yield "patch apply", Case("patch apply q4.gguf p.gguf -o a.gguf", call)
    call = stage("equivalent", model="a.gguf", measured="t.gguf")
    yield "equivalent", Case("equivalent a.gguf --measured t.gguf", call)
    call = stage("prune-experts", model="moe.gguf", calibration="text", keep=3, output="k.gguf")
    yield (
        "prune-experts",
        Case("prune-experts moe.gguf --calibration text --keep 3 -o k.gguf", call),
    )
    call = stage("explain", reference="f16.gguf", candidates="q4.gguf", prompt="prompt")
    yield "explain", Case("explain q4.gguf --reference f16.gguf --prompt-file prompt", call)
    yield "inspect", Case("inspect h.gguf --check --tensors")
    yield "diff", Case("diff q4.gguf h.gguf --numeric", status=1)


def data_session(scale):
    for seed, name in enumerate("abc"):
        write_tiny_model(f"{name}.gguf", seed=seed, width=WIDTH)
        Path(name).write_text(sample_text(seed, WORDS * scale))
        logits = np.random.default_rng(seed).standard_normal((ROWS * scale, 32_000), np.float32)
        np.save(name, logits)
    Path("big").write_bytes(bytes(MEGABYTES * scale * 10**6))
    run(QUANTLEDGER, "keygen", "me")
    windows, tokens = WINDOWS * scale, TOKENS * scale
    cut = f"--ctx {CTX} --windows {windows}"
    call = stage("kld", reference="a.gguf", candidates="b.gguf", text="a", ctx=CTX, windows=windows)
    yield "kld", Case(f"kld b.gguf --reference a.gguf --text a {cut}", call)
    call = stage("kld-logits", candidate_logits="b.npy", reference_logits="a.npy")
    yield "kld --logits", Case("kld --logits b.npy --reference-logits a.npy", call)
    yield "compare", Case(f"compare a.gguf b.gguf c.gguf --text b {cut}")
    call = stage("disjoint", calibration="a", text="b", tokenizer="a.gguf", n=32)
    yield "disjoint", Case("disjoint a b --tokenizer a.gguf -n 32", call)
    call = stage("sweep", models="a.gguf", levels=[1, 2], runs=3, max_tokens=tokens)
    yield "sweep", Case(f"sweep a.gguf --levels 1,2 --runs 3 --max-tokens {tokens}", call)
    call = stage("command", argv=["cp", "big", "copy"], inputs=["big"], outputs=["copy"])
    yield "exec", Case("exec --in big --out copy -- cp big copy", call)
    yield "sign", Case("sign big --key me.key")


SESSIONS = {
    plan_session: {"stages": STAGES},
    ledger_session: {"records": RECORDS},
    model_session: {"layers": LAYERS},
    data_session: {
        "windows": WINDOWS,
        "rows of logits": ROWS,
        "words": WORDS,
        "tokens a stream": TOKENS,
        "MB": MEGABYTES,
    },
}


def timed(session, scale, way):
    folder = Path(f"{session.__name__}-{scale}-{way}")
    folder.mkdir()
    figures = {}
    with chdir(folder):
        for name, case in session(scale):
            if way == "line":
                figures[name] = run_sampled(
                    QUANTLEDGER, *shlex.split(case.line), status=case.status
                )
            elif case.call:
                figures[name] = run_sampled(sys.executable, "-c", PRELUDE + case.call)
    return figures


def both_ways(session, factor):
    commands = {}
    for way in ("line", "python"):
        small, large = (timed(session, scale, way) for scale in (1, factor))
        for name in small:
            commands.setdefault(name, {"name": name})[way] = [small[name], large[name]]
    return list(commands.values())


@benchmark
def measure(factor, help_runs):
    return {
        "help": median(run(QUANTLEDGER, "--help").seconds for _ in range(help_runs)),
        "sessions": [
            {"sizes": list(sizes.items()), "commands": both_ways(session, factor)}
            for session, sizes in SESSIONS.items()
        ],
    }
