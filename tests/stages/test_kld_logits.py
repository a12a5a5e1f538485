import numpy as np
import pytest
from scipy.special import rel_entr, softmax

from quantledger.errors import BadInput, Refused
from quantledger.formats.logit_array import LogitArray
from quantledger.stages import kld_logits
from tests.stage_runner import run_step


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.setattr(kld_logits, "_VALUES_AT_ONCE", 300)

    def run(reference, candidate):
        paths = {"reference": tmp_path / "reference.npy", "candidate": tmp_path / "candidate.npy"}
        for path, array in zip(paths.values(), (reference, candidate), strict=True):
            if isinstance(array, bytes):
                path.write_bytes(array)
            else:
                np.save(path, array)
        stage = kld_logits.KldLogits(candidate_logits="candidate", reference_logits="reference")
        return run_step(stage, tmp_path / "unused", **paths).candidates[0]

    return run


def logits():
    return np.random.default_rng(0).normal(0, 3, (2, 10, 100))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("types", [("<f4", "<f4"), ("<f2", ">f4"), ("<f4", "<f8")])
def test_matches_scipy_with_masked_tokens(compare, types, order):
    reference, candidate = (
        array.astype(dtype, order=order) for array, dtype in zip(logits(), types, strict=True)
    )
    reference[:, :5] = candidate[:, :3] = -np.inf
    expected, actual = (softmax(np.float64(array), axis=1) for array in (reference, candidate))
    found = compare(reference, candidate)
    assert found.mean_kld == pytest.approx(rel_entr(expected, actual).sum(axis=1).mean(), rel=1e-11)
    assert (found.tokens, found.perplexity, found.intervals) == (10, None, {})


def test_an_infinite_divergence_is_refused_with_its_row_and_token(compare):
    reference, candidate = logits()
    candidate[7, 42] = -np.inf
    with pytest.raises(Refused, match=r"candidate\.npy, row 7: .*infinite.* token 42"):
        compare(reference, candidate)


def test_nan_and_wholly_masked_rows_are_named(compare):
    good, bad = logits()
    bad[8, 1] = np.nan
    with pytest.raises(BadInput, match=r"candidate\.npy, row 8: .*NaN"):
        compare(good, bad)
    bad[8] = -np.inf
    with pytest.raises(BadInput, match=r"reference\.npy, row 8: every token is masked"):
        compare(bad, good)


@pytest.mark.parametrize(
    ("candidate", "cause"),
    [
        (np.zeros((10, 99)), "10 rows of 99"),
        (np.zeros(100), "shape"),
        (np.zeros((0, 100)), "shape"),
        (np.zeros((10, 100), int), "not floating-point"),
        (np.array([{}]), "not a whole .npy"),
        (b"", "not a whole .npy"),
        (b"some text that is no array", "not a whole .npy"),
    ],
)
def test_unusable_arrays_are_refused(compare, candidate, cause):
    with pytest.raises(BadInput, match=cause):
        compare(logits()[0], candidate)


def test_a_truncated_array_is_refused(compare, tmp_path):
    compare(*logits())
    with pytest.raises(BadInput, match=r"candidate\.npy is not a whole"):
        compare(logits()[0], (tmp_path / "candidate.npy").read_bytes()[:-8])


def test_rows_past_two_to_the_31_values_are_read_without_the_rest(tmp_path):
    path, shape = tmp_path / "sparse.npy", (8200, 1 << 18)
    np.lib.format.open_memmap(path, "w+", np.float16, shape)[-1, -1] = 12
    last = LogitArray(path).read(slice(8199, 8200))
    assert (last.shape, last.argmax(), last.max()) == ((1, 1 << 18), (1 << 18) - 1, 12)
