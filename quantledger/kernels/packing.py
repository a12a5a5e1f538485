"""Lays quantized blocks out as ggml stores them. Each packer takes one block per array row."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Blocks:
    """A weight is `scale_unit · scale_steps · levels[code] + offset_unit · offset_steps`.

    Units are (blocks, 1), steps (blocks, groups in a block), codes (blocks, weights in a block).
    A type that stores no steps has them all 1, and one with no offset has an offset unit of 0.
    """

    codes: Bytes
    scale_unit: NDArray[np.float16]
    scale_steps: NDArray[np.int8]
    offset_unit: NDArray[np.float16]
    offset_steps: NDArray[np.int8]


def _fields(values: Bytes, bits: int, stride: int, above: int = 0) -> Bytes:
    """Take `bits` bits of each value from bit `above` on. Values `stride` apart share a byte."""
    per_byte = 8 // bits
    kept = (values >> np.uint8(above)) & np.uint8((1 << bits) - 1)
    runs = kept.reshape(len(values), -1, per_byte, stride)
    packed = runs[:, :, 0].copy()
    for place in range(1, per_byte):
        packed |= runs[:, :, place] << np.uint8(bits * place)
    return packed.reshape(len(values), -1)


def _join(*parts: NDArray[np.generic]) -> Bytes:
    return np.hstack([np.ascontiguousarray(part).view(np.uint8) for part in parts])


def _six_bit_pairs(blocks: Blocks) -> Bytes:
    """Eight scales and eight minima in 12 bytes: the last four of each are split over two."""
    scales, minima = blocks.scale_steps.view(np.uint8), blocks.offset_steps.view(np.uint8)
    return _join(
        scales[:, :4] | (scales[:, 4:] >> 4 << 6),
        minima[:, :4] | (minima[:, 4:] >> 4 << 6),
        (scales[:, 4:] & 15) | (minima[:, 4:] << 4),
    )


def q2_0(blocks: Blocks) -> Bytes:
    return _join(blocks.scale_unit, _fields(blocks.codes, 2, 1))


def q4_0(blocks: Blocks) -> Bytes:
    return _join(blocks.scale_unit, _fields(blocks.codes, 4, 16))


def q4_1(blocks: Blocks) -> Bytes:
    return _join(blocks.scale_unit, blocks.offset_unit, _fields(blocks.codes, 4, 16))


def q5_0(blocks: Blocks) -> Bytes:
    return _join(
        blocks.scale_unit, _fields(blocks.codes, 1, 1, above=4), _fields(blocks.codes, 4, 16)
    )


def q5_1(blocks: Blocks) -> Bytes:
    high, low = _fields(blocks.codes, 1, 1, above=4), _fields(blocks.codes, 4, 16)
    return _join(blocks.scale_unit, blocks.offset_unit, high, low)


def q8_0(blocks: Blocks) -> Bytes:
    return _join(blocks.scale_unit, blocks.codes - np.uint8(127))


def iq4_xs(blocks: Blocks) -> Bytes:
    steps = (blocks.scale_steps + 32).view(np.uint8)
    high, low = _fields(steps, 2, 1, above=4), _fields(steps, 4, 1)
    return _join(blocks.scale_unit, high, low, _fields(blocks.codes, 4, 16))


def q2_k(blocks: Blocks) -> Bytes:
    steps = blocks.scale_steps.view(np.uint8) | (blocks.offset_steps.view(np.uint8) << 4)
    return _join(steps, _fields(blocks.codes, 2, 32), blocks.scale_unit, -blocks.offset_unit)


def q3_k(blocks: Blocks) -> Bytes:
    steps = (blocks.scale_steps + 32).view(np.uint8)
    high, low = _fields(blocks.codes, 1, 32, above=2), _fields(blocks.codes, 2, 32)
    return _join(high, low, _fields(steps, 4, 8), _fields(steps, 2, 4, above=4), blocks.scale_unit)


def q4_k(blocks: Blocks) -> Bytes:
    low = _fields(blocks.codes, 4, 32)
    return _join(blocks.scale_unit, -blocks.offset_unit, _six_bit_pairs(blocks), low)


def q5_k(blocks: Blocks) -> Bytes:
    high, low = _fields(blocks.codes, 1, 32, above=4), _fields(blocks.codes, 4, 32)
    return _join(blocks.scale_unit, -blocks.offset_unit, _six_bit_pairs(blocks), high, low)


def q6_k(blocks: Blocks) -> Bytes:
    high, low = _fields(blocks.codes, 2, 32, above=4), _fields(blocks.codes, 4, 64)
    return _join(low, high, blocks.scale_steps, blocks.scale_unit)
