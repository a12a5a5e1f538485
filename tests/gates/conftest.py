import pytest

from tests.gates.simulator import Simulator


@pytest.fixture
def sim():
    """An audit of nothing yet, with a reference model called "base"."""
    simulator = Simulator()
    simulator.model("base")
    return simulator
