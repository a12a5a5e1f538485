"""Fuzzes the receipt loader and verifier: `python -m fuzz.receipt -max_total_time=600`.

Random bytes would stop at the receipt's digest. So an input's first byte says what the rest is: a
whole file, a payload, or edits to a real receipt whose digests are then made to agree again.
Verifying may fail or raise BadInput, and nothing else, and no edit may pass under the signer's key.
"""

import base64
import copy
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

import atheris

from fuzz.harness import fuzz, write_anew

with atheris.instrument_imports(include=["quantledger"]):
    from quantledger.errors import BadInput
    from quantledger.formats.strict_json import digest_json
    from quantledger.pipeline.verify import Demands, verify

from tests.forgery import rehash, statement

SIGNED = Path("tests/fixtures/stored-by-0.1/receipt.json")
DEMO = Path("receipts/demo.receipt.json")
FILE, PAYLOAD, EDIT_DEMO, EDIT_SIGNED = range(4)
ODD_VALUES = (None, True, 0, -1, 2**53, 1e308, 5e-324, "", "..", "a/b", "\0", "\ud800", [], {})
BULKY = {
    "timeline", "bins", "per_window", "packages", "engine_libraries", "tensors", "domains",
    "kld_percentiles", "delta_p_percentiles",
}  # fmt: skip

Place = tuple[str | int, ...]


def seeds(_: Path) -> list[bytes]:
    envelope = json.loads(SIGNED.read_bytes())
    return [
        bytes([FILE]) + json.dumps(envelope | {"payload": "e30="}).encode(),
        bytes([PAYLOAD]) + base64.b64decode(envelope["payload"]),
        *(
            bytes([kind]) + Random(n).randbytes(8)
            for kind in (EDIT_DEMO, EDIT_SIGNED)
            for n in range(20)
        ),
    ]


def check(path: Path, data: bytes) -> None:
    kind, rest = min(data[:1] or [FILE]), data[1:]
    envelope = json.loads(SIGNED.read_bytes())
    signed = base64.b64decode(envelope["payload"])
    payload = rest if kind <= PAYLOAD else _edited(DEMO if kind == EDIT_DEMO else SIGNED, rest)
    envelope["payload"] = base64.b64encode(payload).decode()
    write_anew(path, rest if kind == FILE else json.dumps(envelope).encode())
    with suppress(BadInput):
        found = verify(path, Demands(key=SIGNED.with_name("key.pub")))
        assert not found.passed or payload == signed


def _edited(receipt: Path, data: bytes) -> bytes:
    text, places, words = _original(receipt)
    content, choices = json.loads(text), atheris.FuzzedDataProvider(data[:24])
    # An edit may remove what a later one, or the mending of the digests, looks for.
    if_possible = suppress(LookupError, TypeError, AttributeError, BadInput)
    with if_possible:
        while choices.remaining_bytes():
            *above, key = choices.PickValueInList(places)
            holder = _at(content, above)
            match choices.ConsumeIntInRange(0, 5):
                case 0:
                    del holder[key]
                case 1:
                    holder[key] = copy.copy(choices.PickValueInList(ODD_VALUES))
                case 2:
                    holder[key] = choices.PickValueInList(words)
                case 3:
                    holder[key] = copy.deepcopy(_at(content, choices.PickValueInList(places)))
                case 4:
                    holder[key] = type(holder[key])()
                case _ if isinstance(holder, list):
                    holder.append(copy.deepcopy(holder[key]))
                case _:
                    holder[choices.PickValueInList(words)] = holder.pop(key)
    with if_possible:
        rehash(content["predicate"])
    with if_possible:
        del content["predicate"]["digest"]
        content["predicate"]["digest"] = digest_json(content)
    return json.dumps(content).encode()


@cache
def _original(receipt: Path) -> tuple[str, list[Place], list[str]]:
    """Its statement, every place in it, and every key and text."""
    content = json.loads(json.dumps(statement(receipt)), object_hook=_shortened)
    places = list(_places(content, ()))
    parts = [part for place in places for part in (place[-1], _at(content, place))]
    return json.dumps(content), places, sorted({part for part in parts if isinstance(part, str)})


def _shortened(table: dict[str, Any]) -> dict[str, Any]:
    """These parts only repeat themselves, and would take most of the time and of the edits."""
    for key in table.keys() & BULKY:
        value = table[key]
        if isinstance(value, list | dict):
            table[key] = value[:1] if isinstance(value, list) else dict(list(value.items())[:1])
    return table


def _places(value: Any, place: Place) -> Iterator[Place]:
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*place, key)
            yield from _places(value[key], (*place, key))


def _at(value: Any, place: Place | list[str | int]) -> Any:
    for key in place:
        value = value[key]
    return value


if __name__ == "__main__":
    fuzz(check, seeds)
