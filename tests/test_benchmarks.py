"""The benchmarks are too slow for the suite. This keeps their plan and their coverage in step."""

import contextlib
import runpy

import typer

from benchmarks import commands, page
from quantledger.cli.app import app
from quantledger.pipeline.loading import load_plan


def test_each_stage_names_a_benchmark_that_imports():
    plan = load_plan(page.ROOT / "benchmarks/bench.toml")
    stages = [stage for stage in plan.stages.values() if stage.kind == "function"]
    assert stages
    for stage in stages:
        assert callable(runpy.run_path(str(plan.root / stage.file))[stage.name])


def test_every_command_is_timed_but_the_demo(tmp_path):
    lines = []
    for session in commands.SESSIONS:
        (folder := tmp_path / session.__name__).mkdir()
        with contextlib.chdir(folder):
            lines += [f"{case.line} " for _, case in session(1)]
    names = [
        f"{name} {inner}".strip()
        for name, command in typer.main.get_command(app).commands.items()
        for inner in getattr(command, "commands", [""])
    ]
    untimed = [name for name in names if not any(line.startswith(f"{name} ") for line in lines)]
    assert untimed == ["demo"]


def test_a_missed_target_is_marked_and_listed():
    target = page.Targets()
    assert target("Quick", 1.3, "at most", 1.3, "x") == "at most 1.3x"
    assert target("Slow", 1.31, "at most", 1.3, "x") == "at most 1.3x: **missed**"
    assert "missed" in target("Void", float("nan"), "at least", 10)
    assert [miss.partition(":")[0] for miss in target.missed] == ["Slow", "Void"]
