"""Runs the user's llama-imatrix and llama-quantize.

Both write the paths that they are given into their output. So they run in the scratch folder, on
files whose names are always the same.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path

from quantledger.errors import BadInput, StageFailed
from quantledger.formats.gguf_header import read_tensors
from quantledger.formats.imatrix import ImportanceMatrix, read_imatrix
from quantledger.formats.text import Document, read_documents
from quantledger.formats.token_ids import MANIFEST
from quantledger.schemas.outside import LlamaTool
from quantledger.stages.base import Job
from quantledger.stages.outside.running import run_program

_TEXT, _MATRIX = "calibration.txt", "imatrix.gguf"
_CHARACTERS_PER_TOKEN = 4


def run_imatrix(
    tool: LlamaTool,
    job: Job,
    model: Path,
    texts: Sequence[Path],
    ctx: int,
    windows: int,
    include_output: bool,
) -> ImportanceMatrix:
    files = [_pieces(each, _CHARACTERS_PER_TOKEN * ctx) for each in _documents_by_file(texts)]
    with (job.scratch / _TEXT).open("w", encoding="utf-8", newline="") as joined:
        # The tool reads from the start until it has enough, so the files take turns.
        for pieces in zip_longest(*files, fillvalue=""):
            joined.writelines(pieces)
    more = ["-m", model.absolute(), "-f", _TEXT, "-o", job.output.absolute(), "-c", ctx]
    more += ["--chunks", windows, "-t", job.threads, "--no-ppl", "--no-escape", "--parse-special"]
    more += ["--process-output"] if include_output else []
    run_program(tool.declared(), more, job.scratch)
    with _blaming(tool):
        return read_imatrix(job.output)


@contextmanager
def _blaming(tool: LlamaTool) -> Iterator[None]:
    """Around the reading of its output, where a bad file is not the user's."""
    try:
        yield
    except BadInput as error:
        raise StageFailed(f"{tool.program} reported success, but {error}") from None


def _documents_by_file(texts: Sequence[Path]) -> list[list[Document]]:
    by_file = defaultdict(list)
    for text in texts:
        if (text / MANIFEST).is_file():
            raise BadInput(f"{text} holds token ids, and llama-imatrix reads only text")
        for document in read_documents(text):
            if document.messages:
                raise BadInput(f"{document.path} holds chats, and llama-imatrix reads only text")
            by_file[document.path].append(document)
    return list(by_file.values())


def _pieces(documents: list[Document], least: int) -> Iterator[str]:
    """The text, in runs of whole lines of at least `least` characters."""
    for document in documents:
        text, start = "".join(document.blocks()) + "\n", 0
        while start < len(text):
            end = text.find("\n", start + least) + 1 or len(text)
            yield text[start:end]
            start = end


def run_quantize(
    tool: LlamaTool, job: Job, model: Path, matrix: Path | None, type_name: str, options: list[str]
) -> None:
    if matrix:
        (job.scratch / _MATRIX).symlink_to(matrix.absolute())
        options = [*options, "--imatrix", _MATRIX]
    more = [*options, model.absolute(), job.output.absolute(), type_name, job.threads]
    run_program(tool.declared(), more, job.scratch)
    with _blaming(tool):
        read_tensors(job.output)
