"""Runs a check under atheris, and keeps its corpus and its findings in build/fuzz."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import atheris


def write_anew(path: Path, data: bytes) -> None:
    path.unlink(missing_ok=True)  # truncating a file would wait for the disk each time
    path.write_bytes(data)


def fuzz(check: Callable[[Path, bytes], None], seeds: Callable[[Path], list[bytes]]) -> None:
    """Both get a scratch file. The command line is libFuzzer's: give it a file to replay that."""
    corpus = Path("build/fuzz", Path(sys.argv[0]).stem)
    corpus.mkdir(parents=True, exist_ok=True)
    scratch = corpus.with_suffix(".scratch")
    for number, seed in enumerate(seeds(scratch)):
        (corpus / f"seed-{number}").write_bytes(seed)
    program, *given = sys.argv
    options = [f"-artifact_prefix={corpus}-", "-print_final_stats=1", "-timeout=60", "-seed=1"]
    replay = any(not argument.startswith("-") for argument in given)
    atheris.Setup(
        [program, *options, *given, *([] if replay else [str(corpus)])], partial(check, scratch)
    )
    atheris.Fuzz()
