import numpy as np
import pytest

from quantledger.formats.ggml_types import type_id
from quantledger.kernels.grids import GRIDS
from quantledger.kernels.quantizer import Curvature, Quantizer
from quantledger.kernels.solver import Hessian, Problem, Solver
from quantledger.runners.engine import dequantize, quantize_chunk

INPUTS, OUTPUTS, TOKENS = 512, 50, 3000


@pytest.fixture(scope="module")
def layer():
    """Correlated inputs of uneven size, as real activations are, and heavy-tailed weights."""
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(INPUTS, INPUTS)) / np.arange(1, INPUTS + 1)[:, None] ** 0.7
    inputs = rng.normal(size=(TOKENS, INPUTS)) @ mixing * rng.lognormal(0, 0.4, INPUTS)
    weights = rng.standard_t(8, (OUTPUTS, INPUTS)) * 0.05
    return inputs.astype(np.float32), weights.astype(np.float32)


def problem_of(inputs, weights, drift=None):
    pull = np.zeros_like(weights) if drift is None else drift.T @ inputs
    return Problem(Hessian(inputs.T @ inputs, len(inputs)), weights, pull)


def solve(problem, name, method="full", threads=2):
    with Solver(method, threads) as solver:
        packed, values = solver.solve(problem, GRIDS[name])
    assert np.array_equal(dequantize(type_id(name), packed), values)
    return values


def error(inputs, wanted, candidate):
    return np.square(wanted - inputs.astype(np.float64) @ candidate.T).sum()


@pytest.mark.parametrize("name", GRIDS)
def test_both_methods_beat_ggml_with_an_importance_matrix(layer, name):
    inputs, weights = layer
    importance, wanted = np.square(inputs).mean(axis=0), inputs @ weights.T
    stock = dequantize(type_id(name), quantize_chunk(type_id(name), weights, importance))

    full, scales = (solve(problem_of(inputs, weights), name, way) for way in ("full", "scales"))

    assert error(inputs, wanted, full) < 0.35 * error(inputs, wanted, stock)
    # Scales alone know only the diagonal, as ggml does, so that is where the two compare.
    assert ((scales - weights) ** 2 @ importance).sum() < (
        (stock - weights) ** 2 @ importance
    ).sum()


@pytest.mark.parametrize("name", ["Q4_0", "IQ4_NL"])
def test_plain_rounding_takes_the_nearest_level(layer, name):
    grid, weights = GRIDS[name], layer[1]
    quantizer = Quantizer(grid, weights.T.copy(), np.ones(INPUTS, np.float32))

    quantizer.round_to_nearest()

    blocks, wanted = quantizer.blocks(), weights.reshape(-1, 32)
    choices = blocks.scale_unit[..., None] * np.array(grid.levels, np.float32)
    nearest = np.abs(wanted[..., None] - choices).min(axis=-1)
    assert np.allclose(np.abs(wanted - grid.values(blocks)), nearest, atol=1e-7)
    assert (blocks.scale_unit > 0).any() and (blocks.scale_unit < 0).any()


def test_drift_that_the_inputs_predict_is_absorbed(layer):
    # Many tokens for each input: with few, the solver rightly distrusts the regression.
    inputs, weights = layer[0][:, :128], layer[1][:, :128].copy()
    shift = np.random.default_rng(1).normal(0, 0.02, weights.shape).astype(np.float32)
    drift, wanted = inputs @ shift.T, inputs @ (weights + shift).T

    healed = solve(problem_of(inputs, weights, drift), "Q4_0")

    assert error(inputs, wanted, healed) < 0.1 * error(inputs, wanted, weights)


def test_a_few_random_directions_estimate_the_leverage(layer):
    inputs = layer[0]
    hessian = Hessian(inputs.T @ inputs, TOKENS)
    exact = np.vecdot(hessian.absorb(inputs), inputs)

    ratios = hessian.leverage(inputs) / exact

    assert ratios.mean() == pytest.approx(1, abs=0.1) and ratios.std() < 0.3


def test_the_error_from_the_hessian_is_the_error_on_the_tokens(layer):
    inputs, weights = layer
    rng = np.random.default_rng(2)
    drift = rng.normal(0, 0.1, (TOKENS, OUTPUTS)).astype(np.float32)
    old, new = (weights + rng.normal(0, s, weights.shape).astype(np.float32) for s in (0.02, 0.01))

    saving = problem_of(inputs, weights, drift).saving(old, new)

    before, after = (error(inputs, inputs @ weights.T + drift, each) for each in (old, new))
    assert saving == pytest.approx(before - after, rel=1e-4)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K"])
def test_method_scales_folds_in_the_gain(layer, name):
    inputs, weights = layer
    outputs = inputs @ weights.T

    healed = inputs @ solve(problem_of(inputs, weights, 0.25 * outputs), name, "scales").T

    assert (1.25 * outputs * healed).sum() / np.square(healed).sum() == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("name", ["Q2_0", "Q4_1", "IQ4_XS", "Q2_K"])
def test_feedback_and_each_sweep_lower_the_error(layer, name):
    inputs, weights = layer
    grid, curvature = GRIDS[name], Curvature.of(inputs.T @ inputs)
    quantizer = Quantizer(grid, weights.T.copy(), curvature.importance)

    def error_now():
        values = grid.values(quantizer.blocks()).reshape(weights.shape)
        return error(inputs, inputs @ weights.T, values)

    quantizer.round_to_nearest()
    errors = [error_now()]
    quantizer.round_with_feedback(curvature)
    errors.append(error_now())
    for _ in range(2):
        quantizer.polish(curvature.hessian, 1)
        errors.append(error_now())

    assert (np.diff(errors) < 0).all()


@pytest.mark.parametrize("method", ["full", "scales"])
@pytest.mark.parametrize("name", GRIDS)
def test_silent_channels_and_extreme_rows_give_finite_weights(layer, name, method):
    inputs, weights = (array.copy() for array in layer)
    inputs[:, :70] = 0
    weights[0], weights[1], weights[2], weights[3] = 0, 0.25, 1e-30, -0.25
    weights[4] *= 1e12

    for problem in (problem_of(inputs, weights), problem_of(0 * inputs, weights)):
        values = solve(problem, name, method)
        assert np.isfinite(values).all()
        assert not values[0].any()
    # With no evidence, the weights themselves are the best guess.
    assert np.allclose(values[[1, 3]], weights[[1, 3]], rtol=0.01)
    assert np.square(values[5:] - weights[5:]).sum() < 0.2 * np.square(weights[5:]).sum()


def test_a_width_that_is_an_odd_number_of_blocks(layer):
    inputs, weights = layer[0][:, :96], layer[1][:3, :96].copy()
    wanted = inputs @ weights.T

    healed = solve(problem_of(inputs, weights), "Q4_0")

    assert error(inputs, wanted, healed) < 0.01 * np.square(wanted).sum()
