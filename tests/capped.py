"""Runs a reader in a process whose address space is capped."""

import resource
from collections.abc import Iterator

import psutil

from quantledger.errors import BadInput
from quantledger.formats.text import read_documents

ROOM = 768 << 20
"""Beyond what the process takes once the reader is imported."""


def capped(read, *arguments):
    """The reader's refusal, or None if it has none."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + ROOM, before[1]))
    try:
        result = read(*arguments)
        for _ in result if isinstance(result, Iterator) else ():
            pass
    except BadInput as refusal:
        return str(refusal)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def read_text_blocks(path):
    for document in read_documents(path):
        yield from document.blocks()
