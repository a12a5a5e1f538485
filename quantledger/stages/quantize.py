"""Quantize a model with the embedded engine, or with the user's own llama-quantize."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import AfterValidator, ValidationInfo, model_validator

from quantledger.errors import BadInput
from quantledger.formats.ggml_types import TYPES, type_name
from quantledger.formats.gguf_header import TensorInfo, read_tensors
from quantledger.schemas.artifact import Relation
from quantledger.schemas.base import Model, Strings
from quantledger.schemas.outside import LlamaTool, LlamaToolSpec
from quantledger.schemas.patterns import checked_pattern
from quantledger.stages.base import Ancestry, Job, Stage
from quantledger.stages.imatrix import Imatrix, ImatrixOptions

if TYPE_CHECKING:
    from quantledger.formats.imatrix import ImportanceMatrix

FLOAT_TYPES = ("F32", "F16", "BF16")
FILE_TYPES = (
    *FLOAT_TYPES,
    *("Q1_0", "Q2_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "TQ1_0", "TQ2_0", "MXFP4_MOE"),
    *("Q2_K", "Q2_K_S", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M"),
    *("Q5_K_S", "Q5_K_M", "Q6_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M"),
    *("IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M", "IQ4_XS", "IQ4_NL"),
)
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
QUANTIZED_TYPES = [each.name for each in TYPES.values() if each.block_weights > 1]
# ggml has Q8_1 and Q8_K for activations only.
TENSOR_TYPES = [*FLOAT_TYPES, *(name for name in QUANTIZED_TYPES if name not in ("Q8_1", "Q8_K"))]


def _one_of(typed: str, names: Collection[str], what: str, info: ValidationInfo) -> str:
    name = typed.strip().upper()
    # A newer llama-quantize may have types that we do not know.
    if name in names or (info.data.get("llama_quantize") and name.isidentifier()):
        return name
    nearest = get_close_matches(name, names, n=1)
    hint = f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(names)}"
    raise ValueError(f"{typed!r} is not a {what}; {hint}")


def _file_type(typed: str, info: ValidationInfo) -> str:
    name = _one_of(typed, [*FILE_TYPES, *ALIASES], "quantization type", info)
    return ALIASES.get(name, name)


def _tensor_type(typed: str, info: ValidationInfo) -> str:
    return _one_of(typed, TENSOR_TYPES, "tensor type", info)


def _overrides(typed: list[str], info: ValidationInfo) -> list[str]:
    overrides = []
    for override in typed:
        pattern, _, name = (part.strip() for part in override.rpartition("="))
        if not pattern:
            raise ValueError(f"{override!r} is not PATTERN=TYPE, such as 'attn_v=Q8_0'")
        overrides.append(f"{checked_pattern(pattern)}={_tensor_type(name, info)}")
    return overrides


TensorType = Annotated[str, AfterValidator(_tensor_type)]


class QuantizeMetrics(Model):
    size: int
    weights: int
    bits_per_weight: float
    tensor_types: dict[str, int]
    """How many tensors have each type."""
    converted: int
    converted_with_importance: int


class Quantize(ImatrixOptions):
    kind = "quantize"
    version = 1
    suffix = ".gguf"

    llama_quantize: LlamaToolSpec | None = None
    """The user's own program, to run instead of the embedded engine."""
    type: Annotated[str, AfterValidator(_file_type)]
    calibration: Annotated[Strings, Relation.CALIBRATION] = []
    imatrix: Annotated[str | None, Relation.WEIGHTS] = None
    tensor_types: Annotated[Strings, AfterValidator(_overrides)] = []
    """PATTERN=TYPE. The first pattern that is found in a tensor's name decides."""
    output_type: TensorType | None = None
    embedding_type: TensorType | None = None
    pure: bool = False
    """Use `type` for every matrix, where the engine would give some of them more bits."""
    leave_output: bool = False
    allow_requantize: bool = False
    include_weights: Strings = []
    """Use the importance matrix only for tensors with one of these in their name."""
    exclude_weights: Strings = []

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.calibration and self.imatrix:
            raise ValueError("give calibration or imatrix, not both")
        if self.leave_output and self.output_type:
            raise ValueError("give leave_output or output_type, not both")
        if self.tensor_types and self.type in FLOAT_TYPES:
            raise ValueError(f"the engine ignores tensor_types when type is {self.type}")
        if self.include_weights + self.exclude_weights and not (self.calibration or self.imatrix):
            raise ValueError("include_weights and exclude_weights need calibration or imatrix")
        if self.llama_imatrix and not self.calibration:
            raise ValueError("llama_imatrix needs calibration")
        if self.llama_quantize and self.include_weights and self.exclude_weights:
            raise ValueError("llama-quantize takes include_weights or exclude_weights, not both")
        return self

    def steps(self, name: str, ancestry: Ancestry) -> dict[str, Stage]:
        # The last step forgets how the matrix was made, so one matrix always gives one key.
        measuring = {*Imatrix.model_fields} - {"model"}
        rest = self.model_dump(exclude=measuring)
        if not self.calibration:
            return {name: Quantize(**rest)}
        step = f"{name}/imatrix"
        return {
            step: Imatrix(model=self.model, **self.model_dump(include=measuring)),
            name: Quantize(**rest | {"imatrix": step}),
        }

    def check(self, paths: Mapping[str, Path]) -> None:
        if self.model in paths:
            self._types_by_tensor(paths[self.model])

    def run(self, job: Job) -> QuantizeMetrics:
        from quantledger.formats.imatrix import read_imatrix

        if self.calibration:
            raise NotImplementedError("with calibration, quantize runs only as its steps")
        source = job.paths[self.model]
        tensor_types = self._types_by_tensor(source)
        matrix, covered = None, []
        if self.imatrix:
            matrix = read_imatrix(job.paths[self.imatrix])
            covered = self._covered(matrix, job.paths[self.imatrix], source)
        if self.llama_quantize:
            self._with_tool(self.llama_quantize, job, tensor_types)
        else:
            self._embedded(job, tensor_types, matrix, covered)

        before, tensors = read_tensors(source), read_tensors(job.output).values()
        unchanged = {(tensor.name, tensor.type_id) for tensor in before.values()}
        converted = {each.name for each in tensors if (each.name, each.type_id) not in unchanged}
        weights = sum(prod(tensor.shape) for tensor in tensors)
        return QuantizeMetrics(
            size=job.output.stat().st_size,
            weights=weights,
            bits_per_weight=8 * sum(tensor.size for tensor in tensors) / weights,
            tensor_types=Counter(sorted(type_name(tensor.type_id) for tensor in tensors)),
            converted=len(converted),
            converted_with_importance=len(converted.intersection(covered)),
        )

    def _embedded(
        self,
        job: Job,
        tensor_types: dict[str, str],
        matrix: "ImportanceMatrix | None",
        covered: list[str],
    ) -> None:
        from quantledger.runners.engine.quantizer import Recipe, quantize

        recipe = Recipe(
            file_type=self.type,
            tensor_types=tensor_types,
            output_type=self.output_type,
            embedding_type=self.embedding_type,
            pure=self.pure,
            leave_output=self.leave_output,
            importance={name: matrix.weights[name].importance() for name in covered if matrix},
            importance_windows=matrix.windows if matrix else 0,
        )
        quantize(job.paths[self.model], job.output, recipe, job.threads, job.progress)

    def _with_tool(self, tool: LlamaTool, job: Job, tensor_types: dict[str, str]) -> None:
        from quantledger.stages.outside.quantizing import run_quantize

        switches = {
            "--pure": self.pure,
            "--leave-output-tensor": self.leave_output,
            "--allow-requantize": self.allow_requantize,
        }
        valued = [
            ("--output-tensor-type", self.output_type),
            ("--token-embedding-type", self.embedding_type),
            *(("--tensor-type", f"^{re.escape(name)}$={to}") for name, to in tensor_types.items()),
            *(("--include-weights", part) for part in self.include_weights),
            *(("--exclude-weights", part) for part in self.exclude_weights),
        ]
        options = [switch for switch, chosen in switches.items() if chosen]
        options += [word for flag, value in valued if value for word in (flag, value)]
        matrix = job.paths[self.imatrix] if self.imatrix else None
        run_quantize(tool, job, job.paths[self.model], matrix, self.type, options)

    def _types_by_tensor(self, model: Path) -> dict[str, str]:
        """Apply the overrides to a model's names, and refuse what its header already rules out."""
        matrices = [tensor for tensor in read_tensors(model).values() if len(tensor.shape) > 1]
        if not matrices:
            raise BadInput(f"{model} holds no matrices to quantize")
        for tensor in matrices:
            if type_name(tensor.type_id) in QUANTIZED_TYPES and not self.allow_requantize:
                raise BadInput(
                    f"{model} is already quantized ({tensor.name} is {type_name(tensor.type_id)}). "
                    "Start from the F16 model, or set allow_requantize and lose some quality."
                )
        chosen: dict[str, str] = {}
        for pattern, _, new_type in (each.rpartition("=") for each in self.tensor_types):
            found = [each.name for each in matrices if re.search(pattern, each.name, re.IGNORECASE)]
            if not found:
                raise BadInput(f"No matrix of {model} matches the tensor_types pattern {pattern!r}")
            chosen = dict.fromkeys(found, new_type) | chosen
        return chosen

    def _covered(self, matrix: "ImportanceMatrix", path: Path, model: Path) -> list[str]:
        tensors = read_tensors(model)
        names = [
            name
            for name in matrix.weights
            if name in tensors
            and any(part in name for part in self.include_weights or [""])
            and not any(part in name for part in self.exclude_weights)
        ]
        if not names:
            raise BadInput(f"The importance matrix {path} covers no chosen tensor of {model}")
        for name in names:
            found, needed = matrix.weights[name].squares.size, _columns(tensors[name])
            if found != needed:
                raise BadInput(
                    f"The importance matrix {path} is for another model than {model}: "
                    f"it has {found} values for {name}, which needs {needed}"
                )
        return names


def _columns(tensor: TensorInfo) -> int:
    return tensor.shape[0] * prod(tensor.shape[2:])


KIND = Quantize
