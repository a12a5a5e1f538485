"""The user's own llama.cpp programs. Stock builds play them, and wrappers make them misbehave."""

import shutil
from types import SimpleNamespace

import pytest

from quantledger.errors import BadInput, Refused, StageFailed
from quantledger.formats.ggml_types import type_name
from quantledger.formats.gguf_header import read_tensors
from quantledger.formats.imatrix import read_imatrix
from quantledger.stages.imatrix import Imatrix
from quantledger.stages.quantize import Quantize
from tests import stock
from tests.measuring import measure, run_steps, write
from tests.stage_runner import run_step
from tests.stand_ins.files import write_script
from tests.tiny_models import sample_text, write_tiny_model

SMALL = {"ctx": 64, "windows": 8}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    model, q4 = write_tiny_model(folder / "model.gguf", add_bos=True), folder / "q4.gguf"
    run_step(Quantize(model="model", type="Q4_0"), q4, model=model)
    return SimpleNamespace(model=model, q4=q4, text=write(folder / "text", sample_text(1, 600)))


def perplexity(program=None):
    return {"preset": "llama-perplexity", "program": str(program or stock.tool("llama-perplexity"))}


def test_llama_perplexity_figures_are_read_and_labelled(files, tmp_path):
    saved = "\ufeff" + files.text.read_text().replace("\n", "\r\n")
    text = write(tmp_path / "text", saved)
    found = measure(tmp_path, files.model, files.q4, text, engine=perplexity(), **SMALL)[0]["it"]
    own = measure(tmp_path, files.model, files.q4, files.text, prompt=33, **SMALL)[0]["it"]
    (theirs,), (ours,) = found.candidates, own.candidates
    assert (found.measured_by, own.measured_by) == ("llama-perplexity", None)
    assert (theirs.tokens, theirs.intervals) == (ours.tokens, {})
    for name in ("mean_kld", "perplexity", "reference_perplexity", "top1_agreement", "rms_delta_p"):
        assert getattr(theirs, name) == pytest.approx(getattr(ours, name), rel=0.05), name
    assert theirs.kld_percentiles["90"] == pytest.approx(ours.kld_percentiles["90"], rel=0.1)
    assert theirs.delta_p_percentiles["5"] == pytest.approx(ours.delta_p_percentiles["5"], rel=0.2)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("true", "stored no log-probabilities"),
        ('"$REAL" "$@" --chunks 7', "did not store 8 windows"),
        ('"$REAL" "$@" | grep -v "^ *8 "; true', "reported on 7 of the 8 windows"),
        ('"$REAL" "$@" | sed "s/^Mean  *KLD: *[0-9.]*/Mean KLD: -nan/"', "no finite .* mean_kld"),
    ],
)
def test_exit_status_0_is_not_believed(files, tmp_path, body, cause):
    engine = perplexity(write_script(tmp_path / "wrapper", body))
    engine["env"] = {"REAL": stock.tool("llama-perplexity")}
    with pytest.raises(StageFailed, match=cause):
        measure(tmp_path, files.model, files.q4, files.text, engine=engine, **SMALL)


def test_tokens_other_than_the_checked_ones_are_never_scored(files, tmp_path):
    marked = write(tmp_path / "marked", "x" * 70 + "<|im_end|>" + files.text.read_text())
    with pytest.raises(Refused, match="token 7 of the window text#2"):
        measure(tmp_path, files.model, files.q4, marked, engine=perplexity(), **SMALL)
    records = write(tmp_path / "records", '{"text": "%s"}' % ("x" * 600))
    with pytest.raises(BadInput, match="one file of plain text"):
        measure(tmp_path, files.model, files.q4, records, engine=perplexity(), **SMALL)


def test_a_plan_on_stock_tools_is_checked_for_overlap_and_has_no_intervals(files, project):
    # Token 33 is the first that the tool scores. Before it come BOS and 32 letters.
    letters = "bcdfgjklmpqsuvwxyzBCDFGJKLMPQSUVW"
    project.write("heldout.txt", letters + sample_text(2, 200))
    project.write("calibration.txt", sample_text(3, 200) + letters[-16:])
    for name in ("imatrix", "quantize", "perplexity"):
        write_script(project / f"bin/{name}", f'exec "{stock.tool(f"llama-{name}")}" "$@"')
    project.plan(f"""
        inputs = {{ f16 = "{files.model}", text = "heldout.txt", cal = "calibration.txt" }}
        engines.stock = {{ preset = "llama-perplexity", program = "bin/perplexity" }}
        [stages.q4]
        kind = "quantize"
        model = "f16"
        type = "Q4_0"
        calibration = "cal"
        ctx = 64
        llama_imatrix = "bin/imatrix"
        llama_quantize = "bin/quantize"
        [stages.quality]
        kind = "kld"
        engine = "stock"
        reference = "f16"
        candidates = "q4"
        text = "text"
        ctx = 64
        variants.exact.args = ["-fa", "off"]
        [gates]
        small = {{ kind = "threshold", metric = "quality.mean_kld", max = 100 }}
        [gates.better]
        kind = "improves"
        metric = "quality.mean_kld"
        candidate = "q4@exact"
        baseline = "q4"
    """)
    assert "llama-perplexity's own figures" in project("run", status=1).text
    verdicts = project.verdicts()
    failed = {name for name, verdict in verdicts.items() if verdict["outcome"] == "failed"}
    assert failed == {"disjoint", "small", "better"}
    assert "no interval" in verdicts["small"]["reasons"][0]
    records = {record["stage"]: record["metrics"] for record in project.records()}
    (overlap,) = records["quality/disjoint/cal"]["overlapping"]
    assert (overlap["scored"], overlap["context"]) == (1, 0)
    for name, stage in (("quantize", "q4"), ("imatrix", "q4/imatrix")):
        project.edit(f"bin/{name}", "exec", "exec ")
        assert stage in {cause["stage"] for cause in project.causes() if cause["kind"] == "input"}


def test_stock_tools_follow_the_options_and_leave_no_path_in_the_file(files, tmp_path):
    stage = Quantize(
        model="model",
        type="q4_0",
        calibration="text",
        ctx=64,
        tokens=640,
        tensor_types=r"blk\.1\.FFN_down=Q8_0",
        embedding_type="Q5_0",
        leave_output=True,
        exclude_weights="attn_q",
        llama_imatrix=stock.tool("llama-imatrix"),
        llama_quantize=stock.tool("llama-quantize"),
    )
    metrics, paths = run_steps(stage, tmp_path / "one", model=files.model, text=files.text)
    types = {name: type_name(each.type_id) for name, each in read_tensors(paths["it"]).items()}
    names = ("blk.1.ffn_down", "token_embd", "output")
    assert [types[f"{name}.weight"] for name in names] == ["Q8_0", "Q5_0", "F16"]
    assert types["blk.0.ffn_up.weight"] == "Q4_0"
    assert (metrics["it/imatrix"].windows, metrics["it/imatrix"].coverage) == (10, 1)
    assert (metrics["it"].converted, metrics["it"].converted_with_importance) == (15, 12)

    model, text = (
        shutil.copy(each, tmp_path / f"my {each.name}") for each in (files.model, files.text)
    )
    _, again = run_steps(stage, tmp_path / "two", model=model, text=text)
    assert again["it"].read_bytes() == paths["it"].read_bytes()


def test_every_calibration_file_gets_a_turn(files, tmp_path):
    def sums(second):
        write(tmp_path / "texts/a.txt", sample_text(4, 2000))
        write(tmp_path / "texts/b.txt", second)
        tool = stock.tool("llama-imatrix")
        stage = Imatrix(model="model", calibration="texts", ctx=64, tokens=960, llama_imatrix=tool)
        run_step(stage, tmp_path / "out.gguf", model=files.model, texts=tmp_path / "texts")
        return read_imatrix(tmp_path / "out.gguf").weights["blk.0.attn_q.weight"].squares.tolist()

    assert sums(sample_text(5, 2000)) != sums(sample_text(6, 2000))


def test_a_tool_that_writes_nothing_fails_and_may_know_newer_types(files, tmp_path):
    tool = str(write_script(tmp_path / "tool", "true"))
    for stage in (
        Quantize(model="model", type="Q9_NEW", llama_quantize=tool),
        Imatrix(model="model", calibration="text", llama_imatrix=tool),
    ):
        with pytest.raises(StageFailed, match="reported success, but"):
            run_step(stage, tmp_path / "out.gguf", model=files.model, text=files.text)
