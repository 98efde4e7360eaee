"""The systems and the data of `accuracy.py`.

The data comes from an integrator of its own, which asks sdefit only for the true coefficients and controls.
A change to the fit, or to the simulator that the fit uses, therefore leaves the data as it was.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import problems

import sdefit
from sdefit import systems

LONGEST_STEP, FEWEST_STEPS = 0.026, 4  # of the integrator, between two readings
FRESH_COUNT, FRESH_EVERY = 400, 4
HELD_OUT_PATHS = 10
SETPOINT_HOLD = 2.0


def _spiral(t, x, u):
    return np.column_stack([x[:, 1] - 0.6 * x[:, 0], u[:, 0] - np.tanh(x[:, 0]) - 0.8 * x[:, 1]])


def _shared_noise(t, x, u):
    """The first state's noise grows with the control; the second's, and their correlation, follow states."""
    first, second = 0.3 + 0.1 * np.tanh(u[:, 0]), 0.35 + 0.1 * np.sin(x[:, 1])
    both = 0.7 * np.tanh(x[:, 0] + 0.5) * first * second
    return np.column_stack([first**2, both, both, second**2]).reshape(-1, 2, 2)


def _rayleigh(t, x, u):
    return np.column_stack([x[:, 1], 0.8 * x[:, 1] - 0.4 * x[:, 1] ** 3 - 1.5 * x[:, 0] + u[:, 0]])


def _regulate(offset, gains, t, x):
    return offset - x @ gains[:, None]


def _random_regulator(rng):
    return sdefit.Feedback(partial(_regulate, rng.uniform(-1, 1), rng.uniform([-0.5, -0.2], [1, 1.2])))


def _with_steady_noise(drift, *variances):
    return sdefit.SDE(drift, lambda t, x, u: np.diag(variances))


DOUBLE_WELL = replace(problems.DOUBLE_WELL, n_paths=1000, n_controls=12)
PENDULUM = replace(
    problems.PENDULUM, sde=_with_steady_noise(problems.PENDULUM.sde.drift, 0.0, 0.1), n_controls=16
)
CORRELATED = replace(PENDULUM, name="correlated", sde=sdefit.SDE(_spiral, _shared_noise), n_paths=1000)
OSCILLATOR = systems.System(
    "feedback-oscillator",
    _with_steady_noise(_rayleigh, 0.03, 0.12),
    (1, 0),
    0.6,
    10,
    500,
    16,
    _random_regulator,
)
CHAIN = replace(problems.cascade(6), name="chain", n_paths=500, n_controls=24)

SYSTEMS = systems.SYSTEMS | {s.name: s for s in (DOUBLE_WELL, PENDULUM, CORRELATED, OSCILLATOR, CHAIN)}


def applied(control, t, x):
    """What `control` is at time `t` in the states `x`. An array or None stands for itself."""
    if isinstance(control, sdefit.Feedback):
        return control.function(t, x)
    return np.atleast_1d(control(t)) if callable(control) else control


def _advance(sde, x, start, end, control, rng):
    """Heun's rule for the drift, with the noise that holds halfway along the drift, as Itô's sense allows."""
    grid = np.linspace(start, end, 1 + max(FEWEST_STEPS, math.ceil((end - start) / LONGEST_STEP)))
    if isinstance(control, sdefit.Sampled):
        grid = np.union1d(grid, [jump for jump in control.times if start + 1e-9 < jump < end - 1e-9])
    jitter = 1e-30 * np.eye(x.shape[1])  # for the states that have no noise
    for before, after in pairwise(grid):
        step, middle = after - before, (before + after) / 2
        move = step * sde.drift(middle, x, applied(control, middle, x))
        halfway = x + move / 2
        root = np.linalg.cholesky(sde.diffusion(middle, halfway, applied(control, middle, halfway)) + jitter)
        kick = np.einsum("pij,pj->pi", root, rng.normal(0, math.sqrt(step), x.shape))
        guess = x + move + kick
        x = x + kick + (move + step * sde.drift(middle, guess, applied(control, middle, guess))) / 2
    return x


def _controls(system, seed):
    return [system.draw_control(rng=np.random.default_rng([seed, 1, i])) for i in range(system.n_controls)]


def tracked(system, seed):
    """Paths of the system's own size, under random controls."""
    rng, times, runs = np.random.default_rng([seed, 2]), system.times(), []
    for control in _controls(system, seed):
        states = [system.initial(system.n_paths, rng=rng)]
        for start, end in pairwise(times):
            states.append(_advance(system.sde, states[-1], start, end, control, rng))
        runs.append(sdefit.Experiment.from_paths(times, np.stack(states, 1), control=control))
    return runs


def unpaired(runs, seed):
    """The same individuals, shuffled at each time."""
    rng = np.random.default_rng([seed, 3])
    return [
        sdefit.Experiment.from_snapshots(
            run.times, list(map(rng.permutation, run.samples)), control=run.control
        )
        for run in runs
    ]


def fresh(system, seed):
    """New individuals in each snapshot, under the controls of `tracked`."""
    rng, times, runs = np.random.default_rng([seed, 4]), system.times(), []
    seen = times[::FRESH_EVERY]
    for control in _controls(system, seed):
        x, clouds = system.initial(FRESH_COUNT * len(seen), rng=rng), []
        for i, now in enumerate(times[times <= seen[-1]]):
            if i:
                x = _advance(system.sde, x, times[i - 1], now, control, rng)
            if i % FRESH_EVERY == 0:
                clouds.append(x[:FRESH_COUNT].copy())
                x = x[FRESH_COUNT:]
        runs.append(sdefit.Experiment.from_snapshots(seen, clouds, control=control))
    return runs


@dataclass(frozen=True)
class Record:
    """A few long paths, as a logger writes them. The one control is held from each row to the next.

    It is a random setpoint within ±`reach`, less `gain` times the first state's reading. `noise` is the
    sensors' standard deviation, `resolution` what they round to, and `spoil(readings, rng)` edits the log.
    """

    system: systems.System
    n_paths: int
    rows: int
    step: float = 0.1
    noise: float = 0.0
    resolution: float = 0.0
    reach: float = 1.5
    gain: float = 0.0
    spoil: Callable | None = None

    @property
    def sensor_noise(self):
        return math.hypot(self.noise, self.resolution / math.sqrt(12))

    def draw(self, seed):
        """The experiment to fit, and the times, true states and controls along other paths like its own."""
        rng, times = np.random.default_rng([seed, 5]), self.step * np.arange(self.rows)
        count, hold = self.n_paths + HELD_OUT_PATHS, max(round(SETPOINT_HOLD / self.step), 1)
        x, log = self.system.initial(count, rng=rng), []
        for row, now in enumerate(times):
            if row % hold == 0:
                setpoint = rng.uniform(-self.reach, self.reach, (count, 1))
            reading = rng.normal(x, self.noise)
            if self.resolution:
                reading = self.resolution * np.round(reading / self.resolution)
            u = setpoint - self.gain * reading[:, :1]
            log.append((x, reading, u))
            x = _advance(self.system.sde, x, now, now + self.step, u, rng)
        states, readings, controls = (np.stack(column, 1) for column in zip(*log, strict=True))
        kept, held_out = slice(self.n_paths), slice(self.n_paths, None)
        if self.spoil:
            self.spoil(readings[kept], rng)
        run = sdefit.Experiment.from_paths(
            times, readings[kept], control=sdefit.Sampled(times, controls[kept])
        )
        return run, (
            np.tile(times, HELD_OUT_PATHS),
            np.vstack(states[held_out]),
            np.vstack(controls[held_out]),
        )


def _read_last_state_slowly(readings, rng):
    readings[:, np.arange(readings.shape[1]) % 5 > 0, -1] = np.nan


def _lose_a_fifth(readings, rng):
    readings[rng.random(readings.shape) < 0.2] = np.nan


def _add_spikes(readings, rng):
    hit = rng.random(readings.shape) < 0.005
    readings[hit] += rng.choice([-1, 1], hit.sum()) * rng.uniform(5, 20, hit.sum())


_LAG, _PAIR = systems.CONTROLLED_OU, problems.cascade(2)  # the lag's own noise is 0.11 in a step of 0.1

RECORDS = {
    "short": Record(_LAG, 1, 200),
    "loud-sensor": Record(_LAG, 1, 2000, noise=0.3),
    "faint-sensor": Record(_LAG, 1, 5000, noise=0.03),
    "noisy-double-well": Record(DOUBLE_WELL, 1, 3000, noise=0.1, reach=1),
    "noisy-pendulum": Record(PENDULUM, 3, 600, noise=0.05, reach=1),
    "slow-sensor": Record(_PAIR, 1, 2000, noise=0.05, spoil=_read_last_state_slowly),
    "missing": Record(_PAIR, 4, 400, noise=0.05, spoil=_lose_a_fifth),
    "glitches": Record(_LAG, 1, 1500, noise=0.05, spoil=_add_spikes),
    "closed-loop": Record(_LAG, 1, 2000, noise=0.15, gain=2),
    "coarse-steps": Record(DOUBLE_WELL, 4, 250, step=0.5, reach=1),
    "rounding": Record(_LAG, 1, 1000, resolution=0.25),
}
