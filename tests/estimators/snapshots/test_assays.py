"""Snapshots as assays take them: a few uneven times, small samples, whole counts, brief pulses."""

import numpy as np
import pytest
from records import fine_paths, snapshots

import sdefit
from sdefit import Experiment, Sampled
from sdefit.data.controls import as_control
from sdefit.estimators.snapshots.quadrature import Quadrature
from sdefit.estimators.snapshots.scales import Scales

pytestmark = pytest.mark.filterwarnings("ignore::sdefit.ExtrapolationWarning")


def relaxed(times, u):
    """Mean and standard deviation of dX = (u − X) dt + 0.5 dW, which starts from N(0, 0.125)."""
    return u * -np.expm1(-np.asarray(times, float)), 0.125**0.5


def relaxing_run(times, u, rng, count=500):
    means, width = relaxed(times, u)
    return Experiment.from_snapshots(times, [rng.normal(m, width, (count, 1)) for m in means], control=u)


def assert_forecasts_relaxation(runs):
    times, start = np.array([0, 0.5, 1, 2, 4]), np.random.default_rng(1).normal(0, 0.125**0.5, (8000, 1))
    forecast = sdefit.fit(runs).simulate(start, times, control=1.0, rng=0).states[..., 0]
    means, width = relaxed(times, 1.0)
    assert forecast.mean(0) == pytest.approx(means, abs=0.04)
    assert forecast.std(0) == pytest.approx(width, rel=0.08)


@pytest.mark.parametrize("times", [[0, 0.25, 0.5, 1, 2, 24, 48], [0, 0.1, 1, 10, 100]])
def test_late_snapshots_on_the_plateau(times):
    rng = np.random.default_rng(0)
    assert_forecasts_relaxation([relaxing_run(times, u, rng) for u in (-1, 0, 0.5, 1.5, 2)])


def test_one_end_point_in_each_experiment():
    rng = np.random.default_rng(0)
    assert_forecasts_relaxation(
        [relaxing_run([0, t], u, rng) for u in (-1, 0.5, 2) for t in (0.5, 1, 2, 4, 8)]
    )


@pytest.mark.parametrize("doses", [(0, 2, 5, 10), (0.2, 2, 5, 10), (2, 5, 10)])
def test_counts_of_a_birth_and_death_process(doses):
    rng, times = np.random.default_rng(0), np.array([0, 0.5, 1, 2, 4])
    runs = [
        Experiment.from_snapshots(times, [rng.poisson(m, (300, 1)) for m in relaxed(times, u)[0]], control=u)
        for u in doses
    ]
    forecast = sdefit.fit(runs).simulate([0.0], times, control=7.0, n_paths=8000, rng=0).states[..., 0]
    assert forecast.mean(0) == pytest.approx(relaxed(times, 7)[0], rel=0.05)
    assert forecast.var(0) == pytest.approx(relaxed(times, 7)[0], rel=0.15)


def test_one_escape_from_a_well():
    times, start = np.array([0, 0.5, 1, 2, 3, 5]), np.random.default_rng(0).normal(-0.8, 0.35, (3000, 1))
    paths = fine_paths(lambda t, x, u: x - x**3 + 0.45, lambda t, x, u: 0.4, start, times, substeps=100)
    model = sdefit.fit(snapshots(times, paths, fresh=True))
    assert model.score(snapshots(times, paths)).law_distance < 0.1


def test_the_settling_rate_and_the_grain_are_found():
    rng, times = np.random.default_rng(0), np.array([0, 0.25, 0.5, 5])
    clouds = [
        np.column_stack([rng.poisson(m, 1000), rng.normal(size=1000)]) for m in relaxed(2 * times, 400)[0]
    ]
    scales = Scales.of([(times, clouds, as_control(None))])
    assert scales.rates == pytest.approx([2, 0], rel=0.05)
    assert scales.grain[1] < 0.1 < 1 <= scales.grain[0]


def test_a_long_interval_integrates_a_relaxation_exactly():
    times = np.array([0, 0.1, 20])
    rule = Quadrature.between(times, as_control(None), np.array([2.0]))
    integral = rule.weights[1] @ (3 + np.exp(-2 * times[rule.snapshots]))
    assert integral == pytest.approx(3 * 19.9 + np.exp(-0.2) / 2)


def test_a_brief_pulse_keeps_its_height():
    pulse = Sampled([0, 0.4, 0.5, 2], [0.0, 3.0, 0.0])
    rule = Quadrature.between(np.arange(3.0), pulse, np.zeros(1))
    assert rule.weights @ np.tanh(rule.controls[:, 0]) == pytest.approx([0.1 * np.tanh(3), 0])


def test_a_smooth_pulse_between_snapshots_is_not_missed():
    pulse = as_control(lambda t: np.exp(-0.5 * ((t - 1.5) / 0.03) ** 2))
    rule, area = Quadrature.between(np.arange(5.0), pulse, np.zeros(1)), 0.03 * (2 * np.pi) ** 0.5
    assert rule.weights @ rule.controls[:, 0] == pytest.approx([0, area, 0, 0], abs=1e-6)
    assert rule.weights[1] @ rule.controls[:, 0] ** 2 == pytest.approx(area / 2**0.5, rel=0.02)


def test_a_forecast_from_one_state_warns_unless_the_data_began_at_a_point():
    rng, times = np.random.default_rng(0), np.array([0, 0.5, 1, 2])
    model = sdefit.fit([relaxing_run(times, u, rng) for u in (-1, 0, 2)])
    with pytest.warns(sdefit.ExtrapolationWarning, match="starts from one state"):
        model.simulate([0.0], times, control=1.0)
    assert not model.outside_data(model.simulate(rng.normal(0, 0.35, (200, 1)), times, control=1.0))

    clouds = [rng.normal(0, t**0.5, (500, 1)) for t in times]
    model = sdefit.fit(Experiment.from_snapshots(times, clouds))
    assert not model.outside_data(model.simulate([0.0], times))
