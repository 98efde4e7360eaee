"""Logs of a controller at work, whose output carries the noise of the system and of its sensor."""

import numpy as np
import pytest

import sdefit
from sdefit import Experiment, Sampled

LAWS = {
    "proportional": lambda error, rng: 3 * error,
    "saturated": lambda error, rng: np.clip(5 * error, -1.5, 1.5),
    "relay": lambda error, rng: 1.5 * np.sign(error),
}


def dithered(error, rng):
    return 2 * error + rng.normal(size=error.shape)


def log_of(law, dt, count, steps, sensor, reference=1.0):
    """Times, readings and controls of dX = (u − X) dt + 0.5 dW, with a new set point every two time units."""
    rng, decay = np.random.default_rng(1), np.exp(-dt)
    x, readings, controls = rng.normal(0, 0.5, (count, 1)), [], []
    for k in range(steps):
        if k % round(2 / dt) == 0:
            target = reference * rng.normal(size=x.shape)
        readings.append(x + rng.normal(0, sensor, x.shape))
        controls.append(law(target - readings[-1], rng))
        x = decay * x + (1 - decay) * controls[-1] + rng.normal(0, (0.125 * (1 - decay**2)) ** 0.5, x.shape)
    times = dt * np.arange(steps)
    return times, np.stack(readings, 1), Sampled(times, np.stack(controls, 1))


def assert_is_the_plant(model, tolerance=0.06):
    slopes = model.drift(1.0, [[0.5], [0.0]], [[0.0], [0.5]]).ravel() / 0.5
    assert slopes == pytest.approx([-1, 1], abs=tolerance)
    assert model.diffusion(1.0, [0.0], [0.0]).item() == pytest.approx(0.25, rel=0.05)


@pytest.mark.parametrize("law", LAWS)
def test_any_law_with_a_noisy_sensor(law):
    times, readings, control = log_of(LAWS[law], 0.05, 50, 2000, sensor=0.1)
    assert_is_the_plant(sdefit.fit(Experiment.from_paths(times, readings, control=control)))


def test_a_loop_that_is_excited_only_by_dither():
    times, readings, control = log_of(dithered, 0.05, 100, 2000, sensor=0.1, reference=0)
    assert_is_the_plant(sdefit.fit(Experiment.from_paths(times, readings, control=control)), 0.1)


def test_a_fast_loop_whose_readings_are_mostly_noise():
    times, readings, control = log_of(LAWS["saturated"], 0.002, 16, 25_000, sensor=0.1)
    assert_is_the_plant(sdefit.fit(Experiment.from_paths(times, readings, control=control)))


def test_a_state_that_is_logged_less_often_than_the_control():
    times, readings, control = log_of(LAWS["proportional"], 0.05, 50, 2000, sensor=0)
    assert_is_the_plant(sdefit.fit(Experiment.from_paths(times[::3], readings[:, ::3], control=control)))


def test_a_loop_with_half_its_readings_missing():
    times, readings, control = log_of(LAWS["proportional"], 0.05, 50, 2000, sensor=0)
    readings[np.random.default_rng(2).random(readings.shape) < 0.5] = np.nan
    assert_is_the_plant(sdefit.fit(Experiment.from_paths(times, readings, control=control)))
