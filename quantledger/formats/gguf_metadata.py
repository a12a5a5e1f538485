"""GGUF's key-value section. Reading it only finds the values; each is decoded when asked for."""

import struct
from collections.abc import Iterator, Mapping
from mmap import mmap
from typing import Any

MAX_KEYS = 65_536
MAX_NAME_BYTES = 65_535
MAX_ARRAYS = 1 << 17
MAX_ITEMS = 1 << 24
"""Of all the arrays in a header together."""
MAX_NESTING = 4
MAX_HEADER_BYTES = 256 << 20

STRING, ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_SCALAR_TYPES = {code: value_type for value_type, code in _SCALARS.items()}
_TYPE_NAMES = (
    "uint8", "int8", "uint16", "int16", "uint32", "int32", "float32",
    "bool", "string", "array", "uint64", "int64", "float64",
)  # fmt: skip
_LENGTH = struct.Struct("<Q")

Value = bool | int | float | str | list[int] | list[float] | list[str]


class Cursor:
    """Reads little-endian fields. EOFError past the end; ValueError says what else is wrong."""

    def __init__(self, data: bytes | mmap, position: int = 0) -> None:
        self.data = data
        self.position = position
        self._arrays = self._items = 0

    def skip(self, size: int) -> int:
        """Move on, and return where the skipped bytes start."""
        start = self.position
        self.position += size
        if self.position > MAX_HEADER_BYTES:
            raise ValueError(f"its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
        if self.position > len(self.data):
            raise EOFError
        return start

    def unpack(self, fields: str) -> tuple[Any, ...]:
        layout = "<" + fields
        return struct.unpack_from(layout, self.data, self.skip(struct.calcsize(layout)))

    def name(self) -> str:
        (length,) = self.unpack("Q")
        require_at_most(length, MAX_NAME_BYTES, "bytes in a name")
        name = self.data[self.skip(length) : self.position]
        try:
            return name.decode()
        except UnicodeDecodeError:
            raise ValueError(f"the name {name[:60]!r} is not UTF-8") from None

    def skip_values(self, value_type: int, count: int, depth: int = 0) -> None:
        if value_type in _SCALARS:
            self.skip(count * struct.calcsize("<" + _SCALARS[value_type]))
        elif value_type == STRING:
            self._skip_strings(count)
        elif value_type == ARRAY:
            self._skip_arrays(count, depth + 1)
        else:
            raise ValueError(f"a metadata value has the unknown type {value_type}")

    def _skip_arrays(self, count: int, depth: int) -> None:
        require_at_most(depth, MAX_NESTING, "levels of nested arrays")
        self._arrays += count
        require_at_most(self._arrays, MAX_ARRAYS, "arrays")
        for _ in range(count):
            item_type, items = self.unpack("IQ")
            self._items += items
            require_at_most(self._items, MAX_ITEMS, "items in arrays")
            self.skip_values(item_type, items, depth)

    def _skip_strings(self, count: int) -> None:
        # Nearly all the time of reading a header is this loop, so bounds are checked after it.
        data, position, length_at = self.data, self.position, _LENGTH.unpack_from
        try:
            for _ in range(count):
                position += 8 + length_at(data, position)[0]
        except (struct.error, OverflowError):
            position += 8  # the length that could not be read
        self.skip(position - self.position)

    def values(self, value_type: int, count: int) -> list[Any]:
        """Decode values that `skip_values` has accepted."""
        if value_type in _SCALARS:
            return list(self.unpack(f"{count}{_SCALARS[value_type]}"))
        if value_type == ARRAY:
            return [self.values(*self.unpack("IQ")) for _ in range(count)]
        strings = []
        for _ in range(count):
            start = self.position + 8
            self.position = start + _LENGTH.unpack_from(self.data, self.position)[0]
            strings.append(self.data[start : self.position].decode(errors="replace"))
        return strings


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it declares {count:,} {what}, over the limit of {limit:,}")


class Metadata(Mapping[str, Any]):
    """Values are int, float, bool, str, or lists of them."""

    def __init__(self, encoded: Mapping[str, bytes]) -> None:
        self.encoded = encoded
        """Each value as it is stored, type tag first: for comparing and copying it exactly."""
        self._decoded: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._decoded:
            cursor = Cursor(self.encoded[key])
            self._decoded[key] = cursor.values(cursor.unpack("I")[0], 1)[0]
        return self._decoded[key]

    def __contains__(self, key: object) -> bool:
        return key in self.encoded

    def __iter__(self) -> Iterator[str]:
        return iter(self.encoded)

    def __len__(self) -> int:
        return len(self.encoded)


def read_metadata(cursor: Cursor, count: int) -> Metadata:
    require_at_most(count, MAX_KEYS, "metadata keys")
    encoded: dict[str, bytes] = {}
    for _ in range(count):
        key = cursor.name()
        if not key:
            raise ValueError("a metadata key is empty")
        if key in encoded:
            raise ValueError(f"the metadata key {key!r} appears twice")
        start = cursor.position
        cursor.skip_values(cursor.unpack("I")[0], 1)
        encoded[key] = cursor.data[start : cursor.position]
    return Metadata(encoded)


def encode_name(text: str) -> bytes:
    data = text.encode()
    return _LENGTH.pack(len(data)) + data


def encode_value(value: Value) -> bytes:
    """As `Metadata.encoded` holds it, in the types that llama.cpp expects.

    Floats take 32 bits. A lone integer is unsigned and those in a list are signed, also 32 bits.
    """
    if isinstance(value, str):
        return struct.pack("<I", STRING) + encode_name(value)
    if not isinstance(value, list):
        code = {bool: "?", int: "I", float: "f"}[type(value)]
        return struct.pack(f"<I{code}", _SCALAR_TYPES[code], value)
    items: list[Any] = value
    if not items or isinstance(items[0], str):
        return struct.pack("<IIQ", ARRAY, STRING, len(items)) + b"".join(map(encode_name, items))
    code = "f" if isinstance(items[0], float) else "i"
    return struct.pack(f"<IIQ{len(items)}{code}", ARRAY, _SCALAR_TYPES[code], len(items), *items)


def value_type_name(encoded: bytes) -> str:
    """Such as `uint32`, or `array of string`."""
    name = _TYPE_NAMES[encoded[0]]
    return f"{name} of {_TYPE_NAMES[encoded[4]]}" if encoded[0] == ARRAY else name
