"""Reads the bare tensor list that some outside healers write.

Little-endian: a u32 count; then for each tensor a u32 name length, the name, a u32 ggml type, a
u32 size, and the bytes. It holds no shapes, and does not say which model it is for.
"""

import struct
from pathlib import Path
from typing import NamedTuple

from quantledger.errors import BadInput
from quantledger.formats.gguf_header import MAX_TENSORS, mapped
from quantledger.formats.gguf_metadata import MAX_NAME_BYTES, require_at_most


class ListedTensor(NamedTuple):
    type_id: int
    offset: int
    size: int


def read_tensor_list(path: Path) -> dict[str, ListedTensor]:
    problem = f"{path} is neither a GGUF file nor a whole tensor list"
    tensors: dict[str, ListedTensor] = {}
    with mapped(path) as data:
        try:
            (count,) = struct.unpack("<I", data.read(4))
            require_at_most(count, MAX_TENSORS, "tensors")
            for _ in range(count):
                (length,) = struct.unpack("<I", data.read(4))
                require_at_most(length, MAX_NAME_BYTES, "bytes in a name")
                name = data.read(length).decode()
                type_id, size = struct.unpack("<II", data.read(8))
                if name in tensors:
                    raise ValueError(f"the tensor {name!r} appears twice")
                if data.tell() + size > len(data):
                    raise ValueError(f"it is truncated inside {name!r}")
                tensors[name] = ListedTensor(type_id, data.tell(), size)
                data.seek(data.tell() + size)
        except struct.error:
            raise BadInput(f"{problem}: it is truncated") from None
        except ValueError as error:
            raise BadInput(f"{problem}: {error}") from None
        if extra := len(data) - data.tell():
            raise BadInput(f"{problem}: {extra:,} bytes follow its last tensor")
    return tensors
