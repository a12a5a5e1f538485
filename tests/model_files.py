"""Splits and relabels models with the tools that users have."""

import subprocess
import sys

from tests import stock


def split(model, prefix, tensors=8, *options):
    """Return the first shard."""
    command = [stock.tool("llama-gguf-split"), "--split-max-tensors", str(tensors), *options]
    subprocess.run([*command, model, prefix], check=True, capture_output=True)
    return min(prefix.parent.glob(f"{prefix.name}-0*.gguf"))


def relabel(model, output, *options):
    command = [sys.executable, "-m", "gguf.scripts.gguf_new_metadata", "--force", *options]
    subprocess.run([*command, model, output], check=True, capture_output=True)
    return output
