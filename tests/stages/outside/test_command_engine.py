import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from quantledger.errors import BadInput, StageFailed
from quantledger.formats.gguf_header import read_header
from quantledger.formats.gguf_metadata import encode_value
from quantledger.formats.windows import WindowSet
from quantledger.runners.engine import Model, Tokenizer
from quantledger.schemas.engine import EngineSettings
from quantledger.schemas.explain import validated
from quantledger.schemas.metrics import WorstTokens
from quantledger.stages.kld import Kld
from quantledger.stages.measuring import forward
from quantledger.stages.measuring.tokenizers import stored_spelling
from quantledger.stages.quantize import Quantize
from quantledger.stages.single_stream import SingleStream
from quantledger.stages.windows import Windows
from tests.measuring import measure, run_steps, write, write_ids
from tests.stage_runner import run_step
from tests.stand_ins.files import install, write_gguf, write_manifest, write_script
from tests.tiny_models import sample_text, write_tiny_model

SHELL = ["{model}", "{tokens}", "{logits}"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """`ids` is one window that the model wrote itself, so that its rows do predict it."""
    folder = tmp_path_factory.mktemp("outside")
    model, q4 = write_tiny_model(folder / "model.gguf", "qwen2moe"), folder / "q4.gguf"
    run_step(Quantize(model="model", type="Q4_0"), q4, model=model)
    tokens = [1]
    with Model(model, EngineSettings(), 1) as loaded:
        context = loaded.context(tokens=64, outputs=1)
        while len(tokens) < 60:
            (logits,) = next(context.logits([*tokens, 0], len(tokens)))
            logits[tokens] = -np.inf  # or a random model repeats itself
            tokens.append(int(logits.argmax()))
    ids = write_manifest(folder / "ids", [tokens], 10)
    embedded = measure(folder / "embedded", model, q4, ids)[0]["it"].candidates[0]
    program = str(install(folder / "strata_window_cli", "strata_window_cli"))
    strata = {"preset": "strata", "program": program, "ple_gguf": str(model), "n_expert": 4}
    return SimpleNamespace(model=model, q4=q4, ids=ids, embedded=embedded, strata=strata)


def score(files, folder, **changes):
    """The reference runs on the embedded engine."""
    engine = files.strata | changes
    return measure(folder, files.model, files.q4, files.ids, engine=engine, reference_engine={})


def test_a_command_engine_gives_the_figures_of_the_engine_behind_it(files, tmp_path, monkeypatch):
    monkeypatch.setattr(forward, "LOGITS_AT_ONCE", 264 * 7)
    metrics, paths = measure(tmp_path, files.model, files.q4, files.ids, engine=files.strata)
    (found,) = metrics["it"].candidates
    assert found.mean_kld == pytest.approx(files.embedded.mean_kld, rel=1e-3)
    assert found.perplexity == pytest.approx(files.embedded.perplexity, rel=1e-3)
    shifted = metrics["it/reference"].shifted_losses
    assert min(shifted.earlier, shifted.later) > 1
    assert WorstTokens.model_validate_json(paths["it"].read_bytes()).candidates["candidate"]


@pytest.mark.parametrize(
    ("first_row", "dtype"), [("first-generated", "bfloat16"), ("start", "float16")]
)
def test_any_layout_scores_the_same_tokens(files, tmp_path, first_row, dtype):
    env = {"STAND_IN_FIRST_ROW": first_row, "STAND_IN_DTYPE": dtype, "STAND_IN_HEADER": "LOGITS1"}
    dump = {"first_row": first_row, "dtype": dtype, "header_bytes": 7}
    (found,) = score(files, tmp_path, env=env, dump=dump)[0]["it"].candidates
    assert found.tokens == 50
    assert found.mean_kld == pytest.approx(files.embedded.mean_kld, rel=0.02)


def test_rows_that_are_off_by_one_are_caught_either_way(files, tmp_path):
    with pytest.raises(StageFailed, match=r'offset \+1 .* "first-generated"'):
        score(files, tmp_path, env={"STAND_IN_FIRST_ROW": "first-generated"})
    with pytest.raises(StageFailed, match=r'offset -1 .* "last-prompt"'):
        score(files, tmp_path, dump={"first_row": "first-generated"})
    dump = {"first_row": "first-generated", "check_alignment": False}
    assert score(files, tmp_path, dump=dump)[0]["it/score/candidate"].shifted_losses.earlier < -1


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('head -c 53856 /dev/zero > "$3"', "53,856 bytes .* 51 rows and 0 bytes.* take 52,800"),
        ('head -c 52799 /dev/zero > "$3"', "49 rows and 1,055 bytes"),
        ("true", "wrote no logits for the window w0"),
        ("head -c 52800 /dev/zero | LC_ALL=C tr '\\0' '\\377' > \"$3\"", "w0, position 10: .*NaN"),
        ('cat "$2"; exit 7', r"^engine exited with status 7\.$"),
        ("kill -9 $$", "ended by a signal"),
    ],
)
def test_a_faulty_run_is_refused(files, tmp_path, body, cause):
    engine = {"argv": [str(write_script(tmp_path / "engine", body)), *SHELL]}
    with pytest.raises(StageFailed, match=cause):
        measure(tmp_path, files.model, files.q4, files.ids, engine=engine)


def test_an_earlier_dump_is_never_taken_for_the_next(files, tmp_path):
    body = '[ -e "$0.ran" ] || head -c 1056 /dev/zero > "$3"; touch "$0.ran"'
    engine = {"argv": [str(write_script(tmp_path / "engine", body)), *SHELL]}
    ids = write_manifest(tmp_path / "ids", [[1, 2], [3, 4]], 1)
    with pytest.raises(StageFailed, match="no logits for the window w1"):
        measure(tmp_path, files.model, files.q4, ids, engine=engine)


def test_what_the_engine_cannot_be_given_is_refused(files, tmp_path):
    with pytest.raises(BadInput, match="absent cannot run"):
        score(files, tmp_path, program="absent")
    ids = write_ids(tmp_path / "ids.txt", [1, 2, 3, 264])
    with pytest.raises(BadInput, match="264 is outside the vocabulary"):
        measure(tmp_path, files.model, files.q4, ids, engine=files.strata, token_ids=True, ctx=4)
    model = shutil.copy(files.model, tmp_path / "model.gguf")
    write(tmp_path / "model.gguf.experts", "never hashed")
    with pytest.raises(BadInput, match=r'side = \[".experts"\]'):
        measure(tmp_path, model, files.q4, files.ids, engine=files.strata)


def test_a_file_is_its_own_reference_with_the_bonus_off(files, project, monkeypatch):
    monkeypatch.setenv("STRATA_METAL_MOCE_BONUS", "1")  # it must not reach the reference
    project.write("kernels/moe.metal", "kernel")
    project.plan(f"""
        inputs = {{ model = "{files.q4}", ids = "{files.ids}", kernels = "kernels" }}
        [engines.strata]
        preset = "strata"
        program = "{files.strata["program"]}"
        ple_gguf = "{files.model}"
        n_expert = 4
        inputs = "kernels"
        [stages.bonus]
        kind = "kld"
        engine = "strata"
        reference = "model"
        candidates = "model"
        text = "ids"
        variants.on.env.STRATA_METAL_MOCE_BONUS = 1
        variants.zero.env.STRATA_METAL_MOCE_BONUS = 0
    """)
    project("run")
    on, zero = project.records()[-1]["metrics"]["candidates"]
    assert (on["name"], zero["name"]) == ("model@on", "model@zero")
    assert on["mean_kld"] > 1e-4
    assert zero["mean_kld"] == 0
    project.write("kernels/moe.metal", "another kernel")
    assert "bonus/score/model@on" in {cause["stage"] for cause in project.causes()}


def test_speed_leaves_out_the_warm_up_and_voids_a_figure_with_a_gap(files, tmp_path):
    body = """echo x >> "$0.runs"; n=$(wc -l < "$0.runs" | tr -d ' ')
        [ $n = 3 ] || echo "load $n ms" >&2
        echo '{"decode": {"rate": '$((n * n * SCALE))'}}'"""
    engine = {
        "argv": [str(write_script(tmp_path / "engine", body)), *SHELL[:2]],
        "metrics": {"rate": "$.decode.rate", "load": r"load (\d+)"},
    }
    stage = SingleStream(model="model", text="ids", engine=engine, runs=3, env={"SCALE": 10})
    found = run_steps(stage, tmp_path, model=files.q4, ids=files.ids)[0]["it"]
    assert found["rate"] == {"median": 90, "min": 40, "max": 160, "spread": 120 / 90}
    assert found["load"] is None
    assert (found["prompt_tokens"], found["generated_tokens"]) == (10, 50)
    assert found["wall_seconds"]["min"] > 0


def test_text_is_cut_for_an_architecture_that_the_embedded_engine_lacks(files, tmp_path):
    header, text = read_header(files.model), sample_text(1, 50) + " é日本"
    metadata = {**header.metadata.encoded, "general.architecture": encode_value("newest")}
    newest = write_gguf(tmp_path / "newest.gguf", metadata, header.tensors.values())
    with pytest.raises(BadInput, match="newest"):
        Tokenizer(newest)
    stage = Windows(text="text", tokenizer="model", ctx=None)
    run_step(stage, tmp_path / "windows", text=write(tmp_path / "text", text), model=newest)
    tokens = WindowSet.read(tmp_path / "windows").tokens
    assert tokens.tolist() == Tokenizer(files.model).encode(text).tolist()
    assert b"".join(map(stored_spelling(newest), tokens)).decode() == text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"engine": {"argv": ["e", *SHELL, "{n_gens}"]}}, 'placeholder. Did you mean "n_gen"'),
        ({"engine": {"argv": ["e", *SHELL[1:]]}}, "engine: argv must hold {model}"),
        ({"engine": {"argv": ["e", *SHELL[:2]]}}, "must hold {logits}"),
        ({"engine": {"env": {}}}, 'engine: the key "argv" is missing'),
        ({"engine": {"preset": "stratta"}}, 'Did you mean "strata"'),
        ({"engine": {"preset": "strata", "n_expert": 4}}, 'engine: the key "ple_gguf" is missing'),
        (
            {"engine": {"gpu_layer": 1}},
            'engine: unknown key "gpu_layer". Did you mean "gpu_layers"',
        ),
        ({"engine": {"argv": ["e", *SHELL]}, "variants": {"x": {"dump": {}}}}, "are env, args"),
        ({"engine": {"argv": ["e", *SHELL]}, "variants": {"x": {"env": {"A": ""}}}}, "changes no"),
        ({"reference_engine": {"preset": "llama-perplexity"}}, "must run both"),
        ({"engine": {"preset": "llama-perplexity"}, "prompt": 256}, "prompt = 257"),
        ({"engine": {"preset": "llama-perplexity"}, "spacing": "even"}, "takes no spacing"),
    ],
)
def test_a_mistake_in_an_engine_table_is_named(settings, cause):
    with pytest.raises(BadInput, match=cause):
        validated(Kld, {"reference": "r", "candidates": "a", "text": "t"} | settings, "stages.it")
