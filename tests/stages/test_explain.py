import json

import numpy as np
import pytest
from scipy.special import softmax

from quantledger.errors import BadInput, StageFailed
from quantledger.formats.gguf_header import read_tensors
from quantledger.runners.engine import Model, Tokenizer
from quantledger.schemas.engine import EngineSettings
from quantledger.stages.explain import Explain, Explanation
from quantledger.stages.generating import loop_score
from tests.stage_runner import run_step
from tests.tiny_models import write_tiny_model

PLAN = """
[inputs]
reference = "m.gguf"
stuck = { path = "stuck.gguf", derived_from = "reference" }
prompt = "prompt.txt"

[stages.loops]
kind = "explain"
reference = "reference"
candidates = "stuck"
prompt = "prompt"
tokens = 24

[gates.no-loops]
kind = "threshold"
metric = "loops.loop_score"
max = 0.8
"""


@pytest.fixture
def model(tmp_path):
    return write_tiny_model(tmp_path / "m.gguf")


def explain(model, candidate=None, prompt=b"hello", **config):
    model.with_name("prompt").write_bytes(prompt)
    stage = Explain(reference="a", candidates="b", prompt="p", **{"tokens": 12} | config)
    output = model.with_name("out.json")
    metrics = run_step(stage, output, a=model, b=candidate or model, p=model.with_name("prompt"))
    return metrics, Explanation.model_validate_json(output.read_bytes())


def overwrite(model, suffixes, fill):
    with model.open("r+b") as file:
        for tensor in read_tensors(model).values():
            if tensor.name.endswith(suffixes):
                file.seek(tensor.offset)
                file.write(fill * tensor.size)
    return model


@pytest.mark.parametrize(
    ("tokens", "score"), [("", 0), ("a", 0), ("abcde", 0), ("ababa", 0.5), ("a" * 11, 0.9)]
)
def test_the_loop_score_is_the_share_of_repeated_ngrams(tokens, score):
    assert loop_score(tokens.encode(), 2) == pytest.approx(score)


def test_the_top_tokens_and_the_greedy_text_are_those_of_whole_passes(model):
    metrics, found = explain(model, chat=False, top=3, prompt=b"\xef\xbb\xbfhello\r\n")
    tokens, rows = list(b"hello"), []
    with Model(model, EngineSettings(), 1) as run, run.context(tokens=32, outputs=1) as context:
        for _ in range(12):
            rows.append(next(context.logits([*tokens, 0], len(tokens)))[0].copy())
            tokens.append(int(rows[-1].argmax()))
    text = b"".join(map(Tokenizer(model).piece, tokens[5:])).decode(errors="backslashreplace")
    assert found.reference.continuation == text
    probabilities = [token.probability for token in found.reference.next_tokens]
    assert probabilities == pytest.approx(np.sort(softmax(rows[0]))[:-4:-1], rel=1e-3)
    assert (metrics.prompt_tokens, metrics.candidates[0].follows_reference) == (5, 12)


def test_the_seed_fixes_what_is_sampled(model):
    texts = [explain(model, temperature=1, seed=seed)[1] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert texts[0].reference == texts[0].candidates[0]


def test_a_model_that_loops_fails_a_gate_and_no_text_is_recorded(project):
    write_tiny_model(project / "m.gguf")
    # With tied embeddings and layers that add nothing, each token predicts itself.
    stuck = write_tiny_model(project / "stuck.gguf", tied=True)
    overwrite(stuck, ("attn_output.weight", "ffn_down.weight"), b"\0")
    project.write("prompt.txt", "a private question")
    project.plan(PLAN)
    project("run", status=1)
    assert [name for name, v in project.verdicts().items() if v["outcome"] != "passed"] == [
        "no-loops"
    ]
    (record,) = project.records()
    assert record["metrics"]["loop_score"] == pytest.approx(20 / 21)
    assert record["metrics"]["reference"]["loop_score"] < 0.8
    assert "private" not in json.dumps(record)

    command = ["explain", stuck, "--reference", "m.gguf", "--prompt-file", "prompt.txt"]
    assert "loop score 0.95 over 24 tokens" in project(*command, "--tokens", 24).out
    found = project(*command, "--tokens", 24, "--json").json
    assert found["candidates"][0]["continuation"] == "\n" * 24
    (measured,) = project("inspect", stuck, "--json").json["story"]["measured"]
    assert (measured["aspect"], measured["figures"]["tokens"]) == ("repetition", 24)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [(b" \n", "is empty"), (b"x" * 1020, "was trained on 1,024"), (b"x" * (2 << 20), "at most")],
    ids=["blank", "long", "huge"],
)
def test_a_bad_prompt_is_refused(model, prompt, message):
    with pytest.raises(BadInput, match=message):
        explain(model, prompt=prompt)


def test_another_vocabulary_or_broken_weights_are_refused(model, tmp_path):
    with pytest.raises(BadInput, match="different vocabularies"):
        explain(model, write_tiny_model(tmp_path / "other.gguf", merges=("x y",)))
    broken = overwrite(write_tiny_model(tmp_path / "nan.gguf"), "output.weight", b"\xff")
    with pytest.raises(StageFailed, match=r"nan\.gguf gave logits that are not finite"):
        explain(model, broken)
