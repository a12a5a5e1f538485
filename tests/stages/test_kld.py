import json
import re
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import ValidationError
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from quantledger.errors import BadInput, Refused, StageFailed
from quantledger.formats.gguf_header import read_tensors
from quantledger.formats.scores import read_scores
from quantledger.formats.windows import WindowSet
from quantledger.runners.engine import Model
from quantledger.schemas.engine import EngineSettings
from quantledger.schemas.metrics import WorstTokens
from quantledger.stages.kld import Kld
from quantledger.stages.kld_summary import KldSummary
from quantledger.stages.measuring import forward, head, reference
from quantledger.stages.quantize import Quantize
from quantledger.stages.score import Score
from tests import stock
from tests.measuring import measure, run_steps, write, write_ids
from tests.stage_runner import run_step
from tests.tiny_models import ARCHITECTURES, sample_text, write_tiny_model

SMALL = {"ctx": 64, "prompt": 32, "windows": 8}


def quantize(model, type_name, **settings):
    output = model.with_name(f"{model.stem}-{type_name}.gguf")
    run_step(Quantize(model="model", type=type_name, **settings), output, model=model)
    return output


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kld")
    model = write_tiny_model(folder / "model.gguf", add_bos=True)
    return SimpleNamespace(
        model=model,
        q4=quantize(model, "Q4_0"),
        q8=quantize(model, "Q8_0"),
        other=write_tiny_model(folder / "other.gguf", merges=("x y", "y z", "a b", "b c", "c d")),
        text=write(folder / "text.txt", sample_text(1, 1500)),
    )


def log_probabilities(path, windows):
    """Straight from the engine, with the true tokens."""
    cuts = list(WindowSet.read(windows))
    longest = max(window.length for window, _ in cuts)
    with Model(path, EngineSettings(), 2) as model:
        context = model.context(tokens=longest, outputs=longest)
        rows = [
            logits.astype(np.float64)
            for window, tokens in cuts
            for logits in context.logits(tokens, window.prompt)
        ]
    targets = np.concatenate([tokens[window.prompt :] for window, tokens in cuts])
    return log_softmax(np.concatenate(rows), axis=1), targets


def divergence(expected, actual):
    return (np.exp(expected) * (expected - actual)).sum(axis=1)


def plain_kld(model, candidate, windows):
    return divergence(
        log_probabilities(model, windows)[0], log_probabilities(candidate, windows)[0]
    )


def test_every_figure_matches_plain_scipy(files, tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "possible_heads", lambda *_: [])
    metrics, paths = measure(tmp_path, files.model, files.q4, files.text, **SMALL)
    expected, targets = log_probabilities(files.model, paths["it/windows"])
    actual, _ = log_probabilities(files.q4, paths["it/windows"])
    kld, rows = divergence(expected, actual), np.arange(len(targets))
    delta_p = np.exp(actual[rows, targets]) - np.exp(expected[rows, targets])
    top_five = np.argsort(-actual, axis=1)[:, :5]

    assert metrics["it/reference"].storage == "logits"
    (found,) = metrics["it"].candidates
    assert (found.windows, found.tokens) == (8, 256)
    for name, value in {
        "mean_kld": kld.mean(),
        "max_kld": kld.max(),
        "perplexity": np.exp(-actual[rows, targets].mean()),
        "reference_perplexity": np.exp(-expected[rows, targets].mean()),
        "perplexity_ratio": np.exp((expected - actual)[rows, targets].mean()),
        "top1_agreement": np.mean(expected.argmax(axis=1) == actual.argmax(axis=1)),
        "top5_agreement": np.mean((top_five == expected.argmax(axis=1)[:, None]).any(axis=1)),
        "mean_delta_p": delta_p.mean(),
        "rms_delta_p": np.sqrt(np.mean(delta_p**2)),
        "loss_correlation": np.corrcoef(expected[rows, targets], actual[rows, targets])[0, 1],
    }.items():
        assert getattr(found, name) == pytest.approx(value, rel=1e-9), name
    assert found.kld_percentiles["99"] == pytest.approx(np.percentile(kld, 99), rel=1e-9)
    assert [window.mean_kld for window in found.per_window] == pytest.approx(
        kld.reshape(8, -1).mean(axis=1), rel=1e-9
    )
    assert found.intervals["mean_kld"].low < found.mean_kld < found.intervals["mean_kld"].high


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_hidden_states_stand_in_for_logits(files, tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(head, "TOKENS_PER_BLOCK", 100)
    monkeypatch.setattr(head, "_EXPANDED_BYTES", 4 * 64 * 100)
    model = write_tiny_model(tmp_path / "model.gguf", architecture)
    q4 = quantize(model, "Q4_0")
    metrics, paths = measure(tmp_path, model, q4, files.text, **SMALL)
    assert metrics["it/reference"].storage == "hidden states"
    kld = plain_kld(model, q4, paths["it/windows"]).mean()
    assert kld > 1e-4
    assert metrics["it"].candidates[0].mean_kld == pytest.approx(kld, abs=1e-6)


def test_a_head_with_an_output_bias_is_reproduced(files, tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf", "qwen2", output_bias=True)
    plain = write_tiny_model(tmp_path / "plain.gguf", "qwen2")
    metrics, paths = measure(tmp_path, model, plain, files.text, **SMALL)
    assert metrics["it/reference"].storage == "hidden states"
    kld = plain_kld(model, plain, paths["it/windows"]).mean()
    assert kld > 0.1  # the two differ in the bias alone
    assert metrics["it"].candidates[0].mean_kld == pytest.approx(kld, abs=1e-6)


@pytest.mark.parametrize("type_name", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_K_M"])
def test_a_model_against_itself_gives_exactly_zero(files, tmp_path, type_name):
    model = quantize(write_tiny_model(tmp_path / "model.gguf", width=256), type_name)
    metrics, _ = measure(tmp_path, model, model, files.text, **SMALL)
    (found,) = metrics["it"].candidates
    assert metrics["it/reference"].storage == "hidden states"
    assert (found.max_kld, found.top1_agreement, found.perplexity_ratio) == (0, 1, 1)


def test_a_head_that_fails_on_a_later_window_falls_back_to_logits(files, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "TOKENS_PER_BLOCK", 100)
    best_head, drifts = reference._best_head, iter([0, 0, 0.01])

    def drifting(states):
        states[5, 0] += next(drifts)
        return states

    def drifting_head(*arguments):
        found, rounding = best_head(*arguments)
        return found, lambda states: drifting(rounding(states))

    monkeypatch.setattr(reference, "_best_head", drifting_head)
    metrics, paths = measure(tmp_path, files.model, files.q4, files.text, **SMALL)
    assert "diverged" in metrics["it/reference"].why_logits
    kld = plain_kld(files.model, files.q4, paths["it/windows"]).mean()
    assert metrics["it"].candidates[0].mean_kld == pytest.approx(kld, rel=1e-9)


def test_a_long_window_is_scored_a_few_rows_at_a_time(files, tmp_path, monkeypatch):
    settings = {"ctx": 700, "prompt": 100, "windows": 2}
    whole, _ = measure(tmp_path / "whole", files.model, files.q8, files.text, **settings)
    monkeypatch.setattr(forward, "LOGITS_AT_ONCE", 264 * 50)
    parts, paths = measure(tmp_path / "parts", files.model, files.q8, files.text, **settings)
    with Model(files.q8, EngineSettings(), 2) as model:
        chunks = forward.engine_logits(
            model, WindowSet.read(paths["it/windows"]), lambda *_: None, None
        )
        sizes = [len(chunk.logits) for chunk in chunks]
    assert (max(sizes), sum(sizes)) == (50, 1200)
    assert parts["it/reference"].storage == "hidden states"
    assert parts["it/score/candidate"].mean_kld == pytest.approx(
        whole["it/score/candidate"].mean_kld, rel=0.02
    )


def test_scoring_needs_no_reference_model_and_repeats_byte_for_byte(files, tmp_path):
    model = shutil.copy(files.model, tmp_path / "renamed.gguf")
    _, first = measure(tmp_path / "first", files.model, files.q4, files.text, **SMALL)
    _, second = measure(tmp_path / "second", model, files.q4, files.text, **SMALL)
    for step in ("it/windows", "it/reference", "it/score/candidate", "it"):
        assert first[step].read_bytes() == second[step].read_bytes()
    model.unlink()
    again = score(tmp_path, files.q4, second["it/reference"], second["it/windows"])
    assert again.read_bytes() == first["it/score/candidate"].read_bytes()


def score(folder, candidate, logits, windows):
    stage = Score(candidate="candidate", reference_logits="logits", windows="windows")
    run_step(stage, folder / "scores", candidate=candidate, logits=logits, windows=windows)
    return folder / "scores"


def test_logits_from_another_text_tokenizer_or_model_are_refused(files, tmp_path):
    _, ours = measure(tmp_path / "ours", files.model, files.q4, files.text, **SMALL)
    other_text = write(tmp_path / "other.txt", sample_text(2, 500))
    _, text = measure(tmp_path / "text", files.model, files.q4, other_text, **SMALL)
    _, model = measure(tmp_path / "model", files.q8, files.q4, files.text, **SMALL)

    with pytest.raises(Refused, match="other windows"):
        score(tmp_path, files.q4, text["it/reference"], ours["it/windows"])
    with pytest.raises(BadInput, match="another vocabulary"):
        score(tmp_path, files.other, ours["it/reference"], ours["it/windows"])
    summary = KldSummary(names=["a", "b"], scores=["a", "b"])
    for theirs, cause in ((text, "different windows"), (model, "different references")):
        step = "it/score/candidate"
        with pytest.raises(Refused, match=cause):
            run_step(summary, tmp_path / "summary", a=ours[step], b=theirs[step])


def test_truncated_reference_logits_are_refused(files, tmp_path):
    _, paths = measure(tmp_path, files.model, files.q4, files.text, **SMALL)
    logits = paths["it/reference"]
    logits.write_bytes(logits.read_bytes()[:-1])
    with pytest.raises(BadInput, match="not a whole file of reference logits"):
        score(tmp_path, files.q4, logits, paths["it/windows"])


def test_bad_models_are_refused_before_any_step(files):
    stage = Kld(reference="reference", candidates=["candidate", "not made yet"], text="text")
    stage.check({"reference": files.model, "candidate": files.q4})
    with pytest.raises(BadInput, match="different vocabularies"):
        stage.check({"reference": files.model, "candidate": files.other})
    with pytest.raises(BadInput, match="not a GGUF"):
        stage.check({"candidate": files.text})


@pytest.mark.parametrize("broken_role", ["reference", "candidate"])
def test_nan_from_the_engine_names_the_window_and_position(files, tmp_path, broken_role):
    broken = shutil.copy(files.model, tmp_path / "broken.gguf")
    embeddings = read_tensors(broken)["token_embd.weight"]
    rows = np.memmap(broken, np.float16, "r+", embeddings.offset, embeddings.shape[::-1])
    rows[7] = np.nan
    rows.flush()
    ids = {"fine": [1] * 20, "poisoned": [1] * 12 + [7] + [1] * 7}
    for name, tokens in ids.items():
        write_ids(tmp_path / "ids" / f"{name}.txt", tokens)
    manifest = [{"name": name, "n_prompt": 13, "n_gen": 7} for name in ids]
    write(tmp_path / "ids/manifest.json", json.dumps(manifest))
    models = {"reference": files.model, "candidate": files.model, broken_role: broken}
    with pytest.raises(StageFailed, match=r"broken\.gguf, window poisoned, position 13: .*NaN"):
        measure(tmp_path, text=tmp_path / "ids", **models)


def test_a_full_disk_is_found_before_anything_is_written(files, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    with pytest.raises(StageFailed, match=r"\.logits needs .* MB free"):
        measure(tmp_path, files.model, files.q4, files.text, **SMALL)
    assert not list(tmp_path.glob("*.logits"))


def test_a_window_past_the_learned_positions_is_refused(files, tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf", "gpt2")
    with pytest.raises(BadInput, match="knows 1024 positions"):
        measure(tmp_path, model, model, files.text, ctx=1100)


def test_a_variant_isolates_one_engine_setting(files, tmp_path):
    variants = {"plain": {"flash_attention": False}}
    metrics, _ = measure(tmp_path, files.model, files.model, files.text, variants=variants, **SMALL)
    same, varied = metrics["it"].candidates
    assert (same.name, varied.name) == ("candidate", "candidate@plain")
    assert same.mean_kld == 0 < varied.mean_kld < 1e-3
    assert metrics["it"].pairs[1].metrics["mean_kld"].ratio is None

    stage = Kld(reference="model", candidates="model", text="text", variants=variants, **SMALL)
    metrics, _ = run_steps(stage, tmp_path, model=files.model, text=files.text)
    (alone,) = metrics["it"].candidates
    assert (alone.name, alone.mean_kld) == ("model@plain", varied.mean_kld)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"ctx": 64, "prompt": 64}, "less than ctx"),
        ({"candidates": ["a", "a"]}, "listed twice"),
        ({"candidates": []}, "at least 1"),
        ({"variants": {"x": {"flash": True}}}, "flash_attention"),
        ({"variants": {"x": {"flash_attention": True}}}, "changes no setting"),
    ],
)
def test_senseless_settings_are_refused(settings, cause):
    with pytest.raises(ValidationError, match=cause):
        Kld(**{"reference": "r", "candidates": "a", "text": "t"} | settings)


@pytest.fixture
def contaminated(files, tmp_path):
    """Window 1 is in the calibration data's way in its context, and window 2 in its scored span."""
    ids = np.random.default_rng(0).choice(list("bcdfgjklmpqsuvwxyz"), 64 * 9)
    text = "".join(ids)

    def run(**settings):
        stage = Kld(reference="f16", candidates=["q4", "q8"], text="text", ctx=64, **settings)
        return run_steps(
            stage,
            tmp_path / "steps",
            {"q4": ["first", "second"], "q8": ["second"]},
            f16=files.model,
            q4=files.q4,
            q8=files.q8,
            text=write(tmp_path / "text", text),
            first=write(tmp_path / "first", text[5:25]),
            second=write(tmp_path / "second", text[100:120]),
        )

    return run


def test_each_calibration_source_is_checked_once_and_clean_windows_are_reported(contaminated):
    metrics, _ = contaminated()
    assert list(metrics) == [
        "it/windows",
        "it/disjoint/first",
        "it/disjoint/second",
        "it/reference",
        "it/score/q4",
        "it/score/q8",
        "it",
    ]
    (first,), (second,) = (
        metrics[f"it/disjoint/{name}"].overlapping for name in ("first", "second")
    )
    assert (first.window, first.scored, first.context) == ("text#1", 0, 5)
    assert (second.window, second.scored, second.context) == ("text#2", 5, 0)
    q4 = metrics["it"].candidates[0]
    assert (q4.windows, q4.clean.windows) == (9, 7)
    assert q4.clean.mean_kld == pytest.approx(np.mean([w.mean_kld for w in q4.per_window[2:]]))
    better = metrics["it"].pairs[1]
    assert (better.candidate, better.metrics["mean_kld"].windows_won) == ("q8", 9)
    assert better.metrics["mean_kld"].difference_interval.high < 0


def test_dropped_windows_are_recorded_and_neither_checked_nor_scored(contaminated):
    metrics, _ = contaminated(drop_overlapping=True)
    assert metrics["it/kept-windows"].dropped == ["text#1", "text#2"]
    assert metrics["it/disjoint/first"].overlapping == []
    assert metrics["it/disjoint/second"].windows == 7
    assert metrics["it"].candidates[0].per_window[0].name == "text#3"


def test_dropping_every_window_is_refused(contaminated):
    with pytest.raises(Refused, match="none is left"):
        contaminated(drop_overlapping=True, windows=2)


def test_the_worst_tokens_stay_out_of_the_metrics(files, tmp_path):
    metrics, paths = measure(tmp_path, files.model, files.q4, files.text, **SMALL)
    worst = WorstTokens.model_validate_json(paths["it"].read_bytes()).candidates["candidate"]
    _, scores = read_scores(paths["it/score/candidate"])
    assert [token.kld for token in worst] == sorted(scores.kld, reverse=True)[:10]
    public = "".join(step.model_dump_json() for step in metrics.values())
    for token in worst:
        assert token.context + token.token in files.text.read_text()
        assert json.dumps(token.context)[1:-1] not in public


def test_the_best_temperature_is_the_one_that_the_text_was_sampled_at(files, tmp_path):
    generator, manifest = np.random.default_rng(0), []
    with Model(files.model, EngineSettings(), 2) as model:
        context = model.context(tokens=64, outputs=1)
        for name in "abcdef":
            tokens = [int(generator.integers(256))]
            for _ in range(60):
                (logits,) = next(context.logits([*tokens, 0], len(tokens)))
                tokens.append(int(np.argmax(logits / 1.3 + generator.gumbel(size=len(logits)))))
            write_ids(tmp_path / "ids" / f"{name}.txt", tokens)
            manifest.append({"name": name, "n_prompt": 1, "n_gen": 60})
    write(tmp_path / "ids/manifest.json", json.dumps(manifest))
    metrics, paths = measure(tmp_path, files.model, files.model, tmp_path / "ids")

    actual, targets = log_probabilities(files.model, paths["it/windows"])
    rows = np.arange(len(targets))
    best = minimize_scalar(
        lambda temperature: -log_softmax(actual / temperature, axis=1)[rows, targets].mean(),
        bounds=(0.5, 4),
    ).x
    confidence = metrics["it"].candidates[0].confidence
    assert confidence.best_temperature == pytest.approx(best, rel=1e-3)
    assert best == pytest.approx(1.3, rel=0.15)
    gaps = np.exp(actual.max(axis=1)) - (actual.argmax(axis=1) == targets)
    by_bin = np.bincount((np.exp(actual.max(axis=1)) * 10).astype(int), gaps)
    assert confidence.expected_calibration_error == pytest.approx(np.abs(by_bin).sum() / len(rows))


def test_agrees_with_llama_perplexity_on_the_same_tokens(files, tmp_path):
    def llama_perplexity(model, *options):
        command = [stock.tool("llama-perplexity"), "-m", model, "-f", files.text, "-c", "512"]
        command += ["-b", "512", "--chunks", "8", "-t", "2"]
        command += ["--kl-divergence-base", tmp_path / "base", *options]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    llama_perplexity(files.model)
    printed = llama_perplexity(files.q4, "--kl-divergence")
    metrics, _ = measure(tmp_path, files.model, files.q4, files.text, prompt=257, windows=8)
    (ours,) = metrics["it"].candidates
    for label, value, tolerance in (
        (r"Mean +KLD", ours.mean_kld, 0.01),
        (r"Median +KLD", ours.kld_percentiles["50"], 0.02),
        (r"99\.0% +KLD", ours.kld_percentiles["99"], 0.05),
        (r"Maximum KLD", ours.max_kld, 0.1),
        (r"Mean PPL\(Q\) +", ours.perplexity, 0.002),
        (r"Mean PPL\(base\) +", ours.reference_perplexity, 0.002),
        (r"Mean PPL\(Q\)/PPL\(base\) +", ours.perplexity_ratio, 0.002),
        (r"RMS Δp +", 100 * ours.rms_delta_p, 0.03),
        (r"Same top p", 100 * ours.top1_agreement, 0.01),
    ):
        theirs = float(re.search(label + r": +([\d.]+)", printed)[1])
        assert value == pytest.approx(theirs, rel=tolerance), label
