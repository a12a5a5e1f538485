"""`inspect` beside gguf-dump; `diff`, `transplant` and `patch apply` beside hashing and copying."""

import filecmp
import hashlib
import os
import re
import shutil
import sys
from pathlib import Path

from benchmarks.harness import QUANTLEDGER, benchmark, run, run_sampled, seconds_of, warm
from quantledger.errors import StageFailed
from quantledger.formats.gguf_header import read_tensors
from quantledger.formats.gguf_layout import lay_out
from quantledger.formats.gguf_metadata import encode_value


@benchmark
def inspect(vocabulary, runs):
    tokens = [f"token{number}" for number in range(vocabulary)]
    values = {
        "general.architecture": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * vocabulary,
        "tokenizer.ggml.merges": [f"{token[:3]} {token[3:]}" for token in tokens],
    }
    model = Path("vocabulary.gguf")
    model.write_bytes(lay_out({k: encode_value(v) for k, v in values.items()}, []).header)
    commands = {
        "ours": [QUANTLEDGER, "inspect", model],
        "peer": [sys.executable, "-m", "gguf.scripts.gguf_dump", model],
    }
    return {tool: min(run(*argv).seconds for _ in range(runs)) for tool, argv in commands.items()}


def hash_file(path):
    with path.open("rb") as file:
        hashlib.file_digest(file, "sha256")


def copy_to_disk(source, destination):
    """A recorded output is flushed too."""
    shutil.copyfile(source, destination)
    with destination.open("rb") as file:
        os.fsync(file.fileno())


@benchmark
def files(model, scope, runs):
    changed, patch, output = (Path(f"{name}.gguf") for name in ("changed", "patch", "output"))
    copy_to_disk(model, changed)
    with changed.open("r+b") as file:
        for name, tensor in read_tensors(model).items():
            if re.search(scope, name):
                file.seek(tensor.offset)
                file.write(b"changed!")
    run(QUANTLEDGER, "patch", "export", model, changed, "-o", patch)

    def afresh(work, *arguments, **options):
        found = []
        for _ in range(runs):
            warm(model, changed, patch)
            output.unlink(missing_ok=True)
            shutil.rmtree(".quantledger", ignore_errors=True)
            found.append(work(*arguments, **options))
        return found

    def command(*arguments, status=0):
        found = afresh(run_sampled, QUANTLEDGER, *arguments, status=status)
        if output.exists() and not filecmp.cmp(output, changed, shallow=False):
            raise StageFailed(f"{arguments[0]} gave other bytes than expected")
        return {
            "seconds": min(each["seconds"] for each in found),
            "memory": max(each["memory"] for each in found),
        }

    return {
        "patch_bytes": patch.stat().st_size,
        "hash_model": min(afresh(seconds_of, hash_file, model)),
        "hash_patch": min(afresh(seconds_of, hash_file, patch)),
        "copy_model": min(afresh(seconds_of, copy_to_disk, model, output)),
        "diff": command("diff", model, changed, status=1),
        "transplant": command(
            "transplant", model, "--from", patch, "--tensors", scope, "-o", output
        ),
        "apply": command("patch", "apply", model, patch, "-o", output),
    }
