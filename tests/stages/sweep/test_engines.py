"""Sweeps of real engines, and of servers that a sweep starts."""

import hashlib
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import psutil
import pytest

from quantledger.errors import BadInput, StageFailed
from quantledger.runners.sweep import host
from quantledger.runners.sweep.embedded import Embedded
from quantledger.runners.sweep.remote import Access, Remote
from quantledger.runners.sweep.streams import Demand
from quantledger.schemas.engine import EngineSettings
from quantledger.stages.sweeping import subjects
from tests import scripted_server
from tests.ascii_model import write_ascii_model
from tests.stock import tool
from tests.sweeping import sweep
from tests.tiny_models import sample_text

SCRIPTED = [sys.executable, scripted_server.__file__, "{port}", "{model}"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_ascii_model(tmp_path_factory.mktemp("sweep") / "model.gguf", add_bos=True)


@pytest.fixture(autouse=True)
def one_thread_and_no_survivors(monkeypatch):
    """Ollama's threads spin, and crawl if they must share a core."""
    monkeypatch.setattr(host.Placement, "choose", lambda *_: host.Placement(1))
    before = psutil.Process().children(recursive=True)
    yield
    assert psutil.Process().children(recursive=True) == before


def engine(api):
    return {"api": api} if api == "embedded" else {"api": api, "argv": [tool(api)]}


def on(model, table, **config):
    return sweep({"model": model}, models=["model"], engines=[table], **config)


def distrust(level):
    """A tiny model can outrun the client."""
    return [*level.why_void, *(flag for flag in level.flags if flag != "client-bound")]


@pytest.mark.parametrize("api", ["embedded", "llama-server", "ollama"])
def test_a_real_engine_gives_sound_levels_and_leaves_the_model_alone(api, model):
    before = model.stat().st_ctime_ns
    found = on(model, engine(api), levels=[1, 3], prompt_tokens=[48, 96])
    (subject,) = found.subjects
    assert subject.bound and subject.version and subject.load_s
    assert len(found.levels) == 4 and model.stat().st_ctime_ns == before
    for level in found.levels:
        assert level.prompts_checked and not distrust(level)
        assert level.ttft_ms_p50 > 0 and level.engine_cpu_s is not None
        assert (level.server_tok_s is None) == (api == "embedded")
        for run in level.runs:
            assert run.tokens == 8 * level.level
            assert run.prompt_tokens / level.level == pytest.approx(level.prompt_tokens, abs=10)


@pytest.mark.parametrize("api", ["embedded", "llama-server", "ollama"])
def test_a_real_engine_chats(api, model):
    (level,) = on(model, engine(api), chat=True).levels
    assert not distrust(level) and not level.prompts_checked


@pytest.mark.parametrize("api", ["embedded", "llama-server"])
def test_a_real_engine_reuses_a_shared_prefix(api, model):
    (level,) = on(model, engine(api), shared_prefix=100).levels
    assert not distrust(level)
    assert all(run.cached_tokens >= 2 * 85 for run in level.runs)


def test_llama_server_counts_for_itself_where_the_embedded_engine_is_absent(model, monkeypatch):
    monkeypatch.setattr(subjects, "_can_count_with", lambda model: False)
    (level,) = on(model, engine("llama-server")).levels
    assert level.prompts_checked and not distrust(level)


def test_a_prompt_that_llama_server_has_no_room_for_is_void(model):
    table = {"api": "llama-server", "argv": [tool("llama-server"), "-c", "512"]}
    (level,) = on(model, table, prompt_tokens=400).levels
    assert "HTTP 400" in level.why_void[0]


def test_llama_server_takes_more_streams_than_it_can_have_slots(model):
    once = {"runs": 1, "warm_up": False, "max_tokens": 2, "prompt_tokens": 32}
    (level,) = on(model, engine("llama-server"), levels=257, **once).levels
    assert not level.void and level.runs[0].tokens == 2 * 257


@contextmanager
def running(argv, ready_path, **env):
    """A real server that the sweep did not start."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {name: str(value).format(port=port) for name, value in env.items()}
    argv = [str(word).format(port=port) for word in argv]
    with (
        subprocess.Popen(argv, env=os.environ | env) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        try:
            while server.poll() is None:
                with suppress(httpx2.ConnectError):
                    if client.get(ready_path).is_success:
                        break
                time.sleep(0.05)
            yield client
        finally:
            server.terminate()


def test_a_llama_server_that_routes_to_models_counts_their_tokens(model):
    argv = [tool("llama-server"), "--models-dir", model.parent, "--port", "{port}", "-t", 1]
    with running([*argv, "--offline"], "/health", HOME=model.parent) as client:
        (level,) = sweep(engines=[{"api": "llama-server", "url": str(client.base_url)}]).levels
    assert level.prompts_checked and not distrust(level)


def test_an_ollama_at_a_url_loads_the_model_before_the_runs_or_says_why_not(model, tmp_path):
    env = {"HOME": tmp_path, "OLLAMA_MODELS": tmp_path, "OLLAMA_NO_CLOUD": 1}
    digest = f"sha256:{hashlib.sha256(model.read_bytes()).hexdigest()}"
    creation = {"model": "tiny", "files": {"m.gguf": digest}, "parameters": {"num_thread": 1}}
    with running([tool("ollama"), "serve"], "/", OLLAMA_HOST="127.0.0.1:{port}", **env) as client:
        client.post(f"/api/blobs/{digest}", content=model.read_bytes()).raise_for_status()
        client.post("/api/create", json=creation | {"stream": False}).raise_for_status()

        def start(name):
            access = Access("ollama", name, "NO_KEY", proxy=False)
            demand = Demand(max_tokens=2, chat=False, context=512, streams=1, threads=1, timeout=60)
            Remote(str(client.base_url), access, demand, None, host.Placement(1)).start()

        with pytest.raises(BadInput, match=r"cannot load the model: .*absent.*not found"):
            start("absent")
        start(None)
        (loaded,) = client.get("/api/ps").json()["models"]
    assert loaded["context_length"] == 512


def test_ollama_with_one_slot_is_seen_to_queue(model):
    table = engine("ollama") | {"env": {"OLLAMA_NUM_PARALLEL": "1"}}
    (level,) = on(model, table, levels=4, prompt_tokens=600, max_tokens=24, runs=3).levels
    assert level.queued or level.overlap is None


def test_sequences_decoded_together_say_what_each_says_alone(model):
    demand = Demand(max_tokens=6, chat=False, context=768, streams=3, threads=1, timeout=60)
    prompts = [sample_text(seed, words) for seed, words in enumerate((120, 5, 60))]
    running = Embedded(model, EngineSettings(), demand)
    running.start()
    together = running.run(prompts).streams
    alone = [running.run([prompt]).streams[0] for prompt in prompts]
    running.stop()
    assert together[0].prompt_tokens > 512, "the longest must take more than one batch"
    assert [each.texts for each in together] == [each.texts for each in alone]
    assert len({tuple(each.texts) for each in together}) > 1
    assert together[0].times[1] == together[1].times[1]


def test_a_cold_run_evicts_the_weights_and_starts_the_engine_anew(model, monkeypatch):
    steps, start = [], Embedded.start
    monkeypatch.setattr(host, "evict", steps.extend)
    monkeypatch.setattr(Embedded, "start", lambda self: steps.append("start") or start(self))
    found = on(model, engine("embedded"), page_cache="cold", runs=3)
    assert steps == [model, "start"] * 3
    assert [run.warm_up for run in found.levels[0].runs] == [False] * 3


@pytest.mark.parametrize(
    ("log", "why"),
    [
        ("load_tensors: loading model\nall slots are idle", []),
        ("load_tensors: offloaded 33/33 layers to GPU", []),
        ("load_tensors: offloaded 0/33 layers to GPU", []),
        ("load_tensors: offloaded 20/33 layers to GPU", ["only 20 of 33 layers were offloaded"]),
        ('ready\nlevel=INFO msg="loading model"', ["the engine loaded a model again"]),
    ],
)
def test_the_log_of_a_started_server_can_void_its_levels(log, why, tmp_path):
    (tmp_path / "model").write_text(log)
    found = on(tmp_path / "model", {"api": "openai", "argv": SCRIPTED}, levels=[1, 2], runs=1)
    assert [level.why_void for level in found.levels] == [why, why]
    assert found.subjects[0].bound


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("raise SystemExit('bad weights')", "(?s)exited with status 1 before.*bad weights"),
        ("import time; time.sleep(60)", "was not ready within"),
    ],
)
def test_a_server_that_never_gets_ready_fails_the_stage(code, message):
    table = {"api": "openai", "argv": [sys.executable, "-c", code, "{port}", "{model}"]}
    with pytest.raises(StageFailed, match=message):
        on(Path(__file__), table, run_timeout=60 if "bad" in code else 0.3)


def test_a_key_that_a_started_server_prints_is_never_shown(monkeypatch, capsys):
    monkeypatch.setenv("QUANTLEDGER_API_KEY", "open-sesame")
    code = "import os; key = os.environ['QUANTLEDGER_API_KEY']; print(key); print('x' * 194 + key)"
    table = {"api": "openai", "argv": [sys.executable, "-c", code, "{port}", "{model}"]}
    with pytest.raises(StageFailed) as failure:
        on(Path(__file__), table)
    for shown in (str(failure.value), capsys.readouterr().err):
        assert shown.count("<key>") == 2 and "open-" not in shown


@pytest.mark.parametrize(
    ("log", "config", "why"),
    [
        ("1: loading model", {"page_cache": "cold"}, []),
        ("1: loading model", {"warm_up": False}, []),
        ("1: loading model\n3: loading model", {}, ["the engine loaded a model again"]),
        (
            "2: loading model",
            {"warm_up": False},
            ["the engine loaded its model during a scored run"],
        ),
    ],
)
def test_a_server_that_loads_lazily_does_so_before_the_runs(log, config, why, tmp_path):
    (tmp_path / "model").write_text(f"ready\n{log}")
    found = on(tmp_path / "model", {"api": "openai", "argv": SCRIPTED}, levels=1, **config)
    assert found.levels[0].why_void == why
