import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantledger.formats.ggml_types import TYPES, type_id
from quantledger.kernels.grids import GRIDS
from quantledger.kernels.packing import Blocks
from quantledger.runners.engine import dequantize


def random_blocks(grid, rng, count):
    def units():  # any finite fp16: both signs, zeros and subnormals too
        halves = rng.integers(0, 1 << 16, (count, 1), np.uint16).view(np.float16)
        return np.where(np.isfinite(halves), halves, np.float16(0))

    def steps():
        fewest, most = grid.steps or (1, 1)
        return rng.integers(fewest, most, (count, grid.block // grid.group), np.int8, endpoint=True)

    codes = rng.integers(0, len(grid.levels), (count, grid.block), np.uint8)
    return Blocks(codes, units(), steps(), units(), steps())


@pytest.mark.parametrize("name", GRIDS)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32), count=st.integers(1, 40))
def test_ggml_reads_back_exactly_what_was_packed(name, seed, count):
    grid = GRIDS[name]
    blocks = random_blocks(grid, np.random.default_rng(seed), count)

    packed = grid.pack(blocks)

    assert packed.shape == (count, TYPES[type_id(name)].block_bytes)
    assert dequantize(type_id(name), packed).tobytes() == grid.values(blocks).tobytes()


@pytest.mark.parametrize("name", GRIDS)
def test_a_level_has_its_index_as_its_code(name):
    grid = GRIDS[name]
    assert grid.codes(np.array(grid.levels, np.float32)).tolist() == list(range(len(grid.levels)))
