import hashlib
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import ValidationError
from scipy.special import log_softmax

from quantledger.errors import BadInput, Refused, StageFailed
from quantledger.formats.gguf_data import dequantize, tensor_bytes
from quantledger.formats.gguf_header import read_header, read_tensors
from quantledger.formats.replacements import BASE_KEY, ReplacementWriter
from quantledger.kernels import solver
from quantledger.runners import engine
from quantledger.runners.engine import capi
from quantledger.schemas.engine import EngineSettings
from quantledger.schemas.resources import Limits
from quantledger.stages.base import Job
from quantledger.stages.calibration import calibration_windows
from quantledger.stages.heal import Heal
from quantledger.stages.heal_tensors import HealTensors
from quantledger.stages.healing import fitting, memory, pairing, streams
from quantledger.stages.healing.first_tokens import FirstTokens
from quantledger.stages.healing.run import surveyed
from quantledger.stages.healing.samples import Product, Routing
from quantledger.stages.quantize import Quantize
from quantledger.stages.transplant import Transplant
from tests.latent_attention import write_latent_attention_model
from tests.measuring import run_steps, write
from tests.recurrent import STATE_VALUES, write_recurrent_model
from tests.tiny_models import ARCHITECTURES, sample_text, write_tiny_model

CTX, TOKENS = 64, 2048
IDLE = SimpleNamespace(wants=lambda node: False)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write(tmp_path_factory.mktemp("text") / "calibration.txt", sample_text(0, 1500))


@pytest.fixture(scope="module")
def make(tmp_path_factory, text):
    """A reference and its quant, which has an importance matrix from the calibration text."""

    @cache
    def make(architecture="llama", quant_type="Q4_0", overrides=(), **shape):
        folder = tmp_path_factory.mktemp(architecture)
        reference = write_tiny_model(folder / "reference.gguf", architecture, **shape)
        stage = Quantize(
            model="reference",
            type=quant_type,
            tensor_types=list(overrides),
            calibration="text",
            ctx=CTX,
            tokens=TOKENS,
        )
        quant = run_steps(stage, folder, reference=reference, text=text)[1]["it"]
        return SimpleNamespace(reference=reference, quant=quant)

    return make


def config(kind=Heal, **settings):
    defaults = {"model": "quant", "reference": "reference", "calibration": "text"}
    return kind(**defaults | {"ctx": CTX, "tokens": TOKENS} | settings)


@pytest.fixture
def heal(tmp_path_factory, text):
    def heal(models, text=text, **settings):
        folder = tmp_path_factory.mktemp("healed")
        metrics, paths = run_steps(config(**settings), folder, text=text, **vars(models))
        solved = {tensor.name: tensor for tensor in metrics["it/tensors"].tensors}
        return SimpleNamespace(
            path=paths["it"],
            donor=paths["it/tensors"],
            metrics=metrics["it/tensors"],
            solved=solved,
        )

    return heal


def logits(path, windows, tap=None, **settings):
    with engine.Model(path, EngineSettings(**settings), 2) as model:
        context = model.context(
            tokens=windows.size, sequences=len(windows), outputs=windows.size, tap=tap
        )
        return context.run_together(windows, np.ones(windows.shape, bool)).astype(np.float64)


def kld_ratio(models, healed):
    """Healed over baseline, on text that neither has seen."""
    windows = engine.Tokenizer(models.reference).encode(sample_text(1, 400))[:1024].reshape(-1, CTX)
    wanted, before, after = (
        log_softmax(logits(path, windows), axis=1)
        for path in (models.reference, models.quant, healed.path)
    )
    return (np.exp(wanted) * (wanted - after)).sum() / (np.exp(wanted) * (wanted - before)).sum()


def changed(one, other):
    before, after = read_tensors(one), read_tensors(other)
    assert one.stat().st_size == other.stat().st_size
    assert [t.type_id for t in before.values()] == [t.type_id for t in after.values()]
    return {n for n in before if not np.array_equal(*map(tensor_bytes, (before[n], after[n])))}


def edited(source, target, name, edit):
    """A copy of a model in which `edit` has changed one tensor's bytes in place."""
    data, info = bytearray(source.read_bytes()), read_tensors(source)[name]
    edit(np.frombuffer(data, np.uint8, info.size, info.offset))
    target.write_bytes(data)
    return target


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_comes_closer_on_held_out_text(make, heal, architecture):
    models = make(architecture)

    healed = heal(models)

    assert kld_ratio(models, healed) < 0.7
    matrices = {n for n, t in read_tensors(models.quant).items() if t.type_id and "embd" not in n}
    assert healed.solved.keys() == matrices
    assert changed(models.quant, healed.path) == {n for n, t in healed.solved.items() if t.replaced}
    assert all(t.replaced == (t.error_after < t.error_before) for t in healed.solved.values())


@pytest.mark.parametrize(
    "quant_type", ["Q2_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", "Q2_K", "Q3_K_M", "Q4_K_M"]
)
def test_every_type_comes_closer_on_held_out_text(make, heal, quant_type):
    models = make("llama", quant_type, width=256, feed_forward=256, layers=1)
    assert kld_ratio(models, heal(models)) < 0.5


@pytest.mark.parametrize(
    ("architecture", "writers"),
    [
        ("llama", {"attn_output", "ffn_down"}),
        ("gpt2", {"attn_output", "ffn_down"}),
        ("gemma2", set()),
        ("granitemoe", {"attn_output"}),
        ("qwen2moe", {"attn_output", "ffn_down_shexp"}),
    ],
)
def test_weights_that_add_to_the_residual_stream_are_fitted_there(
    make, heal, architecture, writers
):
    solved = heal(make(architecture)).solved
    found = {name for name, tensor in solved.items() if tensor.measured_at == "residual"}
    assert found == {f"blk.{layer}.{name}.weight" for layer in (0, 1) for name in writers}


@pytest.mark.parametrize("scope", [".*", r"^output\.|blk\.1\.(attn_output|ffn_up)"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "phi3", "granitemoe", "qwen2moe"])
def test_the_student_stream_is_the_healed_model(
    make, heal, text, tmp_path, monkeypatch, architecture, scope
):
    """The error reported at the head is that of the finished file, run by the engine alone."""
    monkeypatch.setattr(fitting, "FADING", 0)
    models = make(architecture, tied=False)
    healed = heal(models, tensors=scope)
    # As floats, because the engine would round the activations that meet a quantized weight.
    widen = Quantize(model="model", type="F32", allow_requantize=True)
    floats = run_steps(widen, tmp_path, model=healed.path)[1]["it"]
    windows = calibration_windows([text], engine.Tokenizer(floats), CTX, TOKENS // CTX)

    tap = None if architecture == "gpt2" else FirstTokens(IDLE, CTX)
    wanted, found = logits(models.reference, windows, tap), logits(floats, windows, tap)

    head = healed.solved["output.weight"]
    error = np.square(wanted - found).sum() / np.square(wanted).sum()
    assert min(head.error_after, head.error_before) == pytest.approx(error, rel=0.02)


@pytest.mark.parametrize("flash_attention", [True, False])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_the_end_of_a_window_becomes_first_tokens(make, architecture, flash_attention):
    windows = np.random.default_rng(0).integers(0, 256, (3, CTX), np.int32)

    def run(windows, tap=None):
        found = logits(make(architecture).reference, windows, tap, flash_attention=flash_attention)
        return found.reshape(*windows.shape, -1)

    found = run(windows, FirstTokens(IDLE, CTX))

    alone = run(windows[:, -4:].reshape(-1, 1)).reshape(3, 4, -1)
    np.testing.assert_allclose(found[:, -4:], alone, atol=0.03)
    np.testing.assert_allclose(found[:, :-4], run(windows)[:, :-4], atol=0.03)


@pytest.mark.parametrize("routed", [False, True])
def test_the_drift_of_massive_tokens_does_not_spoil_the_fit_to_the_others(routed):
    rng = np.random.default_rng(0)
    teacher = rng.normal(size=(2000, 64)).astype(np.float32)
    teacher[:40, 0] = 5000
    student = teacher.copy()
    student[:40, 0] *= rng.uniform(0.2, 1.8, 40)
    inputs = np.concatenate([teacher, student])
    site = (
        Routing(inputs[:, None], np.zeros((4000, 1), int), None, True)
        if routed
        else Product(inputs)
    )
    weights = rng.normal(size=(8, 64)).astype(np.float32)

    sample = site.sample(0)
    change = sample.hessian.absorb(sample.pull(slice(None), weights))

    assert np.abs(change[:, 1:]).max() < 0.01


def test_tensors_in_a_devices_memory_give_the_same_bytes(make, heal, monkeypatch):
    on_host = heal(make("qwen2moe"))
    monkeypatch.setattr(capi.nodes, "_is_host", lambda buffer: False)
    assert heal(make("qwen2moe")).donor.read_bytes() == on_host.donor.read_bytes()


def test_wide_experts_are_solved_in_turn_to_the_same_effect(make, heal, monkeypatch):
    def errors():
        solved = heal(make("granitemoe"), tensors=r"blk\.0\..*_exps").solved
        return [tensor.error_after for tensor in solved.values()]

    side_by_side = errors()
    monkeypatch.setattr(solver, "NARROW", 0)

    assert errors() == pytest.approx(side_by_side, rel=0.01)


def test_a_shared_expert_alone_absorbs_the_error_of_the_others(make, heal):
    models = make("qwen2moe", "Q8_0", ("_exps=Q2_0",))

    healed = heal(models, tensors="ffn_down_shexp")

    assert changed(models.quant, healed.path) == {f"blk.{n}.ffn_down_shexp.weight" for n in (0, 1)}
    assert kld_ratio(models, healed) < 0.95
    assert {tensor.reason for tensor in healed.metrics.untouched} == {"scope"}


def test_experts_that_no_token_reaches_fall_back_to_the_prior(make, heal):
    models = make("granitemoe", "Q8_0", ("_exps=Q2_0",), experts=32)

    healed = heal(models, ctx=4, tokens=4, tensors="_exps")

    for name, tensor in healed.solved.items():
        assert tensor.coverage.never_routed >= 32 - 4 * 2
        assert tensor.coverage.mostly_prior == tensor.coverage.experts == 32
        wanted, before, after = (
            dequantize(read_tensors(path)[name])
            for path in (models.reference, models.quant, healed.path)
        )
        errors = [np.square(each - wanted).sum(axis=(1, 2)) for each in (before, after)]
        assert (errors[1] < errors[0]).all()


def test_method_scales_helps_and_the_full_method_helps_more(make, heal):
    models = make("llama", "Q2_0")
    full, scales = (kld_ratio(models, heal(models, method=way)) for way in ("full", "scales"))
    assert full < scales < 0.8


def test_other_types_and_embeddings_stay_untouched_and_are_listed(make, heal):
    models = make("llama", "Q4_0", ("attn_q=IQ3_S",), width=256, feed_forward=256, layers=1)

    healed = heal(models)

    listed = {(t.name, t.type, t.reason) for t in healed.metrics.untouched}
    assert listed == {
        ("token_embd.weight", "Q4_0", "embedding"),
        ("blk.0.attn_q.weight", "IQ3_S", "type"),
    }
    assert not changed(models.quant, healed.path) & {name for name, *_ in listed}


def test_the_same_inputs_give_the_same_bytes_bound_to_the_base(make, heal):
    models = make("qwen2moe")

    first, second = heal(models), heal(models)

    assert first.donor.read_bytes() == second.donor.read_bytes()
    assert first.metrics == second.metrics
    digest = hashlib.sha256(models.quant.read_bytes()).hexdigest()
    assert read_header(first.donor).metadata[BASE_KEY] == digest


def test_a_tensor_that_would_not_improve_is_kept(make, heal):
    models = make()
    again = SimpleNamespace(reference=models.reference, quant=heal(models).path)

    with pytest.raises(Refused, match="could be improved"):
        heal(again, method="scales", tensors="attn_q")


def test_a_large_head_in_slabs_and_few_output_rows(make, heal, monkeypatch):
    models = make()
    monkeypatch.setattr(pairing, "SLAB", 64 * 50)
    monkeypatch.setattr(memory, "_LOGITS", 1)
    assert kld_ratio(models, heal(models)) < 0.7


def test_channels_that_are_always_zero(make, heal, tmp_path):
    def silence(data):
        data.view(np.float32)[:40] = 0

    name = "blk.0.ffn_norm.weight"
    files = {role: edited(at, tmp_path / role, name, silence) for role, at in vars(make()).items()}
    models = SimpleNamespace(**files)

    assert kld_ratio(models, heal(models)) < 0.7


def test_a_quantized_reference_is_labelled(make, heal):
    models = SimpleNamespace(reference=make("llama", "Q8_0").quant, quant=make().quant)
    assert heal(models).metrics.reference_quantized
    assert not heal(make()).metrics.reference_quantized


def job_for(models, text, folder, progress=lambda *_: None, **more):
    paths = vars(models) | {"text": text}
    artifacts = {"quant": SimpleNamespace(sha256="0" * 64)}
    return Job(paths, artifacts, folder / "out", folder, 2, progress, **more)


def test_progress_rises_to_its_total(make, text, tmp_path):
    seen = []

    metrics = config(HealTensors).run(job_for(make(), text, tmp_path, lambda *at: seen.append(at)))

    assert len(seen) == len(metrics.tensors)
    assert seen == sorted(set(seen)) and seen[-1][0] == seen[-1][1]


@pytest.mark.parametrize("architecture", ["llama", "qwen2moe"])
def test_only_lost_and_damaged_tensors_are_solved_again(
    make, text, tmp_path, monkeypatch, architecture
):
    job = job_for(make(architecture), text, tmp_path, checkpoint=tmp_path / "checkpoint")
    metrics, written = config(HealTensors).run(job), job.output.read_bytes()
    lost, cut, flipped, empty = (job.checkpoint / f"{place}.npz" for place in (2, 4, 7, 9))
    lost.unlink()
    cut.write_bytes(cut.read_bytes()[:-100])
    flipped.write_bytes(flipped.read_bytes()[:500] + b"wrong" + flipped.read_bytes()[505:])
    empty.write_bytes(b"")
    solved = []

    def fit(site, pairs, solver):
        solved.extend(pairs)
        return fitting.fit(site, pairs, solver)

    monkeypatch.setattr(streams, "fit", fit)

    assert config(HealTensors).run(job) == metrics
    assert job.output.read_bytes() == written
    assert len(solved) == 4


@pytest.mark.parametrize("damaged", ["reference", "quant"])
def test_nan_in_a_model_names_the_tensor(make, heal, tmp_path, damaged):
    def poison(data):
        data[:2].view(np.float16)[0] = np.nan

    files = dict(vars(make()))
    files[damaged] = edited(files[damaged], tmp_path / "bad.gguf", "blk.1.ffn_up.weight", poison)

    with pytest.raises(StageFailed, match=r"blk\.1\.ffn_up\.weight are NaN"):
        heal(SimpleNamespace(**files))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"architecture": "qwen2"}, "it is llama, not qwen2"),
        ({"layers": 3}, r"only one of them has blk\.2\."),
        ({"feed_forward": 64}, "has the shape"),
        ({"seed": 1}, "holds other values"),
        ({"merges": ("x y",)}, "different vocabularies"),
    ],
)
def test_the_wrong_reference_is_refused_before_any_step(make, tmp_path, other, cause):
    reference = write_tiny_model(tmp_path / "other.gguf", **other)
    with pytest.raises(BadInput, match=cause):
        config().check({"quant": make().quant, "reference": reference})


def test_swapped_models_are_refused(make):
    with pytest.raises(BadInput, match="swapped"):
        config().check({"quant": make().reference, "reference": make().quant})


def test_a_quantized_tensor_that_is_not_multiplied_by_is_refused_by_name(make, heal, tmp_path):
    models, name = make(), "blk.1.ffn_norm.weight"
    tensors = read_tensors(models.quant)
    packed = engine.quantize_chunk(8, dequantize(tensors[name]))
    digest = hashlib.sha256(models.quant.read_bytes()).hexdigest()
    with ReplacementWriter(tmp_path / "donor.gguf", digest) as writer:
        writer.add(name, 8, tensors[name].shape, packed)
    retype = Transplant(base="base", donor="donor", tensors=name)
    odd = run_steps(retype, tmp_path, base=models.quant, donor=tmp_path / "donor.gguf")[1]["it"]

    with pytest.raises(BadInput, match=rf"reads {name} through MUL "):
        heal(SimpleNamespace(reference=models.reference, quant=odd))


def test_a_graph_that_multiplies_head_by_head_is_refused_by_name(heal, tmp_path):
    reference = write_latent_attention_model(tmp_path / "reference.gguf")
    stage = Quantize(model="reference", type="Q4_0")
    quant = run_steps(stage, tmp_path, reference=reference)[1]["it"]

    with pytest.raises(BadInput, match=r"reads blk\.0\.attn_[kv]_b\.weight through MUL_MAT"):
        heal(SimpleNamespace(reference=reference, quant=quant))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensors": "ffn_sideways"}, "matches ffn_sideways"),
        ({"tensors": "token_embd"}, "nothing to heal"),
        ({"ctx": 2048}, "more than the 1024 tokens"),
    ],
)
def test_settings_that_do_not_suit_the_model(make, heal, settings, cause):
    with pytest.raises(BadInput, match=cause):
        heal(make(), **settings)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensors": "("}, "not a regular expression"),
        ({"tokens": CTX - 1}, "1 to 128 windows"),
        ({"tokens": 129 * CTX}, "1 to 128 windows"),
    ],
)
def test_settings_that_suit_no_model(settings, cause):
    with pytest.raises(ValidationError, match=cause):
        config(**settings)


def test_text_shorter_than_a_window_is_refused(make, heal, tmp_path):
    with pytest.raises(BadInput, match="too short"):
        heal(make(), text=write(tmp_path / "short.txt", "a few words"))


def survey_of(models, text, folder):
    with surveyed(config(HealTensors), job_for(models, text, folder)) as (_, graph):
        return graph


def test_a_model_that_expects_a_first_token(make, heal):
    models = make(add_bos=True)
    assert kld_ratio(models, heal(models)) < 0.7


def test_a_recurrent_model_heals_and_its_state_is_counted(heal, text, tmp_path):
    reference = write_recurrent_model(tmp_path / "mamba.gguf")
    quant = run_steps(Quantize(model="model", type="Q4_0"), tmp_path, model=reference)[1]["it"]
    models = SimpleNamespace(reference=reference, quant=quant)

    graph = survey_of(models, text, tmp_path)

    assert (graph.cache_width, graph.state_width, graph.mask_restarts) == (0, STATE_VALUES, False)
    assert kld_ratio(models, heal(models)) < 0.9


def test_experts_have_their_router_and_only_the_last_reads_the_others(make, text, tmp_path):
    uses = survey_of(make("qwen2moe"), text, tmp_path).uses

    routed = {use.pair.name for use in uses if use.router}
    assert routed == {use.pair.name for use in uses if use.pair.experts > 1}
    reading = {use.pair.name for use in uses if use.reads_experts}
    assert reading == {f"blk.{layer}.ffn_down_exps.weight" for layer in (0, 1)}


def test_one_routed_token_does_not_decide_an_experts_gain():
    rng = np.random.default_rng(0)
    student = rng.normal(size=(500, 1, 64)).astype(np.float32)
    choices = np.tile(np.arange(500) == 0, 2).astype(int)[:, None]
    weights = rng.normal(size=(8, 64)).astype(np.float32)
    sample = Routing(np.concatenate([3 * student, student]), choices, None, False).sample(1)

    problem = solver.Problem(sample.hessian, weights, sample.pull(slice(None), weights))

    assert problem.best_gain(weights) == pytest.approx(1, abs=0.05)


def test_work_past_the_memory_limit_is_refused_with_a_count_that_fits(make, heal, text, tmp_path):
    limits = Limits(max_memory=heal(make(), tokens=TOKENS // 2).metrics.estimated_memory)

    with pytest.raises(BadInput, match=f"tokens = {TOKENS // 2} fits"):
        config(HealTensors).run(job_for(make(), text, tmp_path, limits=limits))

    assert not list(tmp_path.iterdir())
