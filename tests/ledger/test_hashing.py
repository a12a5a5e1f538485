import hashlib
import os
import time

import pytest

from quantledger.errors import BadInput
from quantledger.ledger import hashing
from quantledger.ledger.cache import Cache


@pytest.mark.parametrize("size", [0, 1, hashing.CHUNK_BYTES, 3 * hashing.CHUNK_BYTES + 5])
def test_it_is_the_sha256_of_the_raw_bytes(tmp_path, size):
    contents = {tmp_path / str(index): os.urandom(size) for index in range(5)}
    for path, data in contents.items():
        path.write_bytes(data)
    expected = {path: hashlib.sha256(data).hexdigest() for path, data in contents.items()}
    assert hashing.hash_files(contents) == expected


def test_writes_in_quick_succession_never_hit_the_cache(tmp_path):
    path, cache = tmp_path / "f", Cache(tmp_path / "cache")
    for count in range(30):
        path.write_bytes(data := b"%02d" % count)
        os.utime(path, ns=(0, 0))
        assert hashing.hash_files([path], cache)[path] == hashlib.sha256(data).hexdigest()


def test_a_digest_is_cached_only_once_its_timestamp_tick_is_over(tmp_path):
    path, cache = tmp_path / "f", Cache(None)
    path.write_bytes(b"x")
    hashing.hash_files([path], cache)
    assert time.time_ns() - path.stat().st_ctime_ns >= hashing.FINE_TICK_NS
    assert cache.digest(path.stat()) is not None


def test_a_file_stamped_in_the_future_is_not_cached(tmp_path, monkeypatch):
    path, cache = tmp_path / "f", Cache(None)
    path.write_bytes(b"x")
    monkeypatch.setattr(time, "time_ns", lambda: 0)
    hashing.hash_files([path], cache)
    assert cache.digest(path.stat()) is None


def test_a_long_wait_is_announced_and_a_cached_digest_is_not(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(hashing, "WORTH_ANNOUNCING", 10)
    cache = Cache(None)
    for name, size in (("small", 9), ("large", 10)):
        (tmp_path / name).write_bytes(bytes(size))
    for name in ("small", "large", "large"):
        hashing.hash_files([tmp_path / name], cache)
    assert caplog.messages == ["Hashing 0.0 GiB, starting with 'large'."]


def test_a_pipe_is_refused_and_not_waited_on(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(BadInput, match="not a regular file"):
        hashing.hash_files([tmp_path / "pipe"])


def renamed_later(folder):
    (draft := folder / "draft").write_bytes(b"x")
    written = draft.stat().st_mtime_ns
    time.sleep(hashing.FINE_TICK_NS / 1e9)
    return draft.rename(folder / "f"), written


def test_a_digest_from_before_a_rename_spares_reading_until_the_next_write(tmp_path):
    (path, written), cache = renamed_later(tmp_path), Cache(None)
    hashing.adopt_digest(path, written, "told", cache)
    assert hashing.hash_files([path], cache)[path] == "told"
    path.write_bytes(b"y")
    os.utime(path, ns=(written, written))
    assert hashing.hash_files([path], cache)[path] == hashlib.sha256(b"y").hexdigest()


def test_a_digest_from_before_the_last_write_is_not_adopted(tmp_path):
    (path, written), cache = renamed_later(tmp_path), Cache(None)
    hashing.adopt_digest(path, written - 1, "told", cache)
    assert cache.digest(path.stat()) is None


def test_a_digest_is_not_adopted_within_the_tick_of_the_last_write(tmp_path):
    path, cache = tmp_path / "f", Cache(None)
    path.write_bytes(b"x")
    hashing.adopt_digest(path, path.stat().st_mtime_ns, "told", cache)
    assert cache.digest(path.stat()) is None
