"""Times `convert` on real models and compares its output with llama.cpp's own converter's.

    python -m benchmarks.convert DIGESTS.json [--keep FOLDER]

DIGESTS.json maps a hub id to its `revision`, its `metadata` and its `tensors`. A tensor is
"TYPE SHAPE SHA256", and a long metadata value is its `length` and `sha256_of_json_dumps`.
The exit status is 1 if anything differs.
"""

import argparse
import hashlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.harness import seconds_of
from quantledger.formats.ggml_types import type_name
from quantledger.formats.gguf_data import tensor_bytes
from quantledger.formats.gguf_header import read_header
from quantledger.stages.base import Job
from quantledger.stages.convert import Convert

FILES = ["*.json", "*.safetensors", "*.jinja", "tokenizer.model", "merges.txt"]


def summarized(value, expected):
    if not isinstance(expected, dict):
        return value
    digest = hashlib.sha256(json.dumps(value).encode()).hexdigest()
    return {"length": len(value), "sha256_of_json_dumps": digest}


def differences(path, expected):
    header = read_header(path)
    found = {
        "metadata": {
            key: summarized(value, expected["metadata"].get(key))
            for key, value in header.metadata.items()
        },
        "tensors": {
            name: f"{type_name(info.type_id)} {'x'.join(map(str, info.shape))} "
            + hashlib.sha256(tensor_bytes(info)).hexdigest()
            for name, info in header.tensors.items()
        },
    }
    return [
        f"{key}: {ours.get(key)!r:.200} where llama.cpp has {expected[part].get(key)!r}"
        for part, ours in found.items()
        for key in sorted(ours.keys() | expected[part].keys())
        if repr(ours.get(key)) != repr(expected[part].get(key))
    ]


def measure(model, expected, output, scratch):
    source = Path(snapshot_download(model, revision=expected["revision"], allow_patterns=FILES))
    job = Job({"source": source}, {}, output, scratch, os.cpu_count())
    converting = seconds_of(Convert(source="source").run, job)
    copying = seconds_of(shutil.copyfile, output, scratch / "copy")
    (scratch / "copy").unlink()
    wrong = differences(output, expected)
    print(
        f"{model}: {output.stat().st_size / 1e6:,.0f} MB in {converting:.2f} s "
        f"(a plain copy takes {copying:.2f} s); {len(expected['tensors'])} tensors and "
        f"{len(expected['metadata'])} keys compared, {len(wrong)} differ",
        *wrong,
        sep="\n  ",
    )
    return not wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("digests", type=Path)
    parser.add_argument("--keep", type=Path, help="leave the converted models in this folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        outputs = arguments.keep or scratch
        outputs.mkdir(parents=True, exist_ok=True)
        equal = [
            measure(model, expected, outputs / f"{Path(model).name}-f16.gguf", scratch)
            for model, expected in json.loads(arguments.digests.read_bytes()).items()
        ]
    return 0 if equal and all(equal) else 1


if __name__ == "__main__":
    sys.exit(main())
