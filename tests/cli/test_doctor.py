import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from quantledger.runners.engine import describe
from tests.doc_pages import ROOT


def conditions(result):
    return {each["name"]: each for each in result.json["conditions"]}


def test_it_shows_the_engine_and_a_fix_for_each_missing_tool(project, monkeypatch):
    project.write("bin/ollama", "").chmod(0o755)
    monkeypatch.setenv("PATH", str(project / "bin"))
    found = conditions(project("doctor", "--json"))
    assert describe().version in found["engine"]["found"]
    assert describe().backend in found["back end"]["found"]
    assert (found["ollama"]["state"], found["llama-server"]["state"]) == ("ok", "lacking")
    assert all(bool(each["fix"]) == (each["state"] != "ok") for each in found.values())
    assert list(project.root.iterdir()) == [project / "bin"]


def test_an_engine_that_does_not_start_is_broken(project, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(project.root))
    shown = project("doctor", status=1).out
    assert "The engine does not start" in shown
    assert "--force-reinstall" in shown


def test_a_cache_that_cannot_be_written_is_broken(project):
    env = {"HF_HUB_CACHE": str(project.write("a-file", "") / "hub")}
    found = conditions(project.apart("doctor", "--json", status=1, env=env))
    assert [name for name, each in found.items() if each["state"] == "broken"] == ["hub cache"]


def test_it_works_without_the_engine_and_the_extras(project, tmp_path):
    (site := tmp_path / "site").mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith(("llama_cpp", "distributed")):
            (site / package.name).symlink_to(package)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(site)])}
    argv = [sys.executable, "-S", "-m", "quantledger", "doctor"]
    ran = subprocess.run(argv, cwd=project.root, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert "install 'quantledger[engine]'" in ran.stdout
    assert "install 'quantledger[cluster]'" in ran.stdout
    assert "back end" not in ran.stdout
