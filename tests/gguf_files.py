"""GGUF files written field by field, so that a test can make any of them wrong."""

import struct


def name(text):
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def u32(value):
    return struct.pack("<II", 4, value)


def write_gguf(path, tensors=(), metadata=None, alignment=32, offsets=None):
    """Each tensor is (name, shape in ggml's order, type id, bytes). Metadata is already encoded."""
    metadata = dict(metadata or {})
    if alignment != 32:
        metadata["general.alignment"] = u32(alignment)
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    header += b"".join(name(key) + value for key, value in metadata.items())
    body = b""
    for index, (tensor, shape, type_id, data) in enumerate(tensors):
        offset = offsets[index] if offsets else len(body)
        header += name(tensor) + struct.pack(f"<I{len(shape)}Q", len(shape), *shape)
        header += struct.pack("<IQ", type_id, offset)
        body += data + bytes(-len(data) % alignment)
    path.write_bytes(header + bytes(-len(header) % alignment) + body)
    return path
