"""What the manual shows really works: its commands run, its plans load, and its code runs."""

import os
import re
import shutil
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from quantledger.formats.ggml_types import type_id
from quantledger.gates.audit import Audit
from quantledger.kernels import packing, solver
from quantledger.kernels.grids import Grid
from quantledger.pipeline.loading import load_plan
from quantledger.pipeline.resolve import resolve
from quantledger.pipeline.verify import sound_receipt
from quantledger.runners.engine import dequantize
from tests import stock
from tests.ascii_model import write_ascii_model
from tests.cli_runner import Project, parse
from tests.doc_pages import PAGES, ROOT, blocks, command_lines
from tests.fake_hub import serving
from tests.model_files import relabel
from tests.tiny_checkpoints import write_checkpoint
from tests.tiny_models import sample_text, write_tiny_model

ONLY_PARSED = {
    "demo": "downloads a real model, and takes minutes; tests/test_real_model.py is a short form",
    "--url": "needs a server of the reader's",
    "--cluster": "needs the reader's machines",
}
SERVERS = ("llama-server", "ollama")
COPIES = {
    "reference.gguf": ["f16.gguf"],
    "out/q4.gguf": ["q4.gguf", "keep16.gguf", "keep28.gguf"],
    "out/healed.gguf": ["healed.gguf"],
    "out/audit.receipt.json": ["before.json", "after.json"],
    "heldout/first.txt": ["heldout.txt", "test.txt"],
    "calibration.txt": ["valid.txt"],
}
MADE_BY_THE_PAGE = {"README.md": ["audit.toml"], "receipts.md": ["me.key", "me.pub"]}
MARKED = "It is <!-- quantledger quality.healed.mean_kld --><!-- /quantledger -->.\n"


@pytest.fixture(scope="module")
def stocked(finished, tmp_path_factory):
    """A finished audit of a tiny model, and every other file that the pages take for granted."""
    project = Project(tmp_path_factory.mktemp("stocked"))
    shutil.copytree(finished.root, project.root, dirs_exist_ok=True)
    for source, names in COPIES.items():
        for name in names:
            shutil.copy(project / source, project / name)
    project("quantize", "f16.gguf", "--type", "Q8_0", "-o", "q8.gguf")
    project("keygen", "me")
    project("receipt", "-o", "receipt.json", "--sign", "me.key")
    relabel(project / "q8.gguf", project / "relabelled.gguf", "--general-name", "mine")
    write_ascii_model(project / "model.gguf")
    for name in ("moe.gguf", "granite-f16.gguf"):
        write_tiny_model(project / name, "granitemoe", experts=32)
    write_checkpoint(project / "checkpoint")
    for seed, name in enumerate(["prose.txt", "code.txt"], 20):
        project.write(name, sample_text(seed, 400))
    project.write("prompt.txt", "Hello.\n")
    project.write("README.md", MARKED)
    for seed, name in enumerate(["candidate.npy", "reference.npy"]):
        np.save(project / name, np.random.default_rng(seed).normal(size=(4, 16)))
    return project


@pytest.mark.parametrize("page", list(filter(command_lines, PAGES)), ids=lambda page: page.name)
def test_a_pages_commands_run_in_order(page, stocked, project, tmp_path, monkeypatch):
    shutil.copytree(stocked.root, project.root, dirs_exist_ok=True)
    for name in MADE_BY_THE_PAGE.get(page.name, ()):
        (project / name).unlink()
    for line in command_lines(page):
        parse(line.arguments)
        if ONLY_PARSED.keys() & line.arguments:
            continue
        for server in set(SERVERS).intersection(line.arguments):
            monkeypatch.setenv("PATH", str(Path(stock.tool(server)).parent), prepend=os.pathsep)
        if any("hf://" in argument for argument in line.arguments):
            with serving(tmp_path / "cache") as hub:
                hub.files["q8.gguf"] = (project / "q8.gguf").read_bytes()
                project.apart(*line.arguments, status=line.status, env=hub.env)
        else:
            project(*line.arguments, status=line.status)


def test_few_commands_are_only_parsed():
    lines = [line.arguments for page in PAGES for line in command_lines(page)]
    assert sum(bool(ONLY_PARSED.keys() & line) for line in lines) <= len(lines) // 8


TAKEN_FOR_GRANTED = (
    *("base", "reference", "f16", "q4", "q8", "healed"),
    *("calibration", "heldout", "prose", "code", "prompt", "teacher-shards"),
)
SOME_ENGINE = {"argv": ["engine", "{model}", "{tokens}", "{logits}"]}
SOME_STAGE = {"kind": "kld", "reference": "f16", "candidates": "q4", "text": "heldout"}


def whole_plan(shown):
    """A block may show only some stages, only an engine, or only some keys of one stage."""
    if shown.keys() == {"engines"}:
        shown |= {"stages": {name: SOME_STAGE | {"engine": name} for name in shown["engines"]}}
    elif "stages" not in shown:
        stage = SOME_STAGE | {"engine": "mine"} | shown
        shown = {"stages": {"shown": stage}}
    missing = {name: f"{name}.in" for name in TAKEN_FOR_GRANTED if name not in shown["stages"]}
    return (
        {"engines": {"mine": SOME_ENGINE}} | shown | {"inputs": missing | shown.get("inputs", {})}
    )


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=f"{page.name}-{index}")
        for page in PAGES
        for index, text in enumerate(blocks(page, "toml"))
    ],
)
def test_a_plan_loads(text, request, project):
    project.write("data/wiki.txt", "")
    shown = tomllib.loads(text)
    if "extends" in shown:
        request.getfixturevalue("audited")("freeze")
        assert load_plan(project.write("arm.toml", text)).protocol.arm
    else:
        assert resolve(whole_plan(shown), project.root).protocol.steps


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    listed = readme.read_text().partition("## Manual")[2]
    assert [page.name for page in others if f"{page.name})" not in listed] == []


def contributing_sample(marker, **names):
    (sample,) = [text for text in blocks(PAGES[1], "python") if marker in text]
    exec(sample, names)
    return sample, SimpleNamespace(**names)


def test_the_sample_stage_runs_in_a_plan(project):
    project.write("site/head.py", contributing_sample("(Stage)")[0])
    project.write("site/head-1.dist-info/METADATA", "Name: head\nVersion: 1\n")
    project.write(
        "site/head-1.dist-info/entry_points.txt", "[quantledger.stages]\nhead = head:KIND"
    )
    project.write("words.txt", "one two three")
    project.plan('inputs.w = "words.txt"\nstages.first = { kind = "head", text = "w", size = 3 }')
    project.apart("run", env={"PYTHONPATH": str(project / "site")})
    assert project.read("out/first.txt") == "one"


def test_the_sample_gate_judges_a_receipt():
    _, sample = contributing_sample("(Overridable)")
    audit = Audit.of_receipt(sound_receipt(ROOT / "receipts/demo.receipt.json").predicate)
    size = audit.artifacts["healed"].size
    roomy, tight = (sample.FitsGate(kind="fits", max_bytes=most) for most in (size, size - 1))
    assert sample.fits(audit, roomy).faults == []
    assert sample.fits(audit, tight).faults != []


def test_ggml_reads_what_the_solver_makes_of_the_sample_type():
    _, sample = contributing_sample("Grid(", **vars(packing), Grid=Grid)
    weights = np.random.default_rng(0).normal(size=(8, 256)).astype(np.float32)
    hessian = solver.Hessian(np.eye(256, dtype=np.float32), 256)
    with solver.Solver("full", 1) as solving:
        packed, _ = solving.solve(solver.Problem(hessian, weights, 0 * weights), sample.TQ2_0)
    # The best three levels leave 19% of a normal distribution's variance.
    assert np.mean((dequantize(type_id("TQ2_0"), packed) - weights) ** 2) < 0.25
