"""Runs the user's own convert_hf_to_gguf.py."""

import os
import subprocess
import sys
from pathlib import Path

from quantledger.errors import BadInput, StageFailed
from quantledger.formats.gguf_header import read_header
from quantledger.formats.hub_folder import HubFolder

SCRIPT = "convert_hf_to_gguf.py"


def script_in(converter: Path) -> Path:
    script = converter / SCRIPT if converter.is_dir() else converter
    if not script.is_file():
        raise BadInput(f"{converter} is neither {SCRIPT} nor a llama.cpp folder that holds it")
    return script


def run_converter(
    python: str, converter: Path, folder: HubFolder, type_name: str, output: Path, scratch: Path
) -> None:
    # The script sees only the files that were hashed, in a folder whose name is always the same,
    # because it writes that name into the model.
    view = scratch.absolute() / "model"
    for name in folder.names:
        (view / name).parent.mkdir(parents=True, exist_ok=True)
        (view / name).symlink_to(folder.file(name).absolute())
    script = script_in(converter).absolute()
    # -B: bytecode written beside the script would change a recorded input.
    argv = [python, "-B", str(script), str(view), "--outfile", str(output.absolute())]
    try:
        child = subprocess.Popen(
            [*argv, "--outtype", type_name.lower()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
        )
    except OSError as error:
        raise BadInput(f"the converter's Python, {python}, cannot run: {error.strerror}") from None
    last_line = "it printed nothing"
    with child:
        for line in child.stdout or ():
            sys.stderr.write(line)
            last_line = line.strip() or last_line
    if child.returncode:
        raise StageFailed(f"{script.name} ended with status {child.returncode}: {last_line}")
    try:
        read_header(output)
    except BadInput as error:
        raise StageFailed(f"{script.name} reported success, but {error}") from None
