"""The GPU code path, with array-api-strict in CuPy's place: it refuses whatever is outside the standard."""

import sys
from types import SimpleNamespace

import array_api_strict
import numpy as np
import pytest
from linear_records import OSCILLATOR, driven, record, snapshots, stationary
from numpy.testing import assert_allclose

import sdefit
from sdefit.terms.basis import Basis


def swirl(t, x, u):
    return np.column_stack([x[:, 1] - np.sin(2 * x[:, 0]), u[:, 0] - x[:, 0] - x[:, 1]])


def coupled_noise(t, x, u):
    return (0.2 + 0.15 * np.tanh(x[:, :1, None])) * np.array([[1, 0.6], [0.6, 1]])


def swirling():
    truth, rng = sdefit.SDE(swirl, coupled_noise), np.random.default_rng(0)
    return [
        truth.simulate(rng.normal(size=(150, 2)), np.arange(16) / 10, control=u, rng=rng) for u in (-1, 0, 1)
    ]


def noisily_measured():
    states = stationary(OSCILLATOR, 0.1, 100, paths=60)
    return record(states + np.random.default_rng(1).normal(0, 0.1, states.shape), 0.1)


KERNEL = {"length_scales": [np.inf, 2, 2, np.inf], "centres": 12, "diffusion": "full"}
CASES = {
    "paths": (swirling, {"diffusion": "full"}),
    "sensor noise": (noisily_measured, {}),
    "known sensor noise": (noisily_measured, {"sensor_noise": 0.1, "length_scales": 2, "centres": 8}),
    "snapshots": (lambda: [snapshots(run) for run in swirling()], KERNEL),
    "snapshots, searched": (lambda: [snapshots(run) for run in driven([-1, 1, np.sin])], {}),
    "hard constraint": (swirling, KERNEL | {"constraint": "hard", "kernel": "matern"}),
}


@pytest.fixture
def device_arrays(monkeypatch):
    """The sizes of the inputs whose features were evaluated on the device."""
    stand_in = SimpleNamespace(zeros=array_api_strict.zeros, ndarray=type("ndarray", (), {}))
    monkeypatch.setitem(sys.modules, "cupy", stand_in)
    seen, pieces = [], Basis.pieces

    def watched(self, z, clipped, xp):
        if not isinstance(z, np.ndarray):
            seen.append(z.shape[1])
        return pieces(self, z, clipped, xp)

    monkeypatch.setattr(Basis, "pieces", watched)
    return seen


@pytest.mark.parametrize("case", CASES)
def test_a_fit_on_the_device_equals_the_one_on_the_host(case, device_arrays):
    make, options = CASES[case]
    runs = make()
    host = sdefit.fit(runs, **options)
    assert not device_arrays
    device = sdefit.fit(runs, device="cuda", **options)
    assert sum(device_arrays) >= host.record.n_observations
    assert device.record.terms == host.record.terms
    assert_allclose(device.drift_field(host.support), host.drift_field(host.support), atol=1e-5)
    assert_allclose(device.diffusion_at(host.support), host.diffusion_at(host.support), atol=1e-5)
    if "sensor" in case:
        assert_allclose(device.sensor_noise, 0.1, rtol=0.15)
    if options.get("diffusion") == "full":
        assert device.diffusion_field.inputs[1].any()  # the off-diagonal entry varies


def test_without_cupy_the_device_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    runs = driven([0, 1], paths=5)
    with pytest.raises(ValueError, match=r'needs an NVIDIA GPU and CuPy.*device="cpu"'):
        sdefit.fit(runs, device="cuda")
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        sdefit.systems.OU.sde.simulate([0], [0, 1], device="cuda")
