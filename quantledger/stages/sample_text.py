"""Text that a model writes itself under a fixed seed: a folder with one domain in each file."""

import random
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from quantledger.formats.gguf_header import read_tensors
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Model, Strings
from quantledger.schemas.engine import EngineSettings
from quantledger.stages.base import Job, Stage
from quantledger.stages.texts.prompts import DOMAINS, prompts

if TYPE_CHECKING:
    from quantledger.runners.engine.sampling import Sampler

DEFAULT_TOKENS = {"calibration": 24 * 512, "heldout": 18 * 512}


class TextMetrics(Model):
    tokens: dict[str, int]
    """By domain."""
    dropped_passages: int
    chat_template: bool
    """False if the prompts were plain text, because the engine knows no template for the model."""


class SampleText(Stage):
    kind = "sample-text"
    version = 2
    suffix = ""
    uses_engine = True
    sampled_domains: ClassVar[int] = len(DOMAINS)

    model: Annotated[str, Relation.DATA]
    split: Literal["calibration", "heldout"] = "calibration"
    """The two draw on different prompts and documents."""
    tokens: int | None = Field(None, gt=0)
    """At least this many, in equal shares by domain. The default depends on `split`."""
    avoid: Annotated[Strings, Relation.DATA] = []
    """Text with which the result shares no run of 16 tokens."""
    seed: int = Field(0, ge=0)
    temperature: float = Field(0.8, gt=0)
    engine: EngineSettings = EngineSettings()

    @property
    def side(self) -> int:
        return int(self.split == "heldout")

    def share(self, domains: int) -> int:
        return -(-(self.tokens or DEFAULT_TOKENS[self.split]) // domains)

    def sources(self, sampler: "Sampler", rng: random.Random) -> dict[str, Iterator[str]]:
        """Passages, by domain."""
        share = self.share(len(DOMAINS))
        return {
            domain: sampler.conversations(prompts(domain, self.side, rng), share)
            for domain in DOMAINS
        }

    def check(self, paths: Mapping[str, Path]) -> None:
        if self.model in paths:
            read_tensors(paths[self.model])

    def run(self, job: Job) -> TextMetrics:
        import numpy as np

        from quantledger.runners import engine
        from quantledger.runners.engine.sampling import Sampler
        from quantledger.stages.measuring.corpus import token_documents
        from quantledger.stages.texts.composing import compose

        path = job.paths[self.model]
        tokenizer = engine.Tokenizer(path)
        avoid = [
            document.tokens()
            for name in self.avoid
            for document in token_documents(job.paths[name], tokenizer)
        ]
        sampled = 0

        def advance(tokens: int) -> None:
            nonlocal sampled
            sampled += tokens
            job.progress(sampled, max(sampled + tokens, share * self.sampled_domains))

        with engine.Model(path, self.engine, job.threads) as model:
            rng = np.random.default_rng([self.seed, self.side])
            sampler = Sampler(model, tokenizer, rng, self.temperature, advance)
            sources = self.sources(sampler, random.Random(self.seed))
            share = self.share(len(sources))
            texts = {
                domain: compose(domain, passages, share, tokenizer, avoid)
                for domain, passages in sources.items()
            }
        job.output.mkdir(exist_ok=True)
        for domain, composed in texts.items():
            (job.output / f"{domain}.txt").write_bytes(composed.text.encode())
        return TextMetrics(
            tokens={domain: composed.tokens for domain, composed in texts.items()},
            dropped_passages=sum(composed.dropped for composed in texts.values()),
            chat_template=tokenizer.chat_prompt("") is not None,
        )


KIND = SampleText
