import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantledger.errors import BadInput
from quantledger.formats.windows import WindowSet
from quantledger.runners.engine import Tokenizer
from quantledger.stages.calibration import calibration_windows
from quantledger.stages.measuring.corpus import encode_blocks
from quantledger.stages.measuring.selection import fair_shares
from quantledger.stages.windows import Windows
from tests.measuring import write, write_ids
from tests.stage_runner import run_step
from tests.tiny_models import CHAT_TEMPLATE, sample_text, write_tiny_model

CHAT = [
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "Again"},
    {"role": "assistant", "content": "yes, with a much longer reply"},
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("windows") / "model.gguf"
    return Tokenizer(write_tiny_model(path, add_bos=True, merges=("t h", "Ġ Ġ", "Ġ t", "Ċ Ċ")))


@pytest.fixture
def cut(tmp_path, tokenizer):
    def run(text, model=tokenizer.path, **settings):
        stage = Windows(text="text", tokenizer="model" if model else None, **settings)
        metrics = run_step(stage, tmp_path / "out", text=text, model=model or text)
        return metrics, list(WindowSet.read(tmp_path / "out"))

    return run


def spell(tokenizer, tokens):
    return b"".join(map(tokenizer.piece, tokens.tolist())).decode()


def names(cuts):
    return [window.name for window, _ in cuts]


def test_text_is_cut_into_consecutive_windows_that_start_with_bos(cut, tmp_path, tokenizer):
    text = write(tmp_path / "any name.md", "abcdefgHIJKLMNOpqrstuv")
    metrics, cuts = cut(text, ctx=8)
    assert [spell(tokenizer, tokens) for _, tokens in cuts] == [
        "<|endoftext|>abcdefg",
        "<|endoftext|>IJKLMNO",
    ]
    assert (names(cuts), metrics.domains, metrics.scored_tokens) == (
        ["text#1", "text#2"],
        {"text": 2},
        8,
    )
    assert [window.length for window, _ in cut(text, ctx=8, tail=True)[1]] == [8, 8, 7]


def test_a_limit_is_shared_between_domains_and_keeps_the_names(cut, tmp_path):
    for name, windows in (("long", 20), ("short", 1), ("middle", 6)):
        write_ids(tmp_path / "ids" / f"{name}.txt", range(4 * windows))
    _, first = cut(tmp_path / "ids", None, ctx=4, windows=5)
    assert names(first) == ["long#1", "long#2", "middle#1", "middle#2", "short#1"]
    _, even = cut(tmp_path / "ids", None, ctx=4, windows=5, spacing="even")
    assert names(even) == ["long#6", "long#16", "middle#2", "middle#5", "short#1"]
    assert even[0][1].tolist() == [20, 21, 22, 23]


@given(st.lists(st.integers(0, 30), min_size=1, max_size=8), st.integers(1, 100))
def test_shares_use_the_total_and_are_as_equal_as_sizes_allow(sizes, total):
    shares = fair_shares(sizes, total)
    assert sum(shares) == min(total, sum(sizes))
    for share, size in zip(shares, sizes, strict=True):
        assert share == size or max(shares) - 1 <= share < size


def test_a_domain_without_a_window_is_refused_and_short_records_are_counted(cut, tmp_path):
    write(tmp_path / "set/a.jsonl", '{"text": "ab"}\n{"text": "abcdefgh"}')
    assert cut(tmp_path / "set", ctx=8)[0].short_documents == 1
    write(tmp_path / "set/b.txt", "abc")
    with pytest.raises(BadInput, match=r"set \(b\) is shorter than one window.* 8 tokens.* has 4"):
        cut(tmp_path / "set", ctx=8)


def test_chat_markers_in_text_become_special_tokens_and_that_is_recorded(cut, tmp_path):
    metrics, [(_, tokens)] = cut(write(tmp_path / "text", "a<|im_end|>b"), ctx=4)
    assert (tokens[1:].tolist(), metrics.chat_markers) == ([97, 258, 98], "special tokens")


@pytest.mark.parametrize("block", [300, 777, 5000])
def test_text_read_in_blocks_gives_the_tokens_of_the_whole(tokenizer, block):
    text = sample_text(3, 2000).replace(", ", "  \n\n\n th<|im_end|> ") + "日本語" * 500
    blocks = [text[start : start + block] for start in range(0, len(text), block)]
    chunks = list(encode_blocks(blocks, tokenizer))
    assert len(chunks) > 3
    assert np.concatenate(chunks).tolist() == [tokenizer.bos, *tokenizer.encode(text)]


@pytest.mark.parametrize(
    "template",
    [
        CHAT_TEMPLATE + "{{ strftime_now('%Y') }}",
        "{{ bos_token }}" + CHAT_TEMPLATE.replace("message.content", "message.content | trim"),
        CHAT_TEMPLATE.replace("\n{{", "\n{% if loop.last %}<think></think>{% endif %}{{"),
    ],
)
def test_only_assistant_turns_are_scored(cut, tmp_path, tokenizer, template):
    model = write_tiny_model(tmp_path / "chat.gguf", add_bos=True, chat_template=template)
    chat = write(tmp_path / "chat.jsonl", json.dumps({"messages": CHAT}))
    _, cuts = cut(chat, model)
    assert [spell(Tokenizer(model), tokens[window.prompt :]) for window, tokens in cuts] == [
        "yes<|im_end|>",
        "yes, with a much longer reply<|im_end|>",
    ]
    assert spell(Tokenizer(model), cuts[1][1]).startswith("<|endoftext|><|im_start|>user\nSay yes")


def test_a_reply_longer_than_a_window_is_scored_once_in_parts(cut, tmp_path, tokenizer):
    _, cuts = cut(write(tmp_path / "chat", json.dumps({"messages": CHAT})), ctx=16)
    assert {window.length for window, _ in cuts} == {16}
    assert min(window.prompt for window, _ in cuts) == 8
    scored = "".join(spell(tokenizer, tokens[window.prompt :]) for window, tokens in cuts)
    assert scored == "yes<|im_end|>yes, with a much longer reply<|im_end|>"


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        (None, CHAT, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", CHAT, "roles must alternate"),
        ("{{ raise_exception(messages[0].content) }}", CHAT, "refuses it: TemplateError$"),
        ("{{ range(10**9) | list }}", CHAT, "refuses it: OverflowError$"),
        ("{% if %}", CHAT, "unusable"),
        ("{{ messages[0].content }}", CHAT, "does not show each reply"),
        (CHAT_TEMPLATE, CHAT[:1], "no assistant message"),
    ],
)
def test_chats_that_cannot_be_scored_are_refused(cut, tmp_path, template, messages, cause):
    model = write_tiny_model(tmp_path / "chat.gguf", chat_template=template)
    with pytest.raises(BadInput, match=cause):
        cut(write(tmp_path / "chat", json.dumps({"messages": messages})), model)


def listed(folder, ids, **changes):
    write_ids(folder / "code.txt", ids)
    entry = {"name": "code", "n_prompt": 2, "n_gen": 3} | changes
    return write(folder / "manifest.json", "\ufeff" + json.dumps([entry])).parent


def test_a_manifest_gives_ready_windows(cut, tmp_path):
    _, [(window, tokens)] = cut(listed(tmp_path / "ids", [5, 6, 7, 8, 9]))
    assert (window.name, window.domain, window.prompt) == ("code", "code", 2)
    assert tokens.tolist() == [5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("ids", "changes", "cause"),
    [
        ([1] * 4, {}, "holds 4 ids"),
        ([9999] * 5, {}, "id number 1 is beyond"),
        ([1] * 5, {"n_gen": 0}, "n_gen"),
        ([1] * 5, {"name": "absent"}, "absent.txt cannot be read"),
        ([1] * 5, {"name": "../code"}, "outside its folder"),
    ],
)
def test_a_manifest_that_disagrees_with_its_files_is_refused(cut, tmp_path, ids, changes, cause):
    with pytest.raises(BadInput, match=cause):
        cut(listed(tmp_path / "ids", ids, **changes))


def test_calibration_draws_equally_on_each_file_and_never_spans_documents(tmp_path, tokenizer):
    records = "\n".join(json.dumps({"text": letter * 20}) for letter in "abcdef")
    paths = [write(tmp_path / "long.txt", "x" * 5000), write(tmp_path / "records", records)]
    windows = calibration_windows(paths, tokenizer, 8, 6)
    assert (windows.shape, windows.dtype) == ((6, 8), np.int32)
    assert (windows[:, 0] == tokenizer.bos).all()
    assert [spell(tokenizer, window[1:]) for window in windows] == [c * 7 for c in "xxxbdf"]
    assert len(calibration_windows(paths[1:], tokenizer, 8, 100)) == 12
    with pytest.raises(BadInput, match=r"records is too short.* 22 tokens.* has 21"):
        calibration_windows(paths[1:], tokenizer, 22, 1)


def test_the_parts_of_a_long_reply_are_even(cut, tmp_path):
    chat = [{"role": "user", "content": "q" * 64}, {"role": "assistant", "content": "a" * 192}]
    _, cuts = cut(write(tmp_path / "chat", json.dumps({"messages": chat})), ctx=128)
    assert [len(window.predicted) for window, _ in cuts] == [49, 48, 48, 48]


def test_a_domain_that_a_limit_leaves_out_is_counted(cut, tmp_path):
    for name in "abc":
        write_ids(tmp_path / "ids" / f"{name}.txt", range(8))
    assert cut(tmp_path / "ids", None, ctx=4, windows=2)[0].domains == {"a": 1, "b": 0, "c": 1}
