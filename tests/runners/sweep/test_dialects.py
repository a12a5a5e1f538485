"""Odd stream shapes, read from captures whose times are given."""

import itertools
import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantledger.runners.sweep.client import Capture
from quantledger.runners.sweep.dialects import Ollama, OpenAi, parse
from quantledger.runners.sweep.streams import Demand
from tests.scripted_server import DONE, ending, event, text

DEMAND = Demand(max_tokens=2, chat=False, context=256, streams=1, threads=1, timeout=1)
END = ending(SimpleNamespace(prompt="one two three", tokens=2))
AWKWARD = ["日本\u2028語", "\u0085é\u2029"]


def read(*reads, dialect=OpenAi):
    """The first read arrives at 1 s, the second at 2 s, and so on."""
    ends = list(itertools.accumulate(map(len, reads)))
    capture = Capture(200, b"".join(reads), list(range(1, len(reads) + 1)), ends)
    return parse(dialect(DEMAND, "model"), capture)


def line(**fields):
    return json.dumps(fields, ensure_ascii=False).encode() + b"\n"


@pytest.mark.parametrize(
    "opening",
    [
        event(choices=[{"delta": {"role": "assistant", "content": None}}]),
        event(choices=[{"delta": {"role": "assistant", "content": ""}}]),
        text(""),
        b": keep-alive\n\n",
    ],
)
def test_an_event_without_text_is_not_the_first_token(opening):
    stream = read(opening, text("a"), text("b"), END)
    assert (stream.fault, stream.times, stream.tokens) == (None, [2, 3], 2)


@pytest.mark.parametrize(
    "keys", [["reasoning"], ["reasoning_content"], ["reasoning", "reasoning_content"]]
)
def test_reasoning_counts_as_text_once(keys):
    thought = event(choices=[{"delta": dict.fromkeys(keys, "hm")}])
    stream = read(thought, text("b", chat=True), END)
    assert (stream.texts, stream.times) == (["hm", "b"], [1, 2])


@given(
    cuts=st.sets(st.integers(1, 600), max_size=200),
    newline=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    field=st.sampled_from([b"data: ", b"data:", b": ping\n\ndata: "]),
)
def test_framing_and_split_characters_change_nothing(cuts, newline, field):
    body = (b"".join(map(text, AWKWARD)) + END).replace(b"data: ", field).replace(b"\n", newline)
    edges = [0, *sorted(cuts), None]
    stream = read(*(body[start:end] for start, end in itertools.pairwise(edges)))
    assert (stream.fault, stream.texts, stream.tokens, stream.prompt_tokens) == (
        None,
        AWKWARD,
        2,
        3,
    )


def test_an_event_is_timed_by_the_read_that_completes_it():
    first = text("é")
    middle = first.index("é".encode()) + 1
    assert read(first[:middle], first[middle:], text("b") + END).times == [2, 3]


@pytest.mark.parametrize(
    ("rest", "fault"),
    [
        (event(choices=[{"finish_reason": "length"}]) + DONE, "no usage"),
        (event(usage={"prompt_tokens": 3, "completion_tokens": 0}) + DONE, "no usage"),
        (event(error={"message": "out of memory"}) + END, "error after HTTP 200"),
        (event(object="error", message="no") + END, "error after HTTP 200"),
        (b"event: error\ndata: {}\n\n" + END, "error after HTTP 200"),
        (event(choices=[{"finish_reason": "abort"}]) + END, "error after HTTP 200"),
        (event(usage={"prompt_tokens": 3, "completion_tokens": 2}), "no final event"),
        (b"data: {not json\n\n" + END, "malformed"),
        (event(choices="many") + END, "malformed"),
    ],
)
def test_a_stream_that_does_not_end_well_fails(rest, fault):
    assert fault in read(text("a"), text("b"), rest).fault


def test_llama_servers_usage_shares_an_event_with_choices_and_cache_n_is_the_hit_count():
    last = event(
        choices=[{"text": "b", "finish_reason": "length"}],
        usage={"prompt_tokens": 4, "completion_tokens": 2},
        timings={"cache_n": 6, "prompt_n": 4, "predicted_per_second": 50.0},
        tokens_cached=11,
    )
    stream = read(text("a"), last, DONE)
    assert (stream.texts, stream.prompt_tokens, stream.cached_tokens) == (["a", "b"], 10, 6)
    assert stream.server_rate == 50


def test_ollama_lines_may_be_split_anywhere():
    final = line(done=True, eval_count=2, prompt_eval_count=3, eval_duration=4 * 10**7)
    body = line(thinking=AWKWARD[0]) + b"\r\n" + line(response=AWKWARD[1]) + final.rstrip()
    stream = read(*(body[at : at + 1] for at in range(len(body))), dialect=Ollama)
    assert (stream.fault, stream.texts, stream.server_rate) == (None, AWKWARD, 50)


@pytest.mark.parametrize(
    ("rest", "fault"),
    [
        (line(response="b"), "no final event"),
        (line(error="the runner died"), "error after HTTP 200"),
        (line(done=True), "no usage"),
        (line(response=" b") * 31, "kept repeating"),
        (line(response=" b") * 31 + line(error="prediction aborted"), "kept repeating"),
        ((line(response="b") + line(response="c")) * 20, "no final event"),
    ],
)
def test_an_ollama_stream_that_does_not_end_well_fails(rest, fault):
    assert fault in read(line(response="a"), rest, dialect=Ollama).fault


def test_requests_are_greedy_raw_and_unseeded():
    body = OpenAi(DEMAND, None).body("hello", logprobs=False)
    assert (body["temperature"], body["stream_options"]) == (0, {"include_usage": True})
    assert not {"seed", "messages", "logprobs"} & set(body)
    body = Ollama(DEMAND, "model").body("hello", logprobs=False)
    assert (body["raw"], body["truncate"], body["options"]["num_ctx"]) == (True, False, 256)
