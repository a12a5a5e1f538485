"""A child's output on disk, readable while it runs, at a bounded size."""

import os
from pathlib import Path

from quantledger.errors import BadInput

MAX_BYTES = 4 << 20
HEAD_BYTES = 512 << 10
TAIL_BYTES = 1 << 20


class BoundedLog:
    """Keeps the start, which shows the settings, and the end, which shows the failure."""

    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("w+b")
        except OSError as error:
            raise BadInput(f"Cannot write the log {path}: {error.strerror}.") from error
        self._received = 0

    def write(self, chunk: bytes) -> None:
        if self._file.tell() + len(chunk) > MAX_BYTES:
            self._drop_middle()
        self._file.write(chunk)
        self._file.flush()
        self._received += len(chunk)

    def close(self) -> None:
        self._file.close()

    def _drop_middle(self) -> None:
        self._file.seek(-TAIL_BYTES, os.SEEK_END)
        tail = self._file.read()
        self._file.seek(HEAD_BYTES)
        dropped = self._received - HEAD_BYTES - TAIL_BYTES
        self._file.write(b"\n[%d bytes of output left out]\n" % dropped + tail)
        self._file.truncate()
