"""Writes the plans that `init` and `demo` start from."""

import json
import os
from importlib.resources import files as package_files
from pathlib import Path
from string import Template

from quantledger.errors import BadInput
from quantledger.formats import files
from quantledger.formats.gguf_header import read_header
from quantledger.pipeline import hub

DEMO_MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"

_CONVERT = '\n[stages.reference]\nkind = "convert"\nsource = "base"\n'
_HALF = "max_ratio = 0.5               # at most half of the baseline's divergence"


def write_demo_plan(path: Path) -> None:
    """A plan that is already there is the user's, and is run as it stands."""
    if not path.exists():
        files.write(path, _plan(DEMO_MODEL, convert=True, text_kind="demo-text", ratio=_HALF))


def write_starter_plan(path: Path, model: str) -> None:
    if files.exists(path):
        raise BadInput(f"{path} already exists. Move it, or choose another name with -o.")
    model = hub.model_address(model)
    convert = not model.lower().endswith(".gguf")
    if model.startswith(hub.SCHEME):
        hub.Address.parse(model)
    else:
        if not (convert := Path(model).is_dir()):
            read_header(Path(model))
        model = model if Path(model).is_absolute() else os.path.relpath(model, path.parent)
    files.write(path, _plan(model, convert, text_kind="sample-text", ratio=f"# {_HALF}"))


def _plan(model: str, convert: bool, text_kind: str, ratio: str) -> bytes:
    template = package_files(__package__).joinpath("plans/starter.toml").read_text("utf-8")
    # A JSON string is a TOML string too.
    inputs = f"{'base' if convert else 'reference'} = {json.dumps(model, ensure_ascii=False)}"
    fields = {"inputs": inputs, "convert": _CONVERT if convert else ""}
    return Template(template).substitute(fields, text_kind=text_kind, ratio=ratio).encode()
