"""Checks that evaluation data shares no token n-gram with calibration data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import Field

from quantledger.formats.gguf_header import read_header
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Strings
from quantledger.stages.base import Ancestry, Stage
from quantledger.stages.measuring.settings import NGRAM, CutsWindows, NgramLength
from quantledger.stages.overlap import Overlap
from quantledger.stages.windows import Windows


class Disjoint(CutsWindows):
    kind = "disjoint"
    version = 1

    calibration: Annotated[Strings, Relation.DATA, Field(min_length=1)]
    text: Annotated[Strings, Relation.DATA, Field(min_length=1)]
    tokenizer: Annotated[str | None, Relation.DATA] = None
    """A GGUF model. Without one, the files hold token ids."""
    n: NgramLength = NGRAM
    ctx: int | None = Field(None, ge=2)

    def steps(self, name: str, ancestry: Ancestry) -> dict[str, Stage]:
        steps: dict[str, Stage] = {}
        for text in self.text:
            windows = f"{name}/windows/{text}"
            steps[windows] = Windows(text=text, tokenizer=self.tokenizer, **self.window_settings())
            for source in self.calibration:
                steps[f"{name}/overlap/{text}/{source}"] = Overlap(
                    windows=windows, calibration=source, tokenizer=self.tokenizer, n=self.n
                )
        _, steps[name] = steps.popitem()
        return steps

    def check(self, paths: Mapping[str, Path]) -> None:
        if self.tokenizer and self.tokenizer in paths:
            read_header(paths[self.tokenizer])


KIND = Disjoint
