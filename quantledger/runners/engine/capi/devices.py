"""The back ends that the engine was built with, and the devices that they find."""

import ctypes
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import NamedTuple

from quantledger.runners.engine.capi.library import bind, llama
from quantledger.schemas.engine import EngineBuild

CPU, GPU, INTEGRATED_GPU = range(3)


class _Properties(ctypes.Structure):
    """struct ggml_backend_dev_props, with room for the capabilities that we do not read."""

    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("memory_free", c_size_t),
        ("memory_total", c_size_t),
        ("type", c_int),
        ("device_id", c_char_p),
        ("capabilities", ctypes.c_char * 256),
    )


class Device(NamedTuple):
    kind: int
    backend: str
    memory: int
    identity: bytes
    """The same for one card that two back ends both see."""


@cache
def start_backends() -> None:
    llama.llama_backend_init()


@cache
def devices() -> Sequence[Device]:
    """Asking takes memory on a card, so what only tokenizes must not."""
    start_backends()
    count = bind("backend_dev_count", c_size_t)()
    return [_device(bind("backend_dev_get", c_void_p, c_size_t)(index)) for index in range(count)]


def _device(address: int) -> Device:
    found = _Properties()
    bind("backend_dev_get_props", None, c_void_p, c_void_p)(address, ctypes.byref(found))
    registry = bind("backend_dev_backend_reg", c_void_p, c_void_p)(address)
    backend = bind("backend_reg_name", c_char_p, c_void_p)(registry).decode()
    return Device(found.type, backend, found.memory_total, found.device_id or found.name)


def describe() -> EngineBuild:
    backends = {device.backend for device in devices() if device.kind != CPU}
    return EngineBuild(
        name="llama-cpp-python",
        version=llama.__version__,
        build_flags=llama.llama_print_system_info().decode().strip(" |"),
        backend="+".join([*sorted(backends), "CPU"]),
    )


def gpu_memory() -> int:
    """What the GPUs can hold, in bytes. Not what is free, which must never decide a result.

    The engine uses each card once, and integrated GPUs, of one back end, only if it has no card.
    """
    cards = {device.identity: device.memory for device in devices() if device.kind == GPU}
    integrated = [device for device in devices() if device.kind == INTEGRATED_GPU]
    return sum(cards.values()) or sum(
        device.memory for device in integrated if device.backend == integrated[0].backend
    )
