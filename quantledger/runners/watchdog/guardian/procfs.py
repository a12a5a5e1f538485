"""Reads the small text files of /proc and /sys, cheaply enough to do so many times a second."""

import os

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def read(path: str) -> bytes:
    """Empty if the file is not there: processes vanish, and kernels differ in what they offer."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            text = b""
            while chunk := os.read(descriptor, 1 << 14):
                text += chunk
            return text
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def total(text: bytes, *names: bytes) -> int:
    """The sum of the numbers on the lines with these names, such as `Rss:`; 0 for one absent."""
    text = b"\n" + text
    found = 0
    for name in names:
        start = text.find(b"\n" + name)
        if start >= 0:
            start += 1 + len(name)
            found += int(text[start : start + 40].split(None, 1)[0])
    return found
