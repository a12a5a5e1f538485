"""Has the user's llama-perplexity store the reference's log-probabilities for our windows."""

from pathlib import Path
from typing import Annotated

from quantledger.errors import BadInput
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import JsonObject
from quantledger.schemas.outside import PerplexityTool
from quantledger.stages.base import Job
from quantledger.stages.outside.base import MayRunOutside

_FEWEST_SCORED = 100


class PerplexityReference(MayRunOutside):
    kind = "perplexity-reference"
    version = 1
    suffix = ".kld"
    private = True

    reference: Annotated[str, Relation.REFERENCE]
    windows: Annotated[str, Relation.WINDOWS]
    text: Annotated[str, Relation.DATA]
    engine: PerplexityTool

    def run(self, job: Job) -> JsonObject:
        from quantledger.formats.array_file import require_room
        from quantledger.formats.windows import WindowSet
        from quantledger.stages.outside.perplexity import base_size, require_base_of, run_perplexity

        model, window_set = job.paths[self.reference], WindowSet.read(job.paths[self.windows])
        text = job.scratch / "text.txt"
        _write_as_we_read_it(job.paths[self.text], text)
        if window_set.rows < _FEWEST_SCORED:
            raise BadInput(
                f"llama-perplexity gives no figures for fewer than {_FEWEST_SCORED} scored tokens, "
                f"and these windows have {window_set.rows}"
            )
        require_room(job.output, size := base_size(model, window_set))
        more = ["-f", text, "--kl-divergence-base", job.output]
        run_perplexity(self.engine, job, model, window_set, more)
        require_base_of(window_set, job.output, model)
        return {"tokens": window_set.rows, "size": size}


def _write_as_we_read_it(source: Path, copy: Path) -> None:
    from quantledger.formats.text import read_documents

    document = None if source.is_dir() else next(read_documents(source))
    if document is None or not document.is_plain:
        raise BadInput(f"llama-perplexity reads one file of plain text, which {source} is not")
    with copy.open("w", encoding="utf-8", newline="") as file:
        file.writelines(document.blocks())


KIND = PerplexityReference
