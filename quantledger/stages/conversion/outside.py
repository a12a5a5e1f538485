"""Runs the user's own convert_hf_to_gguf.py."""

from pathlib import Path

from quantledger.errors import BadInput, StageFailed
from quantledger.formats.gguf_header import read_header
from quantledger.formats.hub_folder import HubFolder
from quantledger.schemas.program import Program
from quantledger.stages.outside.running import run_program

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
    program = Program(argv=[python, "-B", str(script)], env={"HF_HUB_OFFLINE": "1"})
    run_program(program, [view, "--outfile", output.absolute(), "--outtype", type_name.lower()])
    try:
        read_header(output)
    except BadInput as error:
        raise StageFailed(f"{script.name} reported success, but {error}") from None
