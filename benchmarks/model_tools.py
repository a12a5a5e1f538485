"""Times the model tools, each as a whole command in a new workspace. Exits 1 on a missed target.

    python benchmarks/model_tools.py inspect
    python benchmarks/model_tools.py files MODEL.gguf [--tensors REGEX]

`files` needs room for three more copies of the model in the temporary folder, and a model of some
gigabytes, or start-up takes most of the time. Files are in the page cache, for the baselines too.
"""

import argparse
import filecmp
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from quantledger.formats.gguf_header import read_tensors
from quantledger.formats.gguf_layout import lay_out
from quantledger.formats.gguf_metadata import encode_value

QUANTLEDGER = [sys.executable, "-m", "quantledger"]
TOKENS = 150_000
INSPECT_SHARE, TIME_RATIO, MEMORY = 0.1, 1.3, 300e6


def run(command, folder, status=0):
    """The seconds that it takes, and the most that it and its children hold together."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=log)
        tree, polls = [process], 0
        while process.poll() is None:
            with suppress(psutil.Error):
                if polls % 20 == 0:
                    tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in tree))
            polls += 1
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        if process.returncode != status:
            log.seek(0)
            sys.exit(log.read().decode())
    return seconds, peak


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def hash_all(paths):
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha256")


def copy_to_disk(source, destination):
    """A recorded output is flushed too."""
    shutil.copyfile(source, destination)
    with destination.open("rb") as file:
        os.fsync(file.fileno())


def inspect(folder, runs):
    tokens = [f"token{number}" for number in range(TOKENS)]
    values = {
        "general.architecture": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * TOKENS,
        "tokenizer.ggml.merges": [f"{token[:3]} {token[3:]}" for token in tokens],
    }
    model = folder / "vocabulary.gguf"
    model.write_bytes(lay_out({k: encode_value(v) for k, v in values.items()}, []).header)
    ours = min(run([*QUANTLEDGER, "inspect", model], folder)[0] for _ in range(runs))
    dump = [sys.executable, "-m", "gguf.scripts.gguf_dump", model]
    theirs = min(run(dump, folder)[0] for _ in range(runs))
    print(f"inspect {ours:.2f} s, gguf-dump {theirs:.2f} s: {ours / theirs:.3f} of its time")
    return ours / theirs < INSPECT_SHARE


def files(folder, runs, model, scope):
    changed, patch, output = (folder / f"{name}.gguf" for name in ("changed", "patch", "output"))
    copy_to_disk(model, changed)
    with changed.open("r+b") as file:
        for name, tensor in read_tensors(model).items():
            if re.search(scope, name):
                file.seek(tensor.offset)
                file.write(b"changed!")
    run([*QUANTLEDGER, "patch", "export", model, changed, "-o", patch], folder)
    print(f"model {model.stat().st_size / 1e6:,.0f} MB, patch {patch.stat().st_size / 1e6:,.0f} MB")

    def afresh(work):
        output.unlink(missing_ok=True)
        shutil.rmtree(folder / ".quantledger", ignore_errors=True)
        return work()

    def best(work):
        return min(afresh(lambda: seconds_of(work)) for _ in range(runs))

    copying = best(lambda: copy_to_disk(model, output))
    hashing = {path: best(lambda path=path: hash_all([path])) for path in (model, patch)}
    print(f"hashing the model {hashing[model]:.2f} s, copying it {copying:.2f} s")
    # Each reads or writes two files of the model's size, and the last two also read the patch.
    written = max(2 * hashing[model] + hashing[patch], copying)
    transplant = ["transplant", model, "--from", patch, "--tensors", scope, "-o", output]
    cases = {
        "diff": (["diff", model, changed], 1, 2 * hashing[model]),
        "transplant": (transplant, 0, written),
        "patch apply": (["patch", "apply", model, patch, "-o", output], 0, written),
    }
    met = True
    for name, (arguments, status, floor) in cases.items():
        command = [*QUANTLEDGER, *arguments]
        found = [afresh(lambda c=command, s=status: run(c, folder, s)) for _ in range(runs)]
        seconds, peak = min(each[0] for each in found), max(each[1] for each in found)
        if name != "diff" and not filecmp.cmp(output, changed, shallow=False):
            sys.exit(f"{name} gave other bytes than expected")
        print(
            f"{name}: {seconds:.2f} s in {peak / 1e6:.0f} MB; {seconds / floor:.2f}x the "
            f"{floor:.2f} s to hash its inputs and output once, or to copy"
        )
        met &= seconds <= TIME_RATIO * floor and peak < MEMORY
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=3, help="each time is the best of these")
    parts = parser.add_subparsers(dest="part", required=True)
    parts.add_parser("inspect")
    on_files = parts.add_parser("files")
    on_files.add_argument("model", type=Path, help="one GGUF, as llama.cpp writes them")
    on_files.add_argument("--tensors", default="attn_", help="the tensors that are changed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if arguments.part == "inspect":
            return not inspect(Path(name), arguments.runs)
        return not files(Path(name), arguments.runs, arguments.model.resolve(), arguments.tensors)


if __name__ == "__main__":
    sys.exit(main())
