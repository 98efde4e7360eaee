"""The five systems of the paper's section 5, for examples and benchmarks.

>>> runs = sdefit.systems.CONTROLLED_OU.experiments(n_controls=4, n_paths=200, rng=0)
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from sdefit.compute.arrays import Array, Seed, check_count
from sdefit.data.controls import ControlLike, Sampled
from sdefit.data.experiment import Experiment
from sdefit.model.sde import SDE


@dataclass(frozen=True, eq=False)
class System:
    """A known SDE with the paper's recipe for its data.

    Attributes
    ----------
    initial_mean, initial_std
        The initial law is Gaussian, with independent states.
    n_paths, n_controls
        The size of the paper's training set: paths per experiment, and experiments.
    family : `rng -> control`, or None for a system with no control
    """

    name: str
    sde: SDE
    initial_mean: tuple[float, ...]
    initial_std: float
    horizon: float
    n_paths: int
    n_controls: int = 1
    family: Callable[[np.random.Generator], ControlLike] | None = None

    def times(self, count: int = 100) -> Array:
        """Evenly spaced times from zero to the horizon."""
        return np.linspace(0, self.horizon, count)

    def initial(self, count: int, *, rng: Seed = None) -> Array:
        """Samples (count, n) of the initial law."""
        shape = (count, len(self.initial_mean))
        return np.random.default_rng(rng).normal(self.initial_mean, self.initial_std, shape)

    def draw_control(self, *, rng: Seed = None) -> ControlLike:
        """A random member of the control family."""
        return self.family(np.random.default_rng(rng)) if self.family else None

    def experiment(
        self,
        control: ControlLike = None,
        *,
        n_paths: int | None = None,
        n_times: int = 100,
        snapshots: bool = False,
        fresh: bool = False,
        rng: Seed = None,
    ) -> Experiment:
        """Simulate one experiment under `control`.

        Parameters
        ----------
        snapshots : bool
            Whether to forget which individual is which.
        fresh : bool
            Whether to take snapshots of new individuals at each time, as a destructive assay does.
        """
        count = self.n_paths if n_paths is None else n_paths
        check_count("n_paths", count)
        check_count("n_times", n_times)
        if (control is None) != (self.family is None):
            raise ValueError(f"{self.name} " + ("needs a control" if self.family else "takes no control"))
        generator, times = np.random.default_rng(rng), self.times(n_times)

        def paths(until: int) -> Experiment:
            start = self.initial(count, rng=generator)
            return self.sde.simulate(start, times[:until], control=control, n_paths=count, rng=generator)

        if fresh:
            clouds = [paths(i + 1).states[:, -1].copy() for i in range(n_times)]
        elif snapshots:
            clouds = [generator.permutation(cloud) for cloud in paths(n_times).samples]
        else:
            return paths(n_times)
        return Experiment.from_snapshots(times, clouds, control=control)

    def experiments(
        self,
        *,
        n_controls: int | None = None,
        n_paths: int | None = None,
        n_times: int = 100,
        snapshots: bool = False,
        fresh: bool = False,
        rng: Seed = None,
    ) -> list[Experiment]:
        """A training set under random controls, of the paper's size by default. See `experiment`."""
        generator = np.random.default_rng(rng)
        count = self.n_controls if n_controls is None else n_controls
        check_count("n_controls", count)
        controls = [self.draw_control(rng=generator) for _ in range(count)]
        return [
            self.experiment(
                u, n_paths=n_paths, n_times=n_times, snapshots=snapshots, fresh=fresh, rng=generator
            )
            for u in controls
        ]


def two_step(before: float, after: float, switch: float) -> Sampled:
    """The control of Eq. 63, on the times 0 to 10."""
    return Sampled([0, switch, 10], [before, after])


def arc(amplitude: float) -> Callable[[float], float]:
    """The control of Eq. 65: `amplitude · sin(π t / 10)`."""
    return partial(_arc, amplitude)


def _arc(amplitude: float, t: float) -> float:
    return amplitude * float(np.sin(np.pi * t / 10))


def _random_two_step(rng: np.random.Generator) -> Sampled:
    return two_step(*rng.uniform([-2, -2, 3], [2, 2, 7]))


def _random_arc(rng: np.random.Generator) -> Callable[[float], float]:
    return arc(rng.uniform(-1.2, 1.2))


def _isotropic(variance: float, t: Array, x: Array, u: Array) -> Array:
    return variance * np.eye(x.shape[1])


def _relax(t: Array, x: Array, u: Array) -> Array:
    return np.asarray((2.5 - x) / 2)


def _follow(t: Array, x: Array, u: Array) -> Array:
    return np.asarray((u - x) / 2)


def _steer(t: Array, x: Array, u: Array) -> Array:
    return np.hstack([2 * np.cos(u), 2 * np.sin(u)])


def _turn(t: Array, x: Array, u: Array) -> Array:
    return _steer(t, x, np.full(len(x), 3 * np.sin(np.pi * t / 10))[:, None])


def _exponentials(t: Array, x: Array) -> list[Array]:
    """The three terms of Eq. 61."""
    peaks = ((0, 0, 0), (1, 1, 0), (3, 4, 6))
    return [np.exp(-np.hypot(x[:, 0] - x1, x[:, 1] - x2) * np.abs(t - when)) for when, x1, x2 in peaks]


def _exponential_drift(t: Array, x: Array, u: Array) -> Array:
    first, second, third = _exponentials(t, x)
    return np.column_stack([10 * (first - third), 10 * (second + third)])


def _exponential_diffusion(t: Array, x: Array, u: Array) -> Array:
    return np.asarray(np.multiply.outer((np.sum(_exponentials(t, x), 0) / 5) ** 2, np.eye(2)))


_OU_NOISE, _DUBINS_NOISE = partial(_isotropic, 0.125), partial(_isotropic, 0.09)

OU = System("ou", SDE(_relax, _OU_NOISE), (0.5,), 0.125**0.5, 10, 1000)
DUBINS = System("dubins", SDE(_turn, _DUBINS_NOISE), (0, 0), 0.5, 10, 3000)
FES = System("fes", SDE(_exponential_drift, _exponential_diffusion), (0, 0), 0.5, 3, 3000)
CONTROLLED_OU = System(
    "controlled-ou", SDE(_follow, _OU_NOISE), (0.5,), 0.125**0.5, 10, 1000, 10, _random_two_step
)
CONTROLLED_DUBINS = System(
    "controlled-dubins", SDE(_steer, _DUBINS_NOISE), (0, 0), 0.5, 10, 3000, 20, _random_arc
)

SYSTEMS = {system.name: system for system in (OU, DUBINS, FES, CONTROLLED_OU, CONTROLLED_DUBINS)}
