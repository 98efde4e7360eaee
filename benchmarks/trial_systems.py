"""Three small systems of different kinds, for the benchmarks of intervals and of the next experiment."""

from dataclasses import dataclass

import numpy as np

import sdefit


@dataclass(frozen=True)
class Trial:
    """A system that starts near `start`, with one control in ±`limit` that is held for half a time unit."""

    name: str
    sde: sdefit.SDE
    start: tuple[float, ...]
    limit: float

    times = np.linspace(0, 10, 101)
    knots = np.linspace(0, 10, 21)

    def initial(self, count, rng):
        return rng.normal(self.start, 0.2, (count, len(self.start)))

    def random_control(self, rng, reach=1.0):
        return sdefit.Sampled(self.knots, reach * rng.uniform(-self.limit, self.limit, len(self.knots) - 1))

    def experiment(self, control, n_paths, rng):
        starts = self.initial(n_paths, rng)
        return self.sde.simulate(starts, self.times, control=control, n_paths=n_paths, rng=rng, step=0.025)

    def snapshots(self, control, times, count, rng):
        """`count` new individuals at each time."""
        starts = self.initial(count * len(times), rng)
        paths = self.sde.simulate(starts, times, control=control, rng=rng, step=0.05)
        clouds = [paths.states[i :: len(times), i] for i in range(len(times))]
        return sdefit.Experiment.from_snapshots(times, clouds, control=control)


def inputs_along(runs):
    """Times (P,), states (P, n) and controls (P, d) of every observation."""
    t = np.concatenate([np.tile(run.times, len(run.states)) for run in runs])
    u = np.concatenate([np.tile(run.control(run.times), (len(run.states), 1)) for run in runs])
    return t, np.concatenate([np.concatenate(run.states) for run in runs]), u


def _swing(t, x, u):
    return np.column_stack([x[:, 1], -2 * np.sin(x[:, 0]) - 0.4 * x[:, 1] + u[:, 0] * np.cos(x[:, 0] / 2)])


LINEAR = Trial("linear", sdefit.SDE(lambda t, x, u: 0.5 + u - x, lambda t, x, u: [[0.2]]), (0.0,), 1.0)
DOUBLE_WELL = Trial(
    "double well",
    sdefit.SDE(lambda t, x, u: x - x**3 + u, lambda t, x, u: 0.1 + 0.05 * x[:, :, None] ** 2),
    (-1.0,),
    1.0,
)
PENDULUM = Trial("pendulum", sdefit.SDE(_swing, lambda t, x, u: np.diag([0.02, 0.1])), (0.0, 0.0), 2.0)
