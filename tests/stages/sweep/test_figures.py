"""The arithmetic, on streams whose times are given."""

import pytest

from quantledger.runners.sweep.streams import Burst, Stream
from quantledger.schemas.speed import SpeedRun, Speeds
from quantledger.stages.sweeping import checks, figures


class Words:
    added = 0

    def count(self, text):
        return len(text.split())


def stream(times, each=1):
    return Stream([" w" * each] * len(times), times, tokens=each * len(times))


def read(*streams, counter=None):
    return figures.readings(Burst(list(streams), 9, 0.1, 0.2), counter)


def run(wall_s=1, **readings):
    counts = {"prompt_tokens": 1, "cached_tokens": 0, "tokens": 1, "wall_s": wall_s}
    return SpeedRun(warm_up=False, void=False, why_void=[], readings=Speeds(**readings), **counts)


def test_every_figure_of_a_run():
    found = read(stream([1, 1.5, 2]), stream([1.5, 1.75, 2, 2.25, 2.5]))
    assert found == Speeds(
        ttft_ms_p50=1250,
        ttft_ms_p95=1500,
        decode_tok_s_p50=3,
        decode_tok_s_sum=6,
        total_tok_s=8 / 2.5,
        itl_ms_p50=250,
        itl_ms_p95=500,
        overlap=0.66667,
        client_cpu_s=0.1,
        engine_cpu_s=0.2,
    )


def test_the_first_events_tokens_stay_out_of_the_decode_rate():
    found = read(stream([1, 2, 3], each=4), counter=Words())
    assert (found.decode_tok_s_p50, found.itl_ms_p50, found.total_tok_s) == (4, 250, 4)


def test_with_no_tokenizer_the_first_event_is_one_token():
    assert read(stream([1, 2, 3], each=4)).decode_tok_s_p50 == 11 / 2


def test_events_that_arrive_with_the_first_stay_out_too():
    assert read(stream([1, 1, 1, 2])).decode_tok_s_p50 == 1
    assert read(stream([1, 1, 1])).decode_tok_s_p50 is None


def test_queued_streams_overlap_by_one_in_n():
    assert read(*(stream([start, start + 1]) for start in (1, 3, 5, 7))).overlap == 0.25


@pytest.mark.parametrize(("count", "rank"), [(1, 1), (19, 19), (20, 19), (21, 20), (100, 95)])
def test_p95_is_the_nearest_rank(count, rank):
    assert figures.nearest_rank(range(count, 0, -1), 95) == rank


def test_a_level_takes_medians_and_spreads():
    middle, spread = figures.medians([run(total_tok_s=rate) for rate in (90, 140, 100)])
    assert (middle, spread) == (Speeds(total_tok_s=100), {"total_tok_s": 0.5})


def test_a_client_that_is_busy_throughout_is_the_bottleneck():
    assert figures.client_bound([run(2, client_cpu_s=1.9)])
    assert not figures.client_bound([run(2, client_cpu_s=0.5)])


def test_one_event_for_each_token_is_no_suspect_however_the_text_tokenizes():
    assert not checks.unexplained(Stream(["\n"] * 40, tokens=40), Words())


def test_tokens_that_end_inside_a_character_are_not_over_counted():
    three_to_a_character = Stream(["語"] * 10, tokens=30, pieces=["\ufffd"] * 10)
    assert checks.judge_replay(three_to_a_character, three_to_a_character, None) == "unproven"


def test_a_server_that_counts_truly_only_when_watched_is_caught():
    replay = Stream([" word"] * 10, tokens=10, pieces=[" word"] * 10)
    assert checks.judge_replay(Stream(replay.texts, tokens=20), replay, None) == "over-counted"


@pytest.mark.parametrize(
    ("waits", "gap", "known", "client", "buffered"),
    [
        ([0.3], 0.0002, {}, 0.1, True),
        ([0.3], 0, {}, 0.1, True),
        ([0.3], 0.0002, {"server_rate": 110}, 0.1, True),
        ([0.3], 0.0002, {"server_rate": 4000}, 0.1, False),
        ([0.3], 0.0002, {"prompt_tokens": 4096}, 0.1, False),
        ([0.3], 0.0002, {}, None, False),
        ([0.02, 0.3, 0.6], 0.0002, {}, 0.1, False),
        ([30], 0.01, {}, 0.1, False),
    ],
)
def test_held_text_is_told_from_a_fast_engine(waits, gap, known, client, buffered):
    counts = {"tokens": 32, "prompt_tokens": 300} | known
    streams = [
        Stream([" w"] * 32, [wait + gap * index for index in range(32)], **counts) for wait in waits
    ]
    assert checks.buffered(Burst(streams, 9, client, None)) == buffered
