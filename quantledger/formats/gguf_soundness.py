"""Whether a GGUF is whole, and laid out as llama.cpp demands."""

from collections.abc import Iterator
from pathlib import Path

from quantledger.errors import BadInput
from quantledger.formats.ggml_types import TYPES, type_name
from quantledger.formats.gguf_header import Header, aligned, is_gguf, read_shards
from quantledger.formats.gguf_metadata import value_type_name
from quantledger.formats.gguf_values import count_not_finite
from quantledger.formats.spans import thread_pool
from quantledger.schemas.gates import Check

_FAULTS_SHOWN = 20
_GGML_NAME_BYTES = 63


def check_soundness(path: Path, threads: int) -> list[Check]:
    """The first check is of the headers. If it fails, there is no other."""
    if not is_gguf(path):
        raise BadInput(f"{path} is not a GGUF file")
    try:
        shards = read_shards(path)
    except BadInput as fault:
        return [_check("structure", [f"{fault}."], "")]
    unloadable = [fault for shard in shards for fault in _unloadable(shard)]
    misplaced = [fault for shard in shards for fault in _misplaced(shard)]
    tensors = [tensor for shard in shards for tensor in shard.tensors.values()]
    with thread_pool(threads) as pool:
        counts = list(zip(tensors, pool.map(count_not_finite, tensors), strict=True))
    broken = [
        f"{tensor.name} has NaN or infinity in {count:,} of its blocks or weights."
        for tensor, count in counts
        if count
    ]
    unread = [type_name(tensor.type_id) for tensor, count in counts if count is None]
    read = len(tensors) - len(unread)
    checks = [
        _check("structure", [], "Every tensor is aligned, lies in its file and overlaps no other."),
        _check("offsets", misplaced, "The tensors follow one another in the order of the table."),
        _check("values", broken, f"The scales and plain weights of {read:,} tensors are finite."),
    ]
    if unloadable:
        checks.append(_check("loadable", unloadable, ""))
    if unread:
        detail = f"{len(unread):,} tensors were not read: {', '.join(sorted(set(unread)))}."
        checks.append(Check(name="unknown types", outcome="unchecked", details=[detail]))
    return checks


def _unloadable(shard: Header) -> Iterator[str]:
    """What we can read, and llama.cpp refuses."""
    for key, value in shard.metadata.encoded.items():
        if value_type_name(value) == "array of array":
            yield f"{key} is an array of arrays, which llama.cpp does not read."
    for name, tensor in shard.tensors.items():
        if len(name.encode()) > _GGML_NAME_BYTES:
            yield f"{name} is a longer name than the {_GGML_NAME_BYTES} bytes that llama.cpp reads."
        if tensor.type_id not in TYPES and tensor.type_id < max(TYPES):
            yield f"{name} has type {tensor.type_id}, which was removed from llama.cpp."


def _misplaced(shard: Header) -> Iterator[str]:
    expected = shard.data_offset
    for tensor in shard.tensors.values():
        if tensor.offset != expected:
            yield (
                f"{tensor.name} starts at byte {tensor.offset:,} of {shard.path}, "
                f"and llama.cpp loads it only from byte {expected:,}."
            )
            return
        expected += aligned(tensor.size, shard.alignment)
    if (extra := shard.path.stat().st_size - expected) > 0:
        yield f"{shard.path} ends with {extra:,} bytes that belong to no tensor."


def _check(name: str, faults: list[str], otherwise: str) -> Check:
    if len(faults) > _FAULTS_SHOWN:
        faults = [*faults[:_FAULTS_SHOWN], f"And {len(faults) - _FAULTS_SHOWN:,} more."]
    return Check(name=name, outcome="failed" if faults else "passed", details=faults or [otherwise])
