"""`status` and a `run` with nothing to do beside DVC's, and hashing beside hashlib."""

import hashlib
import json
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path
from statistics import median

from benchmarks.harness import QUANTLEDGER, benchmark, run, seconds_of, warm
from quantledger.ledger.chain import extend_chain
from quantledger.ledger.hashing import hash_files
from quantledger.ledger.store import Ledger
from quantledger.schemas.record import Attempt


def write_chain(stages, shared):
    """The same stages as audit.toml and dvc.yaml. Each reads the one before it, and `shared`."""
    plan, pipeline = '[inputs]\nshared = "shared"\ns0 = "o0"\n', {}
    for n in range(1, stages + 1):
        line = f"(cat o{n - 1}; echo {n}) > o{n}"
        plan += (
            f'[stages.s{n}]\nkind = "command"\nargv = ["sh", "-c", "{line}"]\n'
            f'inputs = ["shared", "s{n - 1}"]\noutputs = ["o{n}"]\n'
        )
        pipeline[f"s{n}"] = {"cmd": line, "deps": ["shared", f"o{n - 1}"], "outs": [f"o{n}"]}
    Path("audit.toml").write_text(plan)
    Path("dvc.yaml").write_text(json.dumps({"stages": pipeline}))
    Path("o0").write_text("start\n")
    Path("shared").symlink_to(shared)


def pad_ledger(records):
    """With later runs of the same stages under other configs, which a look-up must get past."""
    ledger = Ledger(Path(".quantledger/ledger.sqlite"))
    fields = set(Attempt.model_fields)
    real = [Attempt(**entry.record.model_dump(include=fields)) for entry in ledger.history()]
    with ledger.database.writing() as connection:
        for n in range(records - len(real)):
            update = {"id": secrets.token_hex(8), "chosen": {"variant": n}}
            extend_chain(connection, real[n % len(real)].model_copy(update=update))
    ledger.close()


@benchmark
def beside_dvc(big, dvc, stages, records, runs):
    def ours(*arguments):
        with chdir("ours"):
            return run(QUANTLEDGER, *arguments)

    def theirs(*arguments):
        with chdir("theirs"):
            return run(dvc, *arguments, env={"DVC_NO_ANALYTICS": "1"})

    def in_turn(command, peer):
        pairs = [(ours(command).seconds, theirs(peer).seconds) for _ in range(runs)]
        return dict(zip(("ours", "peer"), map(median, zip(*pairs, strict=True)), strict=True))

    def compared():
        return {"status": in_turn("status", "status"), "run": in_turn("run", "repro")}

    for folder in map(Path, ("ours", "theirs")):
        folder.mkdir()
        with chdir(folder):
            write_chain(stages, big)
    theirs("init", "--no-scm")
    theirs("config", "core.check_update", "false")
    theirs("repro")
    ours("run")
    short = compared()
    with chdir("ours"):
        pad_ledger(records)
    return {"dvc": theirs("--version").printed.strip(), "short": short, "long": compared()}


@benchmark
def hashing(big, runs):
    def plain(path):
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256")

    paths = [Path(f"link{core}") for core in range(os.cpu_count())]
    for path in paths:
        path.symlink_to(big)
    warm(big)
    with ThreadPoolExecutor(len(paths)) as pool:
        pairs = [
            (seconds_of(hash_files, paths), seconds_of(lambda: list(pool.map(plain, paths))))
            for _ in range(runs)
        ]
    ours, peer = (big.stat().st_size / min(seconds) for seconds in zip(*pairs, strict=True))
    return {"ours": ours, "peer": peer}
