import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantledger.errors import BadInput
from quantledger.formats import text, token_ids
from quantledger.formats.text import Message, read_documents
from quantledger.formats.token_ids import looks_like_ids, read_ids
from tests.measuring import write

RECORDS = '{"text": "one\\ntwo", "url": 3}\n{"text": "日本語\u2028"}\n'


def contents(path):
    return [(found.name, found.domain, "".join(found.blocks())) for found in read_documents(path)]


@pytest.mark.parametrize("clean", ["one\n\n\n\n\ntwo\n", RECORDS])
def test_how_a_file_was_saved_or_named_changes_nothing(tmp_path, monkeypatch, clean):
    expected = contents(write(tmp_path / "clean.txt", clean))
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 2)
    for saved in ("\ufeff" + clean, clean.replace("\n", "\r\n"), clean[:-1], clean + "\n\n\n"):
        assert contents(write(tmp_path / "other.data", saved)) == expected


def test_each_record_is_a_document_and_blank_lines_do_not_count(tmp_path):
    assert contents(write(tmp_path / "a.jsonl", "\n" + RECORDS.replace("}\n", "}\n \n"))) == [
        ("text:1", "text", "one\ntwo"),
        ("text:2", "text", "日本語\u2028"),
    ]


def test_text_that_merely_starts_with_a_brace_is_plain(tmp_path):
    for source in ("{\n  int x;\n}", '{"key": 1}\nmore', "{" * 10_000):
        assert contents(write(tmp_path / "a.txt", source)) == [("text", "text", source)]


def test_a_folder_has_one_domain_per_file(tmp_path):
    for name in ("wiki.txt", "code/a.py", "code/a.c", ".DS_Store", ".git/config"):
        write(tmp_path / name, "words")
    write(tmp_path / "chat.jsonl", RECORDS)
    assert [(name, domain) for name, domain, _ in contents(tmp_path)] == [
        ("chat:1", "chat"),
        ("chat:2", "chat"),
        ("code/a.c", "code/a.c"),
        ("code/a.py", "code/a.py"),
        ("wiki", "wiki"),
    ]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", b" \r\n", "is empty"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.txt", b'{"text": "a"}\n\n{"text": ', "line 3: Invalid JSON"),
        ("a.txt", b'{"text": "a"}\n{"text": "a",}\n', "line 2: .*comma at column 14"),
        ("a.jsonl", b'[\n{"text": "a"}\n]', "one {object} on each line"),
        ("a.txt", b'[\n {\n  "input": "a"\n }\n]', "is JSON, but not JSONL"),
        ("a.txt", b'{\n "text": "a"\n}', "is JSON, but not JSONL"),
        ("a.json", b'["a", "b"]', "is JSON, but not JSONL"),
        ("a.txt", b'{"text": "a", "messages": [{"role": "user", "content": "b"}]}', "has both"),
        ("a.jsonl", b'{"content": "a"}', 'neither "text" nor "messages"'),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "content"),
        ("a.jsonl", b'{"x": ' + b"[" * 100_000, "recursion limit"),
        ("a.jsonl", json.dumps({"text": "a" * 300_000}).encode(), "longer than the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unusable_text_is_refused_by_name(tmp_path, monkeypatch, name, data, cause):
    monkeypatch.setattr(text, "_LONGEST_RECORD", 200_000)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(BadInput, match=f"{name}.*{cause}"):
        contents(tmp_path / name)


def test_a_missing_file_and_an_empty_folder_are_refused(tmp_path):
    with pytest.raises(BadInput, match="cannot be read"):
        contents(tmp_path / "missing")
    with pytest.raises(BadInput, match="no files"):
        contents(tmp_path)


@given(
    ids=st.lists(st.integers(0, 2**31 - 1), min_size=1),
    separator=st.sampled_from([" ", "\r\n", ", ", "\t\n\n", "]\n[", "),(", ";"]),
    ends=st.sampled_from([("", ""), ("\ufeff[", "]\n")]),
    small=st.sampled_from([0, 1 << 20]),
)
def test_ids_survive_any_separator_and_block_boundary(
    tmp_path_factory, ids, separator, ends, small
):
    path = tmp_path_factory.getbasetemp() / "ids"
    write(path, ends[0] + separator.join(map(str, ids)) + ends[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_ids, "_BLOCK_BYTES", 13)
        patch.setattr(token_ids, "_SMALL_FILE_BYTES", small)
        assert np.concatenate(list(read_ids(path))).tolist() == ids


@pytest.mark.parametrize(
    "word",
    ["word", "-1", "1.5", "2147483648", str(2**64 + 5), "3.000", "1.2E+05", "1.25e+01", '"3,000"'],
)
def test_what_is_not_an_id_is_placed_and_never_quoted(tmp_path, monkeypatch, word):
    monkeypatch.setattr(token_ids, "_SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(token_ids, "_BLOCK_BYTES", 32)
    with pytest.raises(BadInput, match=r"ids: word 41 is not a token id\. If the file is text,"):
        list(read_ids(write(tmp_path / "ids", "1 2 " * 20 + f"{word} 3")))


@pytest.mark.parametrize("small", [0, 1 << 20])
@pytest.mark.parametrize("form", ["%.18e", "%.1f", '"%d"', "%06d"])
def test_ids_as_numpy_and_spreadsheets_save_them(tmp_path, monkeypatch, form, small):
    monkeypatch.setattr(token_ids, "_BLOCK_BYTES", 41)
    monkeypatch.setattr(token_ids, "_SMALL_FILE_BYTES", small)
    ids = [0, 7, 10, 3000, 248_319, 2**31 - 1] * 30
    np.savetxt(tmp_path / "ids", ids, form)
    assert np.concatenate(list(read_ids(tmp_path / "ids"))).tolist() == ids
    assert looks_like_ids((tmp_path / "ids").read_text())


def test_ids_saved_as_utf_16_are_told_so(tmp_path):
    (tmp_path / "ids").write_text("1 2 3", "utf-16")
    with pytest.raises(BadInput, match="saved as UTF-16"):
        list(read_ids(tmp_path / "ids"))


def test_a_role_is_read_in_any_case(tmp_path):
    chat = write(tmp_path / "a.jsonl", '{"messages": [{"role": "Assistant ", "content": " Hi"}]}')
    assert next(read_documents(chat)).messages == [Message(role="assistant", content=" Hi")]


def test_a_file_without_ids_is_refused(tmp_path):
    with pytest.raises(BadInput, match="no token ids"):
        list(read_ids(write(tmp_path / "ids", "[]\n")))
