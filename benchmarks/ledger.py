"""`status` and a no-op `run` beside DVC's, and hashing beside hashlib.

    python benchmarks/ledger.py BIG_FILE --dvc PATH/TO/dvc [--records 100000]

Both tools get the same chain of 20 command stages, each of which depends on BIG_FILE. Commands
alternate, and each time is the median of seven. Targets: at most half of DVC's time, also with
`--records` in the ledger, and 90% of hashlib's rate on each core.
"""

import argparse
import compileall
import hashlib
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import quantledger
from quantledger.ledger.chain import extend_chain
from quantledger.ledger.hashing import hash_files
from quantledger.ledger.store import Ledger
from quantledger.schemas.record import Attempt

STAGES = 20
OURS = str(Path(sys.executable).with_name("quantledger"))


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def call(folder, *argv):
    quiet = os.environ | {"DVC_NO_ANALYTICS": "1"}
    subprocess.run(argv, cwd=folder, env=quiet, check=True, capture_output=True)


def write_projects(ours, theirs, big):
    plan, stages = '[inputs]\nbig = "big"\ns0 = "o0"\n', {}
    for n in range(1, STAGES + 1):
        line = f"(cat o{n - 1}; echo {n}) > o{n}"
        plan += (
            f'[stages.s{n}]\nkind = "command"\nargv = ["sh", "-c", "{line}"]\n'
            f'inputs = ["big", "s{n - 1}"]\noutputs = ["o{n}"]\n'
        )
        stages[f"s{n}"] = {"cmd": line, "deps": ["big", f"o{n - 1}"], "outs": [f"o{n}"]}
    for folder, name, text in (
        (ours, "audit.toml", plan),
        (theirs, "dvc.yaml", json.dumps({"stages": stages})),
    ):
        folder.mkdir()
        (folder / name).write_text(text)
        (folder / "o0").write_text("start\n")
        (folder / "big").symlink_to(big)


def pad_ledger(folder, count):
    """With later runs of the same stages under other configs, which a look-up must get past."""
    ledger = Ledger(folder / ".quantledger/ledger.sqlite")
    fields = set(Attempt.model_fields)
    real = [Attempt(**entry.record.model_dump(include=fields)) for entry in ledger.history()]
    with ledger.database.transaction(write=True) as connection:
        for n in range(count - len(real)):
            update = {"id": secrets.token_hex(8), "chosen": {"variant": n}}
            extend_chain(connection, real[n % len(real)].model_copy(update=update))


def compare(ours, theirs, dvc, records):
    met = True
    for command, peer in (("status", "status"), ("run", "repro")):
        pairs = [
            (
                seconds(lambda c=command: call(ours, OURS, c)),
                seconds(lambda c=peer: call(theirs, dvc, c)),
            )
            for _ in range(7)
        ]
        mine, peers = map(statistics.median, zip(*pairs, strict=True))
        print(
            f"{records:>7,} records  {command:6} {mine:.2f} s,"
            f" dvc {peer} {peers:.2f} s: {mine / peers:.2f}x"
        )
        met &= mine <= peers / 2
    return met


def hashing_share(big, folder):
    def plain(path):
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256")

    met = True
    for count in sorted({1, os.cpu_count()}):
        paths = [folder / f"link{count}-{n}" for n in range(count)]
        for path in paths:
            path.symlink_to(big)
        with ThreadPoolExecutor(count) as pool:
            pairs = [
                (
                    seconds(lambda p=paths: hash_files(p)),
                    seconds(lambda p=paths: list(pool.map(plain, p))),
                )
                for _ in range(3)
            ]
        mine, theirs = map(min, zip(*pairs, strict=True))
        rate = big.stat().st_size / mine / 1e9
        print(
            f"hashing {count} at once: {rate:.2f} GB/s on each core, {theirs / mine:.0%} of hashlib"
        )
        met &= theirs / mine >= 0.9
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("big", type=Path)
    parser.add_argument("--dvc", required=True)
    parser.add_argument("--records", type=int, default=100_000)
    arguments = parser.parse_args()
    # As pip does for DVC; an editable install may have no bytecode yet.
    compileall.compile_dir(Path(quantledger.__file__).parent, quiet=1)
    big, dvc = arguments.big.resolve(), arguments.dvc
    with tempfile.TemporaryDirectory() as scratch:
        ours, theirs = Path(scratch, "ours"), Path(scratch, "theirs")
        write_projects(ours, theirs, big)
        call(theirs, dvc, "init", "--no-scm")
        call(theirs, dvc, "config", "core.check_update", "false")
        first = (
            seconds(lambda: call(ours, OURS, "run")),
            seconds(lambda: call(theirs, dvc, "repro")),
        )
        print(
            f"{big.stat().st_size / 1e9:.1f} GB input;"
            f" first run {first[0]:.1f} s, dvc {first[1]:.1f} s"
        )
        met = compare(ours, theirs, dvc, STAGES)
        if arguments.records > STAGES:
            pad_ledger(ours, arguments.records)
            met &= compare(ours, theirs, dvc, arguments.records)
            print(f"ledger check {seconds(lambda: call(ours, OURS, 'ledger', 'check')):.1f} s")
        met &= hashing_share(big, Path(scratch))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
