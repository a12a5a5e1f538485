"""What `bound` and `threshold` make of a sweep."""

import pytest

from tests.gates.simulator import failed, passed, sha256

PLACE = '"q4@here" at level 1, 64 prompt tokens,'


def subject(model="q4", engine="here", **changes):
    names = {"name": f"{model}@{engine}", "model": model, "engine": engine, "api": "embedded"}
    known = {"version": None, "model_sha256": sha256(model), "bound": True, "load_s": None}
    return names | known | changes


def level(**changes):
    place = {"subject": "q4@here", "repeat": False, "prompt_tokens": 64, "level": 1}
    sound = {"void": False, "why_void": [], "thin": False, "flags": [], "prompts_checked": True}
    speeds = {"total_tok_s": 50, "decode_tok_s_sum": 60, "spread": {"total_tok_s": 0.25}}
    return place | sound | speeds | {"runs": []} | changes


def drift(change, level=1, prompt_tokens=64):
    return {"subject": "q4@here", "prompt_tokens": prompt_tokens, "level": level, "change": change}


def sweep(sim, *levels, subjects=None, drift=(), chat=False):
    unknown = dict.fromkeys(["client_core", "peak_celsius", "peak_watts"])
    metrics = {
        "sweep_id": "1",
        "chat": chat,
        "max_tokens": 8,
        "shared_prefix": 0,
        "conditions": {"threads": 1, "page_cache": "warm"} | unknown,
        "subjects": subjects or [subject(), subject("q8", "there")],
        "levels": list(levels),
        "drift": list(drift),
        "headlines": [],
    }
    sim.run("speed", "sweep", candidate=["q4", "q8"], data="prompts", metrics=metrics)


def at_least_0(sim, path="total_tok_s", **keys):
    return sim.gate("threshold", metric=f"speed.{path}", min=0, **keys)


def test_a_sweep_of_its_own_models_is_bound(sim):
    sweep(sim, level())
    passed(sim.verdict("bound"))


def test_a_server_that_was_given_by_its_url(sim):
    sweep(sim, subjects=[subject(bound=False)])
    assert failed(sim.verdict("bound")) == [
        '"speed" measured "q4@here" at a URL, so it is unbound: nothing ties that server to a'
        " binary or a model. Let the sweep start it."
    ]


def test_a_server_that_loaded_something_else(sim):
    sweep(sim, subjects=[subject(model_sha256=sha256("prompts"))])
    assert failed(sim.verdict("bound")) == [
        '"speed" measured "q4@here" on other bytes than its models.'
    ]


def test_a_sweep_that_recorded_something_else(sim):
    sim.run("speed", "sweep")
    reason = '"speed" did not record the figures that this gate needs.'
    assert failed(sim.verdict("bound")) == failed(at_least_0(sim)) == [reason]


@pytest.mark.parametrize(
    ("path", "chat", "reading"),
    [
        ("total_tok_s", False, "50"),
        ("total_tok_s", True, "50 in chat mode"),
        ("spread.total_tok_s", False, "0.25"),
    ],
)
def test_a_sound_level_gives_its_figure(sim, path, chat, reading):
    sweep(sim, level(), chat=chat)
    assert passed(at_least_0(sim, path)) == [
        f"speed.{path} of {PLACE} is {reading}; the least allowed is 0."
    ]


@pytest.mark.parametrize(
    ("selected", "speeds"),
    [
        ({}, [1, 2, 3, 4]),
        ({"candidate": "q4"}, [1, 2, 3]),
        ({"candidate": "there"}, [4]),
        ({"candidate": "q8@there"}, [4]),
        ({"level": 2}, [2]),
        ({"prompt_tokens": 128}, [3]),
        ({"candidate": "q4", "level": 1, "prompt_tokens": 64}, [1]),
    ],
)
def test_every_selected_level_is_judged(sim, selected, speeds):
    places = [{}, {"level": 2}, {"prompt_tokens": 128}, {"subject": "q8@there"}]
    sweep(sim, *(level(total_tok_s=n, **place) for n, place in enumerate(places, 1)))
    reasons = failed(sim.gate("threshold", metric="speed.total_tok_s", min=9, **selected))
    assert [int(reason.partition(";")[0][-1]) for reason in reasons] == speeds


@pytest.mark.parametrize(
    ("selected", "reason"),
    [
        ({"candidate": "q4@her"}, 'has no candidate "q4@her". Did you mean "q4@here"?'),
        ({"candidate": "q8"}, "measured nothing at all."),
        ({"level": 2}, "measured nothing at level 2."),
        ({"level": 1, "prompt_tokens": 9}, "measured nothing at level 1 and 9 prompt tokens."),
    ],
)
def test_a_selection_of_nothing(sim, selected, reason):
    sweep(sim, level())
    assert failed(at_least_0(sim, **selected)) == [f'"speed" {reason}']


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("total_toks", "total_tok_s"),
        ("spred.overlap", "spread.overlap"),
        ("drift.overla", "drift.overlap"),
    ],
)
def test_a_misspelt_figure(sim, path, meant):
    sweep(sim, level())
    assert failed(at_least_0(sim, path)) == [
        f'"speed" has no figure "{path}". Did you mean "{meant}"?'
    ]


@pytest.mark.parametrize(
    ("amiss", "reason"),
    [
        ({"void": True, "why_void": ["cut", "late"]}, "is void: cut; late."),
        ({"thin": True}, "is thin: it has fewer than two scored runs."),
        ({"flags": ["overrun", "buffered"]}, "is flagged: overrun, buffered."),
        ({"total_tok_s": None}, "was not measured."),
    ],
)
def test_a_level_with_anything_amiss(sim, amiss, reason):
    sweep(sim, level(level=2), level(**amiss))
    assert failed(at_least_0(sim)) == [f"speed.total_tok_s of {PLACE} {reason}"]


def test_the_rates_of_queued_streams_do_not_add_up(sim):
    sweep(sim, level(overlap=1))
    passed(at_least_0(sim, "decode_tok_s_sum"))
    sweep(sim, level(overlap=0.5))
    passed(at_least_0(sim))
    assert failed(at_least_0(sim, "decode_tok_s_sum")) == [
        f"speed.decode_tok_s_sum of {PLACE} adds up streams that were queued. Judge total_tok_s."
    ]


@pytest.mark.parametrize("path", ["drift", "drift.total_tok_s"])
def test_drift_is_judged_without_its_sign_and_only_for_the_repeated_subject(sim, path):
    others = [drift({"total_tok_s": 9}, level=2), drift({"total_tok_s": 9}, prompt_tokens=1)]
    levels = level(), level(subject="q8@there", thin=True), level(repeat=True)
    sweep(sim, *levels, drift=[*others, drift({"total_tok_s": -0.2})])
    assert failed(sim.gate("threshold", metric=f"speed.{path}", max=0.1)) == [
        f'speed.{path} of "q4@here" again at level 1, 64 prompt tokens, is 0.2;'
        " the most allowed is 0.1."
    ]


def test_drift_from_a_first_pass_that_is_amiss(sim):
    sweep(sim, level(thin=True), level(repeat=True), drift=[drift({"total_tok_s": 0})])
    assert "is thin" in failed(at_least_0(sim, "drift"))[0]


@pytest.mark.parametrize("recorded", [[], [drift({"overlap": 0})]])
def test_drift_that_was_not_recorded(sim, recorded):
    sweep(sim, level(), level(repeat=True), drift=recorded)
    assert failed(at_least_0(sim, "drift"))[0].endswith("was not measured.")


def test_drift_where_nothing_was_run_again(sim):
    sweep(sim, level())
    assert failed(at_least_0(sim, "drift")) == [
        '"speed" has no drift here: only the first of several subjects is run again.'
    ]
