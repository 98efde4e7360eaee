"""What is too large is refused with a reason, and saving memory changes no result."""

import numpy as np
import pytest
from linear_records import driven, follower, snapshots
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import approx_fprime

import sdefit
from sdefit.compute import limits
from sdefit.estimators.snapshots import noise, rows, windows


@pytest.mark.parametrize(
    ("attempt", "reason"),
    [
        (lambda: sdefit.Experiment.from_paths([0, 1], np.zeros((1, 2, 25))), "25 states.*limit is 24"),
        (lambda: sdefit.Experiment.from_paths([0, 1], [0, 1], control=np.ones(25)), "25 channels.*is 24"),
        (lambda: sdefit.fit(driven([0], paths=2), centres=limits.MAX_CENTRES + 1), "grows with its cube"),
        (lambda: follower().simulate([0], np.arange(1e4), control=0, n_paths=10**9), "fewer output times"),
    ],
)
def test_past_a_limit_the_reason_is_given(attempt, reason):
    with pytest.raises(ValueError, match=reason):
        attempt()


def test_snapshots_refuse_a_basis_whose_matrices_would_fill_the_memory():
    run = sdefit.Experiment.from_snapshots([0, 1, 2], np.random.default_rng(0).normal(size=(3, 400, 6)))
    with pytest.raises(ValueError, match=r"unknowns.*limit is 8,000.*centres="):
        sdefit.fit(run, length_scales=0.5, centres=700)


def test_windows_that_give_up_their_noise_give_the_same_fit(monkeypatch):
    runs = [snapshots(run) for run in driven(np.linspace(-1, 1, 12), rows=11)]
    monkeypatch.setitem(rows._ROWS, rows.Effort.SAMPLE, 0)
    monkeypatch.setitem(rows._ROWS, rows.Effort.GLANCE, 0)
    kept = sdefit.fit(runs, length_scales=np.inf)
    dropped, drop = [], windows.Window.without_noise
    monkeypatch.setattr(windows.Window, "without_noise", lambda self: dropped.append(self) or drop(self))
    monkeypatch.setattr(rows, "_NOISE_BYTES", 0)
    assert_array_equal(sdefit.fit(runs, length_scales=np.inf).drift_field.weights, kept.drift_field.weights)
    assert len(dropped) == 4


def test_the_banded_likelihood_and_its_gradient_match_a_dense_one():
    rng = np.random.default_rng(0)
    bands, errors = np.append(rng.uniform(2, 3, 6), rng.uniform(-1, 0, 5)), rng.normal(size=6)

    def dense(bands):
        matrix = np.diag(bands[:6]) + np.diag(bands[6:], 1) + np.diag(bands[6:], -1)
        return (np.linalg.slogdet(matrix)[1] + errors @ np.linalg.solve(matrix, errors)) / 6

    value, *gradients = noise._deviance(bands[:6], bands[6:], errors)
    assert_allclose(value, dense(bands))
    assert_allclose(np.concatenate(gradients), approx_fprime(bands, dense), atol=1e-6)
