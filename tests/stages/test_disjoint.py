import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from quantledger.errors import BadInput
from quantledger.formats.windows import Window, WindowSet
from quantledger.kernels import ngrams
from quantledger.stages.disjoint import Disjoint
from quantledger.stages.measuring import sharing
from quantledger.stages.measuring.corpus import TokenDocument
from quantledger.stages.overlap import Overlap
from tests.measuring import run_steps, write, write_ids
from tests.stage_runner import run_step
from tests.tiny_models import write_tiny_model

few_ids = st.sampled_from([0, 1, 2**31 - 1])


def runs(tokens, n):
    return [tuple(tokens[start : start + n]) for start in range(len(tokens) - n + 1)]


@hypothesis_settings(max_examples=300)
@given(
    evaluation=st.lists(
        st.tuples(st.lists(few_ids, max_size=12), st.lists(few_ids, min_size=1, max_size=12)),
        min_size=1,
        max_size=4,
    ),
    calibration=st.lists(st.lists(few_ids, max_size=40), min_size=1, max_size=4),
    n=st.integers(1, 6),
    chunks=st.integers(1, 12),
    # With 0 or 1 every hash falls in one slot, so only comparing tokens can give the answer.
    multiplier=st.sampled_from([ngrams._MULTIPLIER, 0, 1]),
)
def test_agrees_with_a_set_of_tuples(evaluation, calibration, n, chunks, multiplier):
    cuts = [
        (
            Window(name=str(index), domain="", length=len(context + scored), prompt=len(context)),
            np.int32(context + scored),
        )
        for index, (context, scored) in enumerate(evaluation)
    ]
    documents = [
        TokenDocument(str(index), "", np.array_split(np.int32(tokens), chunks))
        for index, tokens in enumerate(calibration)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ngrams, "_MULTIPLIER", multiplier)
        found = sharing.find_overlap(WindowSet.of(cuts, None), documents, n)

    known = {run for tokens in calibration for m in range(1, n + 1) for run in runs(tokens, m)}
    expected = {}
    for index, (context, scored) in enumerate(evaluation):
        in_context = sum(run in known for run in runs(context, n))
        in_scored = sum(run in known for run in runs(context + scored, n)) - in_context
        in_scored += len(scored) < n and tuple(scored) in known
        if in_scored or in_context:
            expected[str(index)] = (in_scored, in_context)
    assert {hit.window: (hit.scored, hit.context) for hit in found.overlapping} == expected
    assert found.calibration_tokens == sum(map(len, calibration))
    for hit in found.overlapping:
        window, tokens = cuts[int(hit.window)]
        assert hit.spans[0].scored == bool(hit.scored)
        for span in hit.spans:
            source = calibration[int(span.document)][span.offset :][: span.end - span.start]
            assert tokens[span.start : span.end].tolist() == source
            assert span.scored == (span.end > window.prompt)


def check(folder, calibration, text, tokenizer=None, **settings):
    stage = Disjoint(calibration="data", text="text", tokenizer=tokenizer and "model", **settings)
    paths = {"data": calibration, "text": text} | ({"model": tokenizer} if tokenizer else {})
    return run_steps(stage, folder / "steps", **paths)[0]["it"].overlapping


@pytest.mark.parametrize(
    ("shared", "spans"), [(15, []), (16, [(1000, 1016, 84)]), (40, [(1000, 1040, 60)])]
)
def test_the_tail_of_a_document_is_checked_and_the_place_is_given(tmp_path, shared, spans):
    calibration = write_ids(tmp_path / "calibration", range(100))
    text = write_ids(tmp_path / "text", [*range(5000, 6000), *range(100 - shared, 100)])
    found = check(tmp_path, calibration, text)
    assert [(span.start, span.end, span.offset) for hit in found for span in hit.spans] == spans


def test_ngrams_never_span_two_documents(tmp_path):
    write_ids(tmp_path / "halves/a", range(16, 31))
    write_ids(tmp_path / "halves/b", range(31, 46))
    whole = write_ids(tmp_path / "whole", range(100))
    assert check(tmp_path, tmp_path / "halves", whole) == []
    write_ids(tmp_path / "halves/a", [777, *range(16, 31)])
    write_ids(tmp_path / "halves/b", [*range(31, 46), 777])
    assert check(tmp_path, whole, tmp_path / "halves") == []


def test_window_settings_tell_context_from_scored_span(tmp_path):
    calibration = write_ids(tmp_path / "calibration", range(64, 96))
    (hit,) = check(tmp_path, calibration, write_ids(tmp_path / "text", range(200)), ctx=64)
    assert (hit.window, hit.scored, hit.context) == ("text#2", 0, 17)


def test_every_window_is_listed_and_spans_are_capped_with_scored_ones_first(tmp_path):
    calibration = write_ids(tmp_path / "calibration", [1, 2])
    text = write_ids(tmp_path / "text", [1, 2, 3] * 20 * 30)
    found = check(tmp_path, calibration, text, n=2, ctx=60, prompt=57)
    assert len(found) == 30
    assert [span.scored for span in found[0].spans] == [True] + [False] * 7


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("disjoint") / "model.gguf", add_bos=True)


def test_text_without_spaces_is_matched_on_tokens(tmp_path, model):
    calibration = write(tmp_path / "calibration", "吾輩は猫である。名前はまだ無い。")
    assert check(tmp_path, calibration, write(tmp_path / "a", "彼は名前はまだ無いと言った"), model)
    assert not check(tmp_path, calibration, write(tmp_path / "b", "彼は何も言わずに去った"), model)


def test_a_short_document_is_checked_whole_wherever_it_stands(tmp_path, model):
    calibration = write(tmp_path / "calibration", "a few words, then a secret, then more")
    records = "\n".join(json.dumps({"text": text}) for text in ("a secret", "no secret"))
    (hit,) = check(tmp_path, calibration, write(tmp_path / "records", records), model)
    assert hit.window == "text:1"


def test_a_chat_is_checked_by_its_replies(tmp_path, model):
    def chat(name, reply):
        messages = [{"role": "user", "content": "the same long question"}]
        messages += [{"role": "assistant", "content": reply}]
        return write(tmp_path / name, json.dumps({"messages": messages}))

    calibration = chat("calibration", "one answer that is long enough")
    (hit,) = check(tmp_path, calibration, chat("text", "quite a different reply"), model)
    assert hit.scored == 0 < hit.context
    assert check(tmp_path, calibration, calibration, model)[0].scored


def test_windows_from_another_vocabulary_are_refused(tmp_path, model):
    text = write(tmp_path / "text", "some text")
    stage = Disjoint(calibration="text", text="text", tokenizer="model")
    _, paths = run_steps(stage, tmp_path, text=text, model=model)
    other = write_tiny_model(tmp_path / "other.gguf", merges=("x y",))
    overlap = Overlap(windows="windows", calibration="text", tokenizer="model")
    with pytest.raises(BadInput, match="another vocabulary"):
        run_step(
            overlap, tmp_path / "out", windows=paths["it/windows/text"], text=text, model=other
        )


def test_every_text_meets_every_calibration_source():
    steps = Disjoint(calibration=["a", "b"], text=["x", "y"]).steps("it", None)
    pairs = [(step.windows, step.calibration) for step in steps.values() if step.kind == "overlap"]
    assert pairs == [(f"it/windows/{text}", source) for text in "xy" for source in "ab"]
    assert list(steps)[-1] == "it"
    assert not any(step.uses_engine for step in steps.values())


def test_planning_loads_nothing_heavy_and_token_ids_need_no_engine():
    code = """if True:
        import sys
        from quantledger.stages import disjoint, kld, kld_logits
        assert not {"numpy", "numba", "gguf"} & sys.modules.keys()
        from quantledger.stages.measuring import cutting, sharing
        assert "llama_cpp" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)
