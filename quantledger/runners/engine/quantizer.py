"""Quantizing a whole model. A dry run comes first, to refuse what would abort the engine."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path

from quantledger.errors import BadInput, StageFailed
from quantledger.formats.ggml_types import tensor_size, type_id, type_name
from quantledger.formats.gguf_header import TensorInfo, read_tensors
from quantledger.runners.engine import capi

BUFFER_BYTES = 256 << 20
"""Of one tensor in memory at a time. The engine's own default is 8 GiB."""

_GARBAGE_WITHOUT_IMPORTANCE = {"IQ1_M", "IQ2_S", "IQ3_XXS"}
_TABLES = {"token_embd.weight", "per_layer_token_embd.weight", "output.weight"}
_TENSOR_LINE = r"\[ *\d+/ *\d+\] (\S+)"


@dataclass(frozen=True)
class Recipe:
    file_type: str
    tensor_types: Mapping[str, str]
    """By exact tensor name."""
    output_type: str | None
    embedding_type: str | None
    pure: bool
    leave_output: bool
    importance: Mapping[str, capi.Floats]
    importance_windows: int


def quantize(
    source: Path,
    target: Path,
    recipe: Recipe,
    threads: int,
    progress: Callable[[float, float], None],
) -> set[str]:
    """Returns the names of the tensors that changed type."""
    tensors = read_tensors(source)
    run = _bound(source, recipe, threads)
    log: list[str] = []
    try:
        run(None, listener=log.append)
    except capi.EngineError as error:
        raise BadInput(f"The engine cannot quantize {source}: {error}") from None
    changes = dict(re.findall(_TENSOR_LINE + r".* -> .*\((\w+)\)\n", "".join(log)))
    for name, new_type in changes.items():
        _require_possible(source, tensors[name], type_id(new_type), recipe)

    sizes = {name: prod(tensors[name].shape) for name in changes}
    total, done = max(sum(sizes.values()), 1), 0

    def follow(line: str) -> None:
        nonlocal done
        if starting := re.match(_TENSOR_LINE, line):
            progress(done, total)
            done += sizes.get(starting[1], 0)

    try:
        run(target, listener=follow)
    except capi.EngineError as error:
        target.unlink(missing_ok=True)
        failure = BadInput if "invalid data" in str(error) else StageFailed
        raise failure(f"The engine cannot quantize {source}: {error}") from None
    progress(total, total)
    return set(changes)


def _bound(source: Path, recipe: Recipe, threads: int) -> Callable[..., None]:
    options = {
        "nthread": threads,
        "max_buf_size": BUFFER_BYTES,
        "pure": recipe.pure,
        "quantize_output_tensor": not recipe.leave_output,
        "allow_requantize": True,  # the caller has decided that, before any work was spent
    }
    if recipe.output_type:
        options["output_tensor_type"] = type_id(recipe.output_type)
    if recipe.embedding_type:
        options["token_embedding_type"] = type_id(recipe.embedding_type)
    counts = {
        "quantize.imatrix.entries_count": len(recipe.importance),
        "quantize.imatrix.chunks_count": recipe.importance_windows,
    }
    return partial(
        capi.quantize_model,
        source,
        file_type=recipe.file_type,
        options=options,
        overrides=[
            (f"^{re.escape(name)}$", type_id(to)) for name, to in recipe.tensor_types.items()
        ],
        importance=recipe.importance,
        counts={key: count for key, count in counts.items() if count},
    )


def _require_possible(source: Path, tensor: TensorInfo, new_type: int, recipe: Recipe) -> None:
    name = type_name(new_type)
    subject = f"{tensor.name} of {source} cannot become {name}"
    try:
        tensor_size(new_type, tensor.shape)
    except ValueError as error:
        raise BadInput(f"{subject}: {error}") from None
    is_table = tensor.name in _TABLES
    fragile = name in _GARBAGE_WITHOUT_IMPORTANCE or (recipe.file_type, name) == ("Q2_K_S", "Q2_K")
    needs_importance = capi.needs_importance(new_type) or (fragile and not is_table)
    if not needs_importance or tensor.name in recipe.importance:
        return
    if not recipe.importance:
        raise BadInput(f"{subject} without an importance matrix: give `calibration` or `imatrix`")
    setting = "output_type" if tensor.name == "output.weight" else "embedding_type"
    raise BadInput(
        f"{subject}, because the importance matrix does not cover it: "
        f"give it another type with `{setting if is_table else 'tensor_types'}`"
    )
