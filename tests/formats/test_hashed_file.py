import errno
import hashlib
import os
import random
import time
from functools import partial

import pytest

from quantledger.formats.hashed_file import Part, create, write_parts
from quantledger.formats.spans import write_at


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_the_digest_is_of_the_file_whichever_part_ends_first(tmp_path, threads):
    path, rng, reported = tmp_path / "f", random.Random(threads), []
    path.write_bytes(bytes(4100))

    def write(offset, data, delay):
        time.sleep(delay)
        write_at(path, offset, [data])

    parts = [
        Part(partial(write, offset, rng.randbytes(90), rng.random() / 200), offset + 90)
        for offset in range(0, 4000, 100)
    ]
    digest = write_parts(path, parts, threads, reported.append)
    assert digest == hashlib.sha256(path.read_bytes()).hexdigest()
    assert path.read_bytes().count(0) < 600
    assert reported == sorted(reported)
    assert reported[-1] == 4100


def test_a_part_that_fails_fails_the_file(tmp_path):
    (path := tmp_path / "f").write_bytes(bytes(8))
    with pytest.raises(FileNotFoundError):
        write_parts(path, [Part(partial(write_at, tmp_path / "absent", 0, []), 8)], 2, print)


@pytest.mark.parametrize("code", [errno.EBADF, errno.EOPNOTSUPP])
def test_a_file_system_that_cannot_reserve_space_still_gets_the_file(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    create(tmp_path / "f", 100)
    assert (tmp_path / "f").read_bytes() == bytes(100)
