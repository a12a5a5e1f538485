"""Passes a started server's output to the stage's log as it comes, and keeps only what it means."""

import codecs
import os
import re
import select
import sys
import threading
from collections import deque
from collections.abc import Callable

_OFFLOAD = re.compile(r"offloaded (\d{1,9})/(\d{1,9}) layers")
_LOAD = re.compile(r"loading model", re.IGNORECASE)
_LINES_SHOWN = 8
_WIDTH_SHOWN = 200
_LONGEST_LINE = 1 << 16
_WHOLE_PIPE = 1 << 20
_TRICKLE = 4096
_PAUSE_SECONDS = 0.02


class ServerLog:
    """Of one process, which writes to the descriptor `sink`."""

    def __init__(self, redact: Callable[[str], str]) -> None:
        self.loads = 0
        self.partial_offload: str | None = None
        self._redact, self._pending = redact, ""
        self._last: deque[str] = deque(maxlen=_LINES_SHOWN)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._source, self.sink = os.pipe()
        os.set_blocking(self._source, False)
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._reader = threading.Thread(target=self._follow, daemon=True)
        self._reader.start()

    def catch_up(self) -> int:
        """Take in all that has been written so far, and return its size."""
        with self._lock:
            try:
                data = os.read(self._source, _WHOLE_PIPE)
            except BlockingIOError:
                return 0
            text = self._pending + self._decoder.decode(data)
            end = max(text.rfind("\n"), text.rfind("\r")) + 1
            self._pass_on(text[:end])
            self._pending = text[end:]
            if len(self._pending) > 2 * _LONGEST_LINE:  # its end may be the start of the key
                text = self._redact(self._pending)
                self._pass_on(text[:-_LONGEST_LINE])
                self._pending = text[-_LONGEST_LINE:]
            return len(data)

    def last_lines(self) -> list[str]:
        self.catch_up()
        with self._lock:
            lines = [*self._last, *self._redact(self._pending).splitlines()]
        return [line[:_WIDTH_SHOWN] for line in lines[-_LINES_SHOWN:]]

    def close(self) -> None:
        self._closing.set()
        os.close(self.sink)
        self._reader.join()
        self.catch_up()
        self._pass_on(self._pending)
        os.close(self._source)

    def _follow(self) -> None:
        while not self._closing.is_set():
            select.select([self._source], [], [], 1)
            if self.catch_up() < _TRICKLE:  # waking for each line would hold up the client's clock
                self._closing.wait(_PAUSE_SECONDS)

    def _pass_on(self, text: str) -> None:
        self.loads += len(_LOAD.findall(text))
        for done, layers in _OFFLOAD.findall(text):
            if 0 < int(done) < int(layers):
                self.partial_offload = f"only {done} of {layers} layers were offloaded"
        shown = self._redact(text)
        self._last.extend(shown.splitlines())
        sys.stderr.write(shown)
        sys.stderr.flush()
