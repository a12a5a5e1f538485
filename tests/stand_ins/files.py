"""Model files in the shapes that outside engines take, and launchers for the stand-ins."""

import json
import shlex
import sys
from pathlib import Path

from quantledger.formats.gguf_layout import lay_out


def write_gguf(path, metadata, tensors):
    """`metadata` is encoded, and `tensors` lie in other files."""
    layout = lay_out(metadata, tensors := list(tensors))
    data = bytearray(layout.header.ljust(layout.size, b"\0"))
    for tensor, offset in zip(tensors, layout.offsets, strict=True):
        with tensor.path.open("rb") as source:
            source.seek(tensor.offset)
            data[offset : offset + tensor.size] = source.read(tensor.size)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def install(path, module):
    """With its own PYTHONPATH, so it has the engine even where a test hides that."""
    root = shlex.quote(str(Path(__file__).parents[2]))
    python = shlex.quote(sys.executable)
    return write_script(path, f'PYTHONPATH={root} exec {python} -m tests.stand_ins.{module} "$@"')


def write_manifest(folder, windows, n_prompt):
    folder.mkdir(parents=True, exist_ok=True)
    entries = []
    for number, tokens in enumerate(windows):
        (folder / f"w{number}.txt").write_text(" ".join(map(str, tokens)))
        entries.append(
            {"name": f"w{number}", "n_prompt": n_prompt, "n_gen": len(tokens) - n_prompt}
        )
    (folder / "manifest.json").write_text(json.dumps(entries))
    return folder
