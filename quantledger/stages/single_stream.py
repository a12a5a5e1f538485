"""The speed of a command engine on one stream."""

from typing import Annotated

from pydantic import Field

from quantledger.schemas.artifact import Relation
from quantledger.schemas.program import Argument, VariableName
from quantledger.stages.base import Ancestry, Stage
from quantledger.stages.measuring.settings import CutsWindows
from quantledger.stages.timing import TimesEngine, Timing
from quantledger.stages.windows import Windows


class SingleStream(TimesEngine, CutsWindows, coerce_numbers_to_str=True):
    kind = "single-stream"
    version = 1

    text: Annotated[str, Relation.DATA]
    token_ids: bool = False
    windows: int | None = Field(1, ge=1)
    env: dict[VariableName, Argument] = {}
    """Changes to the engine's."""

    def steps(self, name: str, ancestry: Ancestry) -> dict[str, Stage]:
        windows, tokenizer = f"{name}/windows", None if self.token_ids else self.model
        engine = self.engine.model_copy(update={"env": self.engine.env | self.env})
        return {
            windows: Windows(text=self.text, tokenizer=tokenizer, **self.window_settings()),
            name: Timing(
                model=self.model, engine=engine, windows=windows, runs=self.runs, warmup=self.warmup
            ),
        }


KIND = SingleStream
