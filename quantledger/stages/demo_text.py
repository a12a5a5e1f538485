"""The demo's text, which ships with nobody's work: sampled chat, and Python's source and manual."""

import random
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from quantledger.stages.sample_text import SampleText
from quantledger.stages.texts.library import code_passages, manual_passages, source_files
from quantledger.stages.texts.prompts import DOMAINS, prompts

if TYPE_CHECKING:
    from quantledger.runners.engine.sampling import Sampler


class DemoText(SampleText):
    kind = "demo-text"
    version = 1
    sampled_domains = 1

    def libraries(self) -> dict[str, list[Path]]:
        return {"Python's library": source_files()}

    def sources(self, sampler: "Sampler", rng: random.Random) -> dict[str, Iterator[str]]:
        library = {"code": code_passages(self.side, rng), "manual": manual_passages(self.side, rng)}
        in_turn = zip(*(prompts(domain, self.side, rng) for domain in DOMAINS), strict=False)
        share = self.share(len(library) + 1)
        return library | {"chat": sampler.conversations(chain.from_iterable(in_turn), share)}


KIND = DemoText
