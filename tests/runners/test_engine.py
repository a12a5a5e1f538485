import ctypes
import gc
import subprocess
import sys

import gguf
import numpy as np
import psutil
import pytest
from scipy.special import softmax
from scipy.stats import entropy

from quantledger.errors import BadInput, StageFailed
from quantledger.runners import engine
from quantledger.runners.engine import Finished, Model, Tokenizer, capi
from quantledger.runners.engine.capi import devices, nodes
from quantledger.runners.engine.capi.library import llama
from quantledger.schemas.engine import EngineSettings
from tests.tiny_models import ARCHITECTURES, sample_text, write_tiny_model

WINDOWS = np.random.default_rng(0).integers(0, 256, (3, 40), dtype=np.int32)
ALL = np.ones(WINDOWS.shape, bool)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("engine") / "tiny.gguf")


def load(path, **settings):
    return Model(path, EngineSettings(**settings), 1)


def logits(path, tokens, first=1, outputs=64, **options):
    with (
        load(path) as model,
        model.context(tokens=len(tokens), outputs=outputs, **options) as context,
    ):
        return [chunk.copy() for chunk in context.logits(tokens, first)]


def together(path, tap=None):
    with load(path) as model:
        context = model.context(tokens=WINDOWS.size, sequences=3, outputs=WINDOWS.size, tap=tap)
        return context.run_together(WINDOWS, ALL).copy()


class OnWeight:
    def __init__(self, name, visit):
        self.name, self.visit = name, visit

    def wants(self, node):
        return node.op.startswith("MUL_MAT") and node.sources[0].name.startswith(self.name)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_windows_run_together_give_the_logits_of_each_alone(tmp_path, architecture):
    path = write_tiny_model(tmp_path / "m.gguf", architecture)
    batch = together(path).reshape(3, 40, -1)
    for window, rows in zip(WINDOWS, batch, strict=True):
        np.testing.assert_allclose(np.concatenate(logits(path, window)), rows[:-1], atol=0.03)
    spread = entropy(softmax(batch, axis=-1), axis=-1).mean()
    assert 1.5 < spread < np.log(batch.shape[-1]) - 0.2


@pytest.mark.parametrize(("first", "outputs", "batch"), [(1, 7, 40), (25, 4, 8), (39, 1, 40)])
def test_logits_come_in_bounded_chunks_for_the_scored_positions(tiny, first, outputs, batch):
    whole = np.concatenate(logits(tiny, WINDOWS[0]))
    chunks = logits(tiny, WINDOWS[0], first, outputs, batch=batch)
    assert max(map(len, chunks)) <= outputs
    np.testing.assert_allclose(np.concatenate(chunks), whole[first - 1 :], atol=0.03)


def test_a_context_forgets_the_window_before(tiny):
    with load(tiny) as model, model.context(tokens=40, outputs=40) as context:
        first, _, again = (next(context.logits(WINDOWS[i], 1)).copy() for i in (0, 1, 0))
    np.testing.assert_array_equal(first, again)


@pytest.mark.parametrize("text", ["", " the\r\n\tend\0", "日本語 🙂", sample_text(0, 200)])
def test_any_text_survives_the_tokenizer(tiny, text):
    tokenizer = Tokenizer(tiny)
    assert b"".join(map(tokenizer.piece, tokenizer.encode(text))).decode() == text


def test_chat_markers_are_special_tokens_and_bos_is_left_to_the_caller(tiny, tmp_path):
    tokenizer = Tokenizer(write_tiny_model(tmp_path / "bos.gguf", add_bos=True))
    assert (tokenizer.bos, Tokenizer(tiny).bos) == (256, None)
    assert tokenizer.encode("<|im_start|>a<|im_end|>").tolist() == [257, 97, 258]
    assert tokenizer.chat_prompt("Hi") == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("token", [-1, 264, 2**32 + 5])
def test_a_token_outside_the_vocabulary_is_bad_input(tiny, token):
    with pytest.raises(BadInput, match=f"{token} is outside the vocabulary of .*tiny.gguf"):
        logits(tiny, np.array([1, 2, token]))
    with pytest.raises(BadInput, match="outside the vocabulary"):
        Tokenizer(tiny).piece(token)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda data: b"not a model", "magic"),
        (lambda data: data[:-5000], "not within the file bounds"),
        (lambda data: data.replace(b"llama", b"lxama"), "unknown model architecture"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"), "blk.1.ffn_up"),
    ],
)
def test_a_model_that_cannot_load_gives_the_engines_reason(tiny, tmp_path, capfd, damage, reason):
    path = tmp_path / "bad.gguf"
    path.write_bytes(damage(tiny.read_bytes()))
    with pytest.raises(BadInput, match=f"bad.gguf: .*{reason}"):
        load(path)
    assert capfd.readouterr() == ("", "")


def test_a_closed_model_is_an_error_and_not_a_crash(tiny):
    with load(tiny) as model:
        context = model.context(tokens=40, outputs=40)
    with pytest.raises(ValueError, match="closed"):
        next(context.logits(WINDOWS[0], 1))


def test_a_collected_context_is_freed_before_its_weights(tiny, monkeypatch):
    gc.collect()
    freed = []
    for name in ("llama_free", "llama_model_free"):
        free = getattr(llama, name)
        monkeypatch.setattr(llama, name, lambda at, f=free, n=name: freed.append(n) or f(at))
    tap = OnWeight("blk.", print)
    tap.context = load(tiny).context(tokens=8, outputs=1, tap=tap)
    freed.clear()
    del tap
    gc.collect()
    gc.collect()
    assert freed == ["llama_free", "llama_model_free"]


def test_a_model_that_sees_later_tokens_is_refused(tmp_path, monkeypatch):
    def with_full_attention(writer, size):
        writer.add_uint32("llama.block_count", size)
        writer.add_causal_attention(False)

    monkeypatch.setattr(gguf.GGUFWriter, "add_block_count", with_full_attention)
    with pytest.raises(BadInput, match="from the earlier ones alone"):
        logits(write_tiny_model(tmp_path / "m.gguf"), WINDOWS[0])


def test_more_than_a_context_holds_is_refused(tiny):
    with load(tiny) as model:
        with pytest.raises(ValueError, match="120 rows of logits"):
            model.context(tokens=120, sequences=3, outputs=9).run_together(WINDOWS, ALL)
        with pytest.raises(BadInput, match="1 to 256 sequences"):
            model.context(tokens=1000, sequences=257, outputs=1)


def test_a_window_longer_than_a_table_of_positions_is_bad_input(tiny, tmp_path):
    tokens = np.zeros(1100, np.int32)
    assert len(np.concatenate(logits(tiny, tokens, first=1090))) == 10
    with pytest.raises(BadInput, match="knows 1024 positions, but a window has 1100"):
        logits(write_tiny_model(tmp_path / "m.gguf", "gpt2"), tokens)


@pytest.fixture(params=["host", "device"])
def memory(request, monkeypatch):
    """With no GPU at hand, host memory goes through the calls that device memory needs."""
    if request.param == "device":
        monkeypatch.setattr(nodes, "_is_host", lambda buffer: False)


def test_a_tap_reads_the_operands_of_each_experts_product(tmp_path, memory):
    seen = []

    def visit(node):
        weight, inputs, routes = (source.read()[0] for source in node.sources)
        expected = np.einsum("tsmk,tsk->tsm", weight.astype(np.float32)[routes[0]], inputs)
        np.testing.assert_allclose(node.read()[0], expected, atol=0.01)
        seen.append(node.shape)

    together(
        write_tiny_model(tmp_path / "m.gguf", "qwen2moe"), OnWeight("blk.0.ffn_down_ex", visit)
    )
    assert seen == [(1, 120, 2, 64)]


def test_what_a_tap_writes_reaches_only_those_rows(tiny, memory):
    def visit(node):
        with node.rewriting() as rows:
            rows[80:] = 0

    tap = OnWeight("blk.0.ffn_down", visit)
    changed = np.abs(together(tiny, tap) - together(tiny)).max(axis=1) > 1e-4
    assert changed.tolist() == [False] * 80 + [True] * 40


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_in_a_tap_is_raised_and_ends_its_visits(tiny, error):
    visits = []

    def visit(node):
        visits.append(node.name)
        raise error

    with pytest.raises(error):
        together(tiny, OnWeight("blk.", visit))
    assert len(visits) == 1


def test_a_finished_tap_skips_the_logits_and_the_context_still_works(tiny):
    def finish(node):
        raise Finished

    tap = OnWeight("blk.1", finish)
    with load(tiny) as model:
        context = model.context(tokens=120, sequences=3, outputs=120, tap=tap)
        assert context.run_together(WINDOWS, ALL).size == 0
        tap.name = "nothing"
        np.testing.assert_allclose(context.run_together(WINDOWS, ALL), together(tiny), atol=1e-5)


def test_a_batch_that_the_engine_reorders_is_refused_when_tapped(tiny):
    with load(tiny) as model:
        context = model.context(tokens=8, sequences=2, outputs=4, tap=OnWeight("blk.", print))
        with pytest.raises(StageFailed, match="one batch"):
            context.decode(*np.int32([[1, 2, 3, 4], [0, 0, 1, 1], [0, 1, 0, 1]]), np.ones(4, bool))


@pytest.mark.parametrize(
    ("gpu_bytes", "asked", "applied"), [(10**9, -1, -1), (10**5, -1, 0), (10**5, 1, 1)]
)
def test_a_model_too_large_for_the_gpu_stays_on_the_cpu(
    tiny, monkeypatch, gpu_bytes, asked, applied
):
    monkeypatch.setattr(capi, "gpu_memory", lambda: gpu_bytes)
    assert load(tiny, gpu_layers=asked).gpu_layers == applied


CARD = devices.Device(devices.GPU, "CUDA", 24, b"0000:01:00.0")
INTEGRATED = devices.Device(devices.INTEGRATED_GPU, "Vulkan", 32, b"Vulkan1")


@pytest.mark.parametrize(
    ("found", "usable"),
    [
        ([CARD, CARD._replace(identity=b"0000:02:00.0")], 48),
        ([CARD, CARD._replace(backend="Vulkan")], 24),
        ([CARD, INTEGRATED], 24),
        ([INTEGRATED, INTEGRATED._replace(backend="ROCm")], 32),
    ],
)
def test_only_the_gpus_that_the_engine_would_use_count(monkeypatch, found, usable):
    monkeypatch.setattr(devices, "devices", lambda: found)
    assert capi.gpu_memory() == usable


def test_the_properties_of_the_real_cpu_device_are_read():
    (cpu,) = (device for device in devices.devices() if device.kind == devices.CPU)
    assert (cpu.backend, cpu.identity) == ("CPU", b"CPU")
    assert cpu.memory == pytest.approx(psutil.virtual_memory().total, rel=0.01)


def test_another_tensor_layout_is_refused(monkeypatch):
    fields = list(nodes._Tensor._fields_)
    fields.insert(2, ("inserted", ctypes.c_int64))
    monkeypatch.setattr(nodes, "_Tensor", type("Moved", (ctypes.Structure,), {"_fields_": fields}))
    with pytest.raises(BadInput, match="lays out its tensors"):
        nodes._check_tensor_layout()


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "Q4_0", "Q6_K", "IQ4_NL", "IQ2_XXS"])
def test_ggmls_quantizers_agree_with_the_gguf_package(name):
    kind = gguf.GGMLQuantizationType[name]
    rows = np.random.default_rng(1).normal(size=(3, 512))
    packed = engine.quantize_chunk(kind, rows, np.ones(512))
    restored = engine.dequantize(kind, packed)
    np.testing.assert_allclose(restored, gguf.dequantize(packed, kind), atol=1e-6)
    assert np.linalg.norm(restored - rows) < 0.45 * np.linalg.norm(rows)


@pytest.mark.parametrize(
    ("name", "width", "reason"),
    [("Q4_K", 64, "whole blocks"), ("IQ1_S", 256, "importance"), ("I32", 8, "for weights")],
)
def test_rows_on_which_ggml_would_abort_are_refused(name, width, reason):
    with pytest.raises(ValueError, match=reason):
        engine.quantize_chunk(gguf.GGMLQuantizationType[name], np.ones((1, width)))


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_the_description_names_the_back_end_and_is_the_same_in_every_process():
    other = python("from quantledger.runners.engine import describe; print(describe())")
    assert other.stdout.strip() == str(engine.describe())
    assert engine.describe().backend.endswith("CPU")


def test_without_the_engine_the_error_gives_the_install_line():
    result = python(
        "import sys; sys.modules['llama_cpp'] = None; import quantledger.runners.engine"
    )
    assert "BadInput" in result.stderr
    assert 'pip install "quantledger[engine]"' in result.stderr
