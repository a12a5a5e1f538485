"""The command, a sweep in a plan, and what gates and reports make of its record."""

from functools import partial
from pathlib import Path
from typing import get_args

import pytest
from pydantic import ValidationError

from quantledger.gates import speed as gate
from quantledger.gates.audit import NoEvidence
from quantledger.ledger.cache import Cache
from quantledger.pipeline.loading import load_plan
from quantledger.pipeline.machine import Machine
from quantledger.pipeline.runner import Run
from quantledger.pipeline.workspace import Workspace
from quantledger.reports import speed as report
from quantledger.schemas.speed import Flag
from quantledger.stages.sweep import Sweep
from quantledger.stages.sweeping.engines import EngineTable
from tests.cli_runner import Project
from tests.scripted_server import Status, honest, serving
from tests.sweeping import sweep
from tests.tiny_models import write_tiny_model

SHORT = ("--levels", "1,2", "--runs", 2, "--max-tokens", 8)
PLAN = """
[inputs]
one = "one.gguf"
two = "two.gguf"

[engines.here]

[engines.there]
api = "openai"
url = "{url}"

[stages.speed]
kind = "sweep"
models = ["one", "two"]
engines = ["here", "there"]
levels = 2
runs = 2
max_tokens = 4
prompt_tokens = 32
"""


def test_the_command_always_measures_anew(tmp_path):
    with serving(partial(honest, gap=0.04)) as server:  # or a delay could merge all the reads
        command = partial(Project(tmp_path), "sweep", "--url", f"{server.url}/v1/", *SHORT)
        first, again = command("--json").json, command()
    assert [(each["level"], each["void"]) for each in first["levels"]] == [(1, False), (2, False)]
    assert all(each["ttft_ms_p50"] >= 20 and each["decode_tok_s_p50"] for each in first["levels"])
    assert len({request.prompt for request in server.requests}) == 18
    assert "openai (unbound)" in again.out and "Prompt counts are unchecked" in again.out


def test_a_void_level_exits_1_and_shows_its_runs_but_no_figure(tmp_path):
    def fails_once(request):
        return Status(500, "no room") if len(server.requests) == 2 else honest(request)

    project = Project(tmp_path)
    with serving(fails_once) as server:
        shown = project("sweep", "--url", server.url, *SHORT, status=1)
        server.requests.clear()
        void, sound = project("sweep", "--url", server.url, *SHORT, "--json", status=1).json[
            "levels"
        ]
    assert (void["void"], void["ttft_ms_p50"], void["decode_tok_s_p50"]) == (True, None, None)
    assert not sound["void"]
    assert shown.out.splitlines()[1].split()[4:11] == [*"------", "void:"]
    assert "(ended) void ended" in shown.out
    assert "no room" in project.read(shown.err.split()[-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give either MODEL"),
        (["model.gguf", "--url", "127.0.0.1:1"], "Give either MODEL"),
        (["model.gguf", "--levels", "1,two"], "--levels takes whole numbers"),
        (["model.gguf", "--levels", "0"], "from 1 to 256"),
        (["model.gguf", "--api", "vllm"], "'llama-server', 'ollama' or 'openai'"),
        (["model.gguf", "--api", "openai"], "give a `url`, or an `argv`"),
        (["model.gguf", "--api", "ollama"], "ollama is not installed"),
        (["missing.gguf"], "missing.gguf does not exist"),
        (["model.gguf"], "model.gguf is not a GGUF"),
    ],
)
def test_bad_usage_gets_one_message(arguments, message, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    project = Project(tmp_path)
    project.write("model.gguf", "Not a model, but long enough to hold a header.")
    assert message in project("sweep", *arguments, status=2).err


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"api": "openai", "url": "http://me:secret@127.0.0.1"}, "takes no password"),
        ({"api": "openai", "url": "ftp://127.0.0.1"}, "give an http or https URL"),
        ({"api": "openai", "argv": ["serve", "{port}"]}, "holds {model} and {port}"),
        ({"api": "ollama", "gpu_layers": 3}, "`gpu_layers` does not apply"),
        ({"url": "127.0.0.1"}, "`url` does not apply to the embedded engine"),
    ],
)
def test_an_engine_table_that_makes_no_sense_is_refused(table, message):
    with pytest.raises(ValidationError, match=message):
        Sweep(models=["model"], engines=[table])


@pytest.mark.parametrize(
    "typed", [" host:80/", "http://host:80/v1/chat/completions", "host:80/api"]
)
def test_a_url_may_be_typed_as_it_was_copied(typed):
    assert EngineTable(api="OpenAI", url=typed).url == "http://host:80"


def test_a_plan_reuses_a_sweep_and_only_started_engines_are_bound(tmp_path):
    def run():
        with Workspace.open(None, tmp_path, create=True) as workspace:
            done = Run(load_plan(tmp_path / "audit.toml"), workspace)
            return done.go().audit(), done.actions["speed"]

    for seed, name in enumerate(("one", "two")):
        write_tiny_model(tmp_path / f"{name}.gguf", seed=seed)
    with serving() as server:
        Project(tmp_path).plan(PLAN.format(url=server.url))
        (audit, first), (_, second) = run(), run()
    assert (first, second) == ("ran", "reused")
    step, record = audit.steps["speed"], audit.fresh_record("speed")
    assert record.environment.identity.hardware and record.environment.identity.engine
    (fault,) = gate.binding_faults(step, record)
    assert '"there" at a URL, so it is unbound' in fault
    swapped = record.model_copy(update={"inputs": {"models[0]": record.inputs["models[0]"]}})
    assert '"two@here" on other bytes' in next(gate.binding_faults(step, swapped))

    ((name, tables, notes),) = report.tables(audit)
    subjects = ["one@here", "two@here", "there (unbound)", "one@here, again"]
    assert (name, [row[0] for row in tables[0].rows]) == ("speed", subjects)
    assert "Drift is not corrected for" in notes
    read = partial(gate.readings, record.metrics, "total_tok_s", stage="speed")
    assert [len(read(candidate=each)) for each in ("two", "one@here", "here")] == [1, 2, 3]


@pytest.fixture(scope="module")
def compared():
    with serving() as server:
        engines = [{"name": name, "api": "openai", "url": server.url} for name in "ab"]
        return sweep(engines=engines, levels=[1, 2])


def test_a_gate_reads_figures_spreads_and_unsigned_drift(compared):
    metrics = compared.model_dump(mode="json")
    metrics["drift"][1]["change"]["total_tok_s"] = -0.25
    read = partial(gate.readings, metrics, stage="speed", level=2)
    level = compared.levels[3]
    ((description, value),) = read("ttft_ms_p50", candidate="b")
    assert value == level.ttft_ms_p50 and 'speed.ttft_ms_p50 of "b" at level 2' in description
    assert read("spread.total_tok_s", candidate="b")[0][1] == level.spread["total_tok_s"]
    assert [value for _, value in read("drift")] == [0.25]


@pytest.mark.parametrize(
    ("change", "path", "chosen", "message"),
    [
        ({"void": True, "why_void": ["cut"]}, "total_tok_s", {}, "is void: cut"),
        ({"void": True}, "drift", {}, "is void"),
        ({"thin": True}, "total_tok_s", {}, "is thin"),
        ({"flags": ["cache-hit"]}, "ttft_ms_p50", {}, "is flagged: cache-hit"),
        ({"overlap": 0.5}, "decode_tok_s_sum", {}, "queued"),
        ({}, "server_tok_s", {}, "was not measured"),
        ({}, "total_toks", {}, 'Did you mean "total_tok_s"'),
        ({}, "levels.0.runs.1.readings.total_tok_s", {}, "has no figure"),
        ({}, "total_tok_s", {"level": 8}, "nothing at level 8"),
        ({}, "total_tok_s", {"candidate": "c"}, 'no candidate "c"'),
        ({}, "drift", {"candidate": "b"}, "no drift here"),
    ],
)
def test_a_gate_gets_no_figure_from_a_doubtful_level(compared, change, path, chosen, message):
    metrics = compared.model_dump(mode="json")
    metrics["levels"][1] |= change
    with pytest.raises(NoEvidence, match=message):
        gate.readings(metrics, path, stage="speed", **chosen)


@pytest.mark.parametrize("flag", get_args(Flag))
def test_every_flag_is_explained_in_the_report_and_the_manual(compared, flag):
    flagged = compared.levels[0].model_copy(update={"flags": [flag]})
    notes = report._notes(compared.model_copy(update={"levels": [flagged]}))
    assert any(note.startswith(f"{flag}: ") for note in notes)
    assert f"`{flag}`" in (Path(__file__).parents[3] / "docs/sweeps.md").read_text()


def test_a_variable_that_the_library_reads_is_part_of_a_servers_identity(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_GRAPH_REUSE_DISABLE", "1")
    stage = Sweep(models=["model"], engines=[{"api": "llama-server", "argv": ["./server"]}])
    identity = Machine(tmp_path, Cache(None)).identity(stage)
    assert identity.variables["LLAMA_GRAPH_REUSE_DISABLE"] == "1"
