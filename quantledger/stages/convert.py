"""convert: a Hugging Face safetensors folder becomes a GGUF."""

from collections import Counter
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from quantledger.errors import BadInput
from quantledger.formats.ggml_types import type_id, type_name
from quantledger.formats.gguf_header import is_gguf, read_header
from quantledger.formats.gguf_metadata import Value
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Model, Strings
from quantledger.schemas.program import Program
from quantledger.stages.base import Job, Stage

if TYPE_CHECKING:
    from quantledger.formats.hub_folder import HubFolder

_FILE_TYPES = {"F32": 0, "F16": 1, "BF16": 32}
_USE_A_CONVERTER = (
    "To convert it with llama.cpp's own convert_hf_to_gguf.py, add that script's folder as an "
    "input, name that input as `converter`, and set `python` to a Python that has its requirements."
)


def _upper(value: object) -> object:
    return value.upper() if isinstance(value, str) else value


class ConvertMetrics(Model):
    architecture: str
    converter: Literal["built-in", "outside"]
    parameters: int
    tensors: int
    types: dict[str, int]
    """How many tensors have each type."""


class Convert(Stage):
    kind: ClassVar[str] = "convert"
    version: ClassVar[int] = 1
    suffix: ClassVar[str | None] = ".gguf"

    source: Annotated[str, Relation.WEIGHTS]
    type: Annotated[Literal["F16", "BF16", "F32"], BeforeValidator(_upper)] = "F16"
    """Of the matrices. Norms, biases and routers are always F32."""
    ignore_config: Strings = Field([])
    """Keys of config.json that the user declares to have no effect on the logits."""
    converter: Annotated[str | None, Relation.DATA] = None
    """convert_hf_to_gguf.py, or the llama.cpp folder that holds it, to run instead of ours."""
    python: str = "python3"
    """The interpreter for `converter`."""

    def programs(self) -> list[Program]:
        return [Program(argv=[self.python, f"<{self.converter}>"])] if self.converter else []

    def check(self, paths: Mapping[str, Path]) -> None:
        source = paths.get(self.source)
        if source is None or source.is_dir():
            return
        if is_gguf(source):
            raise BadInput(f"{source} is a GGUF and needs no conversion: use it as the model")
        raise BadInput(f"{source} is a file; give the folder that holds it and config.json")

    def run(self, job: Job) -> ConvertMetrics:
        from quantledger.formats.hub_folder import HubFolder, Unsupported

        self.check(job.paths)
        artifact = job.artifacts.get(self.source)
        names = [member.name for member in artifact.members] if artifact else None
        folder = HubFolder(job.paths[self.source], names)
        if "config.json" not in folder and any(name.endswith(".gguf") for name in folder.names):
            raise BadInput(f"{folder.path} holds GGUFs, which need no conversion: name one of them")
        try:
            if self.converter is None:
                self._convert(folder, job)
            else:
                from quantledger.stages.conversion.outside import run_converter

                converter = job.paths[self.converter]
                run_converter(self.python, converter, folder, self.type, job.output, job.scratch)
        except Unsupported as error:
            raise BadInput(f"{error}. {_USE_A_CONVERTER}") from None
        except BaseException:
            job.output.unlink(missing_ok=True)
            raise

        header = read_header(job.output)
        tensors = header.tensors.values()
        return ConvertMetrics(
            architecture=str(header.metadata.get("general.architecture")),
            converter="built-in" if self.converter is None else "outside",
            parameters=sum(prod(tensor.shape) for tensor in tensors),
            tensors=len(tensors),
            types=Counter(type_name(tensor.type_id) for tensor in tensors),
        )

    def _convert(self, folder: "HubFolder", job: Job) -> None:
        from quantledger.stages.conversion.config import read_config
        from quantledger.stages.conversion.tensors import plan_tensors
        from quantledger.stages.conversion.vocabulary import vocabulary_metadata
        from quantledger.stages.conversion.weights import write_model

        config = read_config(folder, self.ignore_config)
        tensors = plan_tensors(folder, config, type_id(self.type))
        metadata: dict[str, Value] = {
            "general.architecture": config.architecture,
            "general.file_type": _FILE_TYPES[self.type],
            "general.quantization_version": 2,
            **{f"{config.architecture}.{key}": value for key, value in config.metadata().items()},
            **vocabulary_metadata(folder, config.vocab_size),
        }
        write_model(job.output, metadata, tensors, job.threads, job.progress)


KIND = Convert
