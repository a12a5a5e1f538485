"""Whole sweeps of a scripted server. Times are bounded only on the side that load cannot move."""

import itertools
import json
import socket
from functools import partial

import pytest

from quantledger.errors import BadInput
from quantledger.schemas.speed import Speeds
from tests.scripted_server import CUT, Status, ending, event, honest, serving, text
from tests.sweeping import level_of, scripted, sweep
from tests.tiny_models import write_tiny_model


def only_once(odd, at=3):
    """Every stream is honest but one, in the first scored run."""
    numbers = itertools.count()
    return lambda request: odd(request) if next(numbers) == at else honest(request)


def figures_of(level):
    return {name for name in Speeds.model_fields if getattr(level, name) is not None}


def test_an_honest_server_is_measured_and_cannot_seem_faster_than_it_is():
    def slow_start(request):
        yield event(choices=[{"delta": {"role": "assistant"}}])
        yield from honest(request, first=0.06, gap=0.02)

    found, requests = scripted(slow_start)
    (level,) = found.levels
    assert not (level.void or level.thin or level.flags or level.prompts_checked)
    assert level.ttft_ms_p50 >= 60 and 0 < level.total_tok_s <= 16 / 0.2
    assert [(run.warm_up, run.tokens) for run in level.runs] == [(1, 16), (0, 16), (0, 16)]
    assert found.headlines[0].total_tok_s == level.total_tok_s
    assert not found.subjects[0].bound
    assert {request.body["model"] for request in requests} == {"scripted"}
    assert requests[0].prompt[:12] not in found.model_dump_json()


def test_runs_default_to_ten_at_low_levels_and_three_above():
    quick = partial(honest, first=0, gap=0)
    found, _ = scripted(quick, levels=[3, 2], runs=None, warm_up=False)
    assert [(each.level, len(each.runs)) for each in found.levels] == [(2, 10), (3, 3)]


def test_one_run_is_thin_and_makes_no_headline():
    found, _ = scripted(runs=1)
    assert found.levels[0].thin and found.levels[0].ttft_ms_p50 and not found.headlines


def test_150_streams_are_open_at_once():
    def after_all(request):
        while len(server.requests) < 150:
            yield 0.01
        yield from honest(request)

    with serving(after_all) as server:
        engines = [{"api": "openai", "url": server.url}]
        found = sweep(engines=engines, levels=150, runs=1, warm_up=False)
    assert not found.levels[0].void and found.levels[0].runs[0].tokens == 150 * 8


def test_proxy_variables_are_ignored_unless_asked_for(monkeypatch):
    with serving() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert len(scripted()[1]) == 6 and not proxy.requests
        found, direct = scripted(engine={"proxy": True})
        assert len(proxy.requests) == 6 and not direct and not found.levels[0].void


@pytest.mark.parametrize(
    ("odd", "why"),
    [
        (lambda request: Status(500, {"error": "private words"}), "HTTP 500"),
        (lambda request: Status(307, {}), "HTTP 307"),
        (lambda request: [text("a"), 0.01, CUT], "the connection was cut"),
        (lambda request: [text("a"), text("b")], "no final event"),
        (lambda request: [text("a"), event(error="private words")], "error after HTTP 200"),
        (lambda request: [text("a"), b"data: [DONE]\n\n"], "no usage"),
        (lambda request: [ending(request)], "no text"),
        (lambda request: itertools.cycle([b":" * 2**18, 0.001]), "far more than its tokens"),
    ],
)
def test_one_failed_stream_voids_its_run_and_its_level(odd, why):
    found, _ = scripted(only_once(odd))
    (level,) = found.levels
    assert level.void and why in level.why_void[0]
    assert not (figures_of(level) or level.spread or found.headlines)
    assert [run.void for run in level.runs] == [False, True, False]
    assert level.runs[2].readings.ttft_ms_p50 >= 20
    assert "private" not in found.model_dump_json()


def test_a_stalled_stream_ends_its_level_and_not_the_sweep():
    found, _ = scripted(lambda request: [text("a"), 60], levels=[1, 2], run_timeout=1)
    assert [(len(each.runs), each.void) for each in found.levels] == [(1, True), (1, True)]
    assert "in time" in found.levels[0].why_void[0]


def test_a_prompt_count_must_be_the_tokenizers(tmp_path):
    from quantledger.runners.engine import Tokenizer

    model = write_tiny_model(tmp_path / "model.gguf", add_bos=True)
    tokenizer = Tokenizer(model)

    def counting(request, lost):
        return honest(request, prompt_tokens=tokenizer.encode(request.prompt).size + 1 - lost)

    checked = {"tokenizer": "model", "paths": {"model": model}}
    level = level_of(partial(counting, lost=0), **checked)
    assert level.prompts_checked and not level.void
    assert "fewer prompt tokens" in level_of(partial(counting, lost=1), **checked).why_void[0]


def in_pairs(request, pieces, sent="ab"):
    """Four events for eight tokens."""
    listed = {"logprobs": {"tokens": pieces}} if pieces and "logprobs" in request.body else {}
    for _ in range(4):
        yield from (0.005, text(sent, **listed))
    yield ending(request)


@pytest.mark.parametrize(
    ("pieces", "sent", "why", "flags"),
    [
        (["a", "b"], "ab", None, []),
        (["ab", "<|pad|>"], "ab", "generated but never sent", []),
        (["ab", ""], "ab", "generated but never sent", []),
        (["ab"], "ab", "more tokens were counted", []),
        (None, "a", "more tokens were counted", []),
        (None, "ab", None, ["unconfirmed-count"]),
        (["世", "界"], "世界", None, []),
        (["世界"], "世界", None, ["unconfirmed-count"]),
        (["世界", ""], "世界", None, ["unconfirmed-count"]),
    ],
)
def test_a_suspicious_count_is_replayed_once_with_logprobs(pieces, sent, why, flags):
    found, requests = scripted(partial(in_pairs, pieces=pieces, sent=sent))
    (level,) = found.levels
    assert why in level.why_void[0] if why else not level.void
    assert level.flags == flags
    (replay,) = [request for request in requests if "logprobs" in request.body]
    assert replay.prompt in [request.prompt for request in requests[:-1]]


@pytest.mark.parametrize(
    ("usage", "flags"),
    [
        ({"completion_tokens": 5}, ["early-stop"]),
        ({"completion_tokens": 9}, ["overrun"]),
        ({"prompt_tokens_details": {"cached_tokens": 30}}, ["cache-hit"]),
        ({"prompt_tokens_details": {"cached_tokens": 1}}, []),
    ],
)
def test_a_flagged_level_keeps_its_figures_but_makes_no_headline(usage, flags):
    found, _ = scripted(only_once(partial(honest, **usage)))
    assert found.levels[0].flags == flags and found.levels[0].total_tok_s
    assert bool(found.headlines) == (not flags)


def test_a_server_that_queues_streams_shows_in_the_overlap():
    finished = []

    def one_at_a_time(request):
        while server.requests.index(request) > len(finished):
            yield 0.002
        yield from honest(request, gap=0.01)
        finished.append(request)

    with serving(one_at_a_time) as server:
        found = sweep(engines=[{"api": "openai", "url": server.url}], levels=4, warm_up=False)
    assert found.levels[0].queued


def test_engines_get_the_same_new_prompts_and_the_first_is_run_again():
    with serving() as fast, serving(partial(honest, gap=0.01)) as slow:
        engines = [
            {"name": name, "api": "openai", "url": server.url}
            for name, server in (("a", fast), ("b", slow))
        ]
        found = sweep(engines=engines)
    a, again, b = (
        {each.prompt for each in part}
        for part in (fast.requests[:6], fast.requests[6:], slow.requests)
    )
    next_sweep = {each.prompt for each in scripted()[1]}
    assert a == b and len({prompt[:12] for prompt in a | again | next_sweep}) == 18
    assert [(each.subject, each.repeat) for each in found.levels] == [("a", 0), ("b", 0), ("a", 1)]
    change = found.levels[2].total_tok_s / found.levels[0].total_tok_s - 1
    assert found.drift[0].change["total_tok_s"] == pytest.approx(change, rel=1e-3)


def test_a_shared_prefix_is_primed_and_may_be_cached():
    cached = partial(honest, prompt_tokens_details={"cached_tokens": 64})
    found, requests = scripted(cached, shared_prefix=64)
    prefix = requests[0].prompt
    assert len(prefix.split()) == 64 and len(found.levels[0].runs) == 3
    assert all(each.prompt.startswith(prefix) for each in requests)
    assert len({each.prompt for each in requests[2:]}) == 6 and not found.levels[0].flags


def test_chat_mode_uses_the_chat_endpoint():
    found, requests = scripted(chat=True)
    assert found.chat and not found.levels[0].void
    assert {request.path for request in requests} == {"/v1/chat/completions"}


def test_the_api_key_is_sent_and_neither_recorded_nor_logged(monkeypatch, capsys):
    monkeypatch.setenv("QUANTLEDGER_API_KEY", "open-sesame")
    found, requests = scripted(lambda request: Status(403, request.headers["authorization"]))
    assert requests[0].headers["authorization"] == "Bearer open-sesame"
    logged = capsys.readouterr().err
    assert "Bearer <key>" in logged and "sesame" not in logged + json.dumps(found.model_dump())


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (Status(401, {}), "wants a valid API key in QUANTLEDGER_API_KEY"),
        ({"data": [{"id": "one"}, {"id": "two"}]}, "Choose one .* one, two"),
    ],
)
def test_a_server_that_needs_more_is_refused_before_any_run(answer, message):
    with pytest.raises(BadInput, match=message):
        scripted(documents={"/v1/models": answer})


def test_a_url_where_nothing_listens_is_refused():
    with socket.socket() as reserved, pytest.raises(BadInput, match="cannot be reached"):
        reserved.bind(("127.0.0.1", 0))
        sweep(engines=[{"api": "openai", "url": f"127.0.0.1:{reserved.getsockname()[1]}"}])


def test_a_shared_prefix_that_was_not_primed_voids_its_level():
    level = level_of(only_once(lambda request: Status(500, {}), at=0), shared_prefix=64)
    assert level.why_void == ["the shared prefix failed: HTTP 500"] and not figures_of(level)


def test_cutting_an_answer_short_leaves_no_part_of_the_key(monkeypatch, capsys):
    monkeypatch.setenv("QUANTLEDGER_API_KEY", "open-sesame")
    scripted(lambda request: Status(403, b"open-sesame" + b"x" * 494))
    logged = capsys.readouterr().err
    assert "<key>xxx" in logged and "sesame" not in logged


@pytest.mark.parametrize("api", ["openai", "ollama"])
def test_a_complete_stream_that_is_left_open_has_ended(api):
    def left_open(request):
        if api == "openai":
            yield from (text('"done":true\ndata: [DONE]\n\n'), 0.6)
            yield from honest(request)
        else:
            yield b'{"response":" word"}\n' * 8
            yield from (b'{"done":true,"eval_count":8,', 0.6, b'"prompt_eval_count":48}\n')
        yield 600

    level = level_of(left_open, engine={"api": api}, runs=1, warm_up=False, run_timeout=20)
    assert not level.void and level.runs[0].tokens == 16


def test_an_answer_that_cannot_be_decoded_is_one_clear_error():
    with pytest.raises(BadInput, match="cannot be reached"):
        scripted(documents={"/v1/models": Status(200, {}, b"Content-Encoding: gzip")})


def test_a_buffered_level_is_flagged_and_makes_no_headline():
    found, _ = scripted(lambda request: [0.3, text(" word") * 8 + ending(request)])
    assert found.levels[0].flags == ["buffered"] and not found.headlines
