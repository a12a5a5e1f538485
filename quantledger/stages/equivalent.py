"""equivalent: shows that a file gives the same logits as one that was measured."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from quantledger.errors import BadInput, Refused
from quantledger.formats.gguf_diff import diff_tensors, differing_keys
from quantledger.formats.gguf_header import SPLIT_KEYS, read_model
from quantledger.formats.gguf_summary import CHAT_TEMPLATE_KEYS, tokenizer_digest
from quantledger.schemas import kinds
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Model, Sha256, Strings
from quantledger.schemas.listing import listed
from quantledger.stages.base import Job, Stage
from quantledger.stages.model_files import shard_digests, side_digests

_ARCHITECTURE = "general.architecture"
# Any other key may matter: llama.cpp reads some, such as xielu.*, from outside the architecture's.
_DESCRIPTIVE = ("general.", "quantize.", SPLIT_KEYS, CHAT_TEMPLATE_KEYS)
_NAMED = 5


class EquivalentMetrics(Model):
    tensors: int
    tokenizer_sha256: Sha256 | None
    differing_keys: list[str]
    """The metadata that differs and cannot change a logit."""


class Equivalent(Stage):
    kind = kinds.EQUIVALENT
    version = 1

    # As a candidate it is a release file by default, and takes the place of `measured` as one.
    model: Annotated[str, Relation.CANDIDATE]
    measured: Annotated[str, Relation.DATA]
    ignore_keys: Strings = []
    """Metadata keys of the user's own that are declared to change no logit."""

    def check(self, paths: Mapping[str, Path]) -> None:
        for name in paths.keys() & {self.model, self.measured}:
            read_model(paths[name])

    def run(self, job: Job) -> EquivalentMetrics:
        for name in (self.measured, self.model):
            shard_digests(job, name)  # every shard that is compared must be on record
        old, new = (read_model(job.paths[name]) for name in (self.measured, self.model))

        def require_none(what: str, names: list[str]) -> None:
            if names:
                raise Refused(
                    f"{new.path} is not equivalent to {old.path}. "
                    f"These {what} differ: {listed(names, _NAMED)}."
                )

        essential = (_ARCHITECTURE, f"{old.metadata.get(_ARCHITECTURE)}.", "tokenizer.")
        for key in self.ignore_keys:
            if key.startswith(essential):
                raise BadInput(f"ignore_keys cannot hold {key}, which the engine reads")
        keys = differing_keys(old, new)
        binding = [key for key in keys if key == _ARCHITECTURE or not key.startswith(_DESCRIPTIVE)]
        require_none("metadata keys", [key for key in binding if key not in self.ignore_keys])
        before, after = (side_digests(job.artifacts[name]) for name in (self.measured, self.model))
        require_none("side files", sorted({suffix for suffix, _ in before.items() ^ after.items()}))
        diff = diff_tensors(old.tensors, new.tensors, job.threads, job.progress)
        require_none("tensors", diff.differing)
        return EquivalentMetrics(
            tensors=len(diff.identical),
            tokenizer_sha256=tokenizer_digest(new.metadata),
            differing_keys=keys,
        )


KIND = Equivalent
