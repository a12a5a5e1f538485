import random
from itertools import cycle, islice

import numpy as np
import pytest

from quantledger.errors import BadInput, StageFailed
from quantledger.formats.text import read_documents
from quantledger.ledger.cache import Cache
from quantledger.pipeline.machine import Machine
from quantledger.runners.engine import Model, Tokenizer
from quantledger.runners.engine.sampling import Sampler
from quantledger.schemas.engine import EngineSettings
from quantledger.stages.demo_text import DemoText
from quantledger.stages.sample_text import SampleText
from quantledger.stages.texts import library
from quantledger.stages.texts.composing import compose
from quantledger.stages.texts.library import code_passages, manual_passages
from quantledger.stages.texts.prompts import DOMAINS, prompts
from tests.stage_runner import run_step
from tests.stages.test_imatrix import fill
from tests.tiny_models import sample_text, write_tiny_model


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("text") / "tiny.gguf", add_bos=True)


def texts(folder):
    return {document.domain: "".join(document.blocks()) for document in read_documents(folder)}


def runs(model, *documents):
    encoded = [Tokenizer(model).encode(text).tolist() for text in documents]
    return {tuple(ids[at : at + 16]) for ids in encoded for at in range(len(ids) - 15)}


def test_the_seed_decides_the_text(tiny, tmp_path):
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        stage = SampleText(model="m", tokens=1200, seed=seed)
        metrics = run_step(stage, tmp_path / name, m=tiny)
    assert texts(tmp_path / "first") == texts(tmp_path / "again") != texts(tmp_path / "other")
    assert metrics.chat_template
    assert tuple(metrics.tokens) == DOMAINS
    for domain, text in texts(tmp_path / "other").items():
        assert text.startswith("<|im_start|>user\n")
        assert 200 <= len(Tokenizer(tiny).encode(text)) == metrics.tokens[domain] < 200 + 260


def test_a_model_without_a_template_continues_plain_prompts(tmp_path):
    model = write_tiny_model(tmp_path / "m.gguf", chat_template=None)
    metrics = run_step(SampleText(model="m", tokens=600), tmp_path / "out", m=model)
    assert not metrics.chat_template
    first_line = texts(tmp_path / "out")["code"].partition("\n")[0]
    assert first_line in islice(prompts("code", 0, random.Random()), 100)


def test_each_lane_samples_from_its_own_conversation_alone(tmp_path):
    # With this seed replies end early, so lanes are used again.
    path = write_tiny_model(tmp_path / "m.gguf", seed=3)
    tokenizer = Tokenizer(path)
    with Model(path, EngineSettings(), 1) as model:
        sampler = Sampler(model, tokenizer, np.random.default_rng(0), 1.0, lambda tokens: None)
        talks = sampler._round(cycle(["Who?", "Why?", "How?"]), 8)
        assert len(talks) > 8
        context = model.context(tokens=512, outputs=512)
        reply = len(tokenizer.encode(tokenizer.chat_prompt("Who?")))
        for talk in talks:
            logits = next(context.logits(talk, reply))
            drawn = logits[np.arange(len(logits)), talk[reply:]]
            assert (drawn > np.sort(logits)[:, -40] - 0.03).all()


def test_logits_that_are_not_finite_fail_the_stage(tmp_path):
    model = write_tiny_model(tmp_path / "m.gguf")
    fill(model, "output_norm.weight", np.nan)
    with pytest.raises(StageFailed, match="not finite"):
        run_step(SampleText(model="m"), tmp_path / "out", m=model)
    assert not (tmp_path / "out").exists()


def test_the_two_sides_draw_on_different_prompts_and_passages():
    sources = [code_passages, manual_passages]
    sources += [lambda *side, name=name: islice(prompts(name, *side), 50) for name in DOMAINS]
    for source in sources:
        calibration, heldout = (set(source(side, random.Random(0))) for side in (0, 1))
        assert min(len(calibration), len(heldout)) >= 18
        assert not calibration & heldout


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    """Pairs of letters are tokens here. With single bytes, any two texts would share 16."""
    letters = "etaoinsrlcdupmhf"
    merges = [f"{a} {b}" for a in "Ġ" + letters for b in letters]
    merges += [
        f"{a}{b} {c}{d}"
        for a in "Ġ" + letters[:9]
        for b in letters[:9]
        for c in letters[:9]
        for d in letters[:9]
    ]
    merges = ["Ġ Ġ", "ĠĠ ĠĠ", *merges]
    return write_tiny_model(tmp_path_factory.mktemp("text") / "wordy.gguf", merges=merges)


def test_heldout_text_shares_no_run_with_what_it_avoids(wordy, tmp_path):
    paths = {"m": wordy, "calibration": tmp_path / "calibration"}
    run_step(DemoText(model="m", tokens=3000), paths["calibration"], m=wordy)
    config = {"model": "m", "split": "heldout", "tokens": 3000}
    run_step(DemoText(**config), tmp_path / "careless", m=wordy)
    careless = texts(tmp_path / "careless")
    (paths["calibration"] / "leak.txt").write_text(careless["manual"][100:300])
    metrics = run_step(DemoText(**config, avoid="calibration"), tmp_path / "heldout", **paths)

    calibration = runs(wordy, *texts(paths["calibration"]).values())
    assert calibration & runs(wordy, *careless.values())
    assert not calibration & runs(wordy, *texts(tmp_path / "heldout").values())
    assert metrics.dropped_passages > 0
    assert metrics.tokens.keys() == {"code", "manual", "chat"}
    assert min(metrics.tokens.values()) >= 1000


def test_a_run_that_spans_two_passages_is_found(tiny):
    passages = [sample_text(seed, 20) for seed in range(9)]
    straddling = passages[0][-12:] + passages[1][:12]
    tokenizer = Tokenizer(tiny)
    composed = compose("made-up", iter(passages), 300, tokenizer, [tokenizer.encode(straddling)])
    assert composed.dropped in (1, 2)
    assert not runs(tiny, straddling) & runs(tiny, composed.text)


@pytest.mark.parametrize("endless", [False, True])
def test_a_source_that_cannot_fill_its_share_is_bad_input(tiny, endless):
    passage, tokenizer = sample_text(0, 20), Tokenizer(tiny)
    passages = cycle([passage]) if endless else iter([passage])
    with pytest.raises(BadInput, match="not 500 tokens of made-up text"):
        compose("made-up", passages, 500, tokenizer, [tokenizer.encode(passage)] * endless)


@pytest.mark.parametrize("changed", ["argparse.py", "pydoc_data/topics.py"])
def test_the_demos_text_is_other_work_under_another_python(tmp_path, monkeypatch, changed):
    (tmp_path / "pydoc_data").mkdir()
    for name in ("argparse.py", "pydoc_data/topics.py"):
        (tmp_path / name).write_text("# a line\n" * 2000)
    monkeypatch.setattr(library, "_library", lambda: tmp_path)
    machine, stage = Machine(tmp_path, Cache(None)), DemoText(model="m")
    before = machine.identity(stage)
    assert machine.identity(stage) == before
    (tmp_path / changed).write_text("# another line\n" * 2000)
    assert machine.identity(stage) != before
