"""The `SDE`: two coefficient functions, and everything that follows from them."""

import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, Device, Seed, as_floats, as_times, check_count, device_namespace
from sdefit.compute.files import PathLike
from sdefit.compute.parallel import Executor, map_blocks, slices
from sdefit.compute.progress import announce
from sdefit.data.controls import ControlLike, Hold, as_control
from sdefit.data.domain import Domain
from sdefit.data.experiment import Experiment, Names
from sdefit.data.readings import at_each_time
from sdefit.model.arguments import as_inputs, as_samples, on_every_channel, starting_rows
from sdefit.model.conditional import Conditional
from sdefit.model.density import ForecastDensity
from sdefit.model.draws import UNCERTAIN_MODELS, Ensemble, in_runs
from sdefit.model.filtering import Filter
from sdefit.model.intervals import Interval, Subject, as_statistic, central, check_level, statistic_interval
from sdefit.model.live import LiveFilter
from sdefit.model.observation import Observation
from sdefit.model.score import Score, score
from sdefit.model.starts import Origin, begin, simulate_measured
from sdefit.model.states import StateEstimate, estimate_states
from sdefit.model.stepping import Batch, integrate

if TYPE_CHECKING:
    from sdefit.reporting.findings import Diagnosis

Coefficient: TypeAlias = Callable[[Any, Array, Array], ArrayLike]

_BATCH_PATHS = {"cpu": 8192, "cuda": 1 << 20}  # fixed, so that paths do not depend on the workers


class ExtrapolationWarning(UserWarning):
    """A forecast goes where the training data did not."""


class SDE:
    """`dX = b(t, X, u) dt + σ(t, X, u) dW`, in Itô's sense.

    Parameters
    ----------
    drift : `(t, x (P, n), u (P, d)) -> b (P, n)`
    diffusion : `(t, x, u) -> a (P, n, n)`
        The matrix `a = σσᵀ`, not σ.
    sensor_noise : one value, or one for each state
        The standard deviation of a reading's error, for `filter`, `smooth` and `score`.
    """

    names: Names | None = None
    _sensor_noise: Array = np.zeros(1)

    def __init__(self, drift: Coefficient, diffusion: Coefficient, *, sensor_noise: ArrayLike = 0.0) -> None:
        if not (callable(drift) and callable(diffusion)):
            raise ValueError("drift and diffusion must be functions of (t, x, u)")
        self._drift_function, self._diffusion_function = drift, diffusion
        self._sensor_noise = np.atleast_1d(as_floats(sensor_noise, "sensor_noise"))
        if self._sensor_noise.ndim > 1 or (self._sensor_noise < 0).any():
            raise ValueError(
                f"sensor_noise must be standard deviations, zero or positive, not {sensor_noise!r}"
            )

    def drift(self, t: ArrayLike, x: ArrayLike, u: ArrayLike | None = None) -> Array:
        """`b` (P, n), at `t` scalar or (P,), `x` (P, n), and `u` (P, d), (d,) or omitted.

        A single state (n,) gives a result without the first axis.
        """
        time, states, controls, single = as_inputs(self.names, t, x, u)
        b = self._drift(time, states, controls)
        return b[0] if single else b

    def diffusion(self, t: ArrayLike, x: ArrayLike, u: ArrayLike | None = None) -> Array:
        """`a = σσᵀ` (P, n, n), with arguments as for `drift`."""
        time, states, controls, single = as_inputs(self.names, t, x, u)
        a = np.array(self._diffusion(time, states, controls))
        return a[0] if single else a

    def simulate(
        self,
        x0: Origin,
        times: ArrayLike,
        *,
        control: ControlLike = None,
        n_paths: int | None = None,
        rng: Seed = None,
        step: float | None = None,
        uncertainty: bool = False,
        warn: bool = True,
        executor: Executor | None = None,
        device: Device = "cpu",
    ) -> Experiment:
        """Draw paths that start at `times[0]`.

        Parameters
        ----------
        x0 : (n,), (Q, n) or an Experiment
            One state, or samples of the initial law, which are used equally often. Hidden states are drawn
            given these, unless they follow as more columns. An experiment is a history that ends at
            `times[0]`: its paths go on from their filtered states, and its control is the one before.
        control : None, a constant, a function `u(t)`, `Sampled` or `Feedback`
        n_paths : int, optional
            By default one path per row of `x0`, or 1,000 from a single state.
        step : float, optional
            The longest inner step; by default steps adapt to the dynamics. With a fixed step, one
            `rng` gives the same noise under every control that changes at the same times.
        uncertainty : bool
            Whether to spread the paths over models that fit the data about equally well: path i
            follows the (i mod 32)th of them.
        warn : bool
            Whether to warn when the paths leave the range of the training data.
        executor : a `concurrent.futures.Executor` or a Dask `Client`, optional
            The paths are the same with any executor.

        Raises
        ------
        DivergenceError
            If the paths blow up.
        """
        grid, generator = as_times(times), np.random.default_rng(rng)
        if step is not None and not step > 0:
            raise ValueError(f"step must be positive, not {step}")
        device_namespace(device)
        if isinstance(x0, Experiment) or self.full is not self:
            options = {"step": step, "uncertainty": uncertainty, "executor": executor, "device": device}
            begun = begin(self, x0, grid, control, n_paths, generator)
            forecast = simulate_measured(begun, grid, rng=generator, **options)
            warn_outside(self.outside_data(forecast) if warn else [], "the forecast")
            return forecast
        start, held = starting_rows(
            as_samples(self.names, x0), as_control(control), n_paths, len(grid), generator
        )
        held.check_covers(grid)
        held = on_every_channel(self.names, held)
        drawn, count = self.ensemble(generator) if uncertainty else None, len(start)
        parts = [np.arange(block.start, block.stop) for block in slices(count, _BATCH_PATHS[device])]
        if drawn:
            drawn = drawn[:count]
            parts = [in_runs(part, drawn.count) for part in parts]
        seeds = np.random.SeedSequence(generator.integers(2**63)).spawn(len(parts))
        # Runs are made equal by spare paths, which repeat their model's last start and are dropped.
        sources = [np.where(part < count, part, part - UNCERTAIN_MODELS) for part in parts]
        batches = [
            Batch(drawn or self, start[rows], held.for_paths(rows), seed)
            for rows, seed in zip(sources, seeds, strict=True)
        ]
        stops, alone = np.union1d(grid, held.breaks(grid)), len(batches) == 1
        run = partial(integrate, times=grid, stops=stops, step=step, device=device, announces=alone)
        states = np.empty((sum(map(len, parts)), len(grid), start.shape[1]))
        for done, paths in enumerate(map_blocks(run, batches, executor)):
            states[parts[done]] = paths
            announce("simulating", (done + 1) / len(parts))
        names = self.names or Names.default(start.shape[1], held.at(float(grid[0]), start).shape[1])
        forecast = Experiment(grid, states[:count], held, names)
        if warn:
            warn_outside(self.outside_data(forecast), "the forecast")
        return forecast

    def filter(self, run: Experiment, *, x0: ArrayLike | None = None) -> StateEstimate:
        """The true state at each row of tracked paths, given the readings up to that row.

        Any reading may be missing. Gross errors are left out, with a warning that counts them.

        Parameters
        ----------
        x0 : (n,) or (P, n), optional
            The state at `run.times[0]`, or samples of its law. By default nothing is known of the
            measured states, and hidden ones are as they were in the training data.

        Returns
        -------
        StateEstimate
            `.times` (M,), `.mean` (Q, M, n) and `.covariance` (Q, M, n, n), where n counts the hidden states.
        """
        return estimate_states(self, run, x0, smooth=False)

    def smooth(self, run: Experiment, *, x0: ArrayLike | None = None) -> StateEstimate:
        """As `filter`, but given all the readings of each path, the later ones too."""
        return estimate_states(self, run, x0, smooth=True)

    def live_filter(self, *, x0: ArrayLike | None = None, hold: Hold = "previous") -> LiveFilter:
        """`filter` for one path, a row at a time: call `.update(t, reading, control)` as each arrives.

        `hold` says what the control does between rows, as for `Sampled`. Every reading is believed, since
        only later ones could show it to be a glitch.
        """
        return LiveFilter(self, x0, hold)

    def density(
        self,
        x0: Origin,
        times: ArrayLike,
        *,
        control: ControlLike = None,
        n_paths: int = 10_000,
        rng: Seed = 0,
        uncertainty: bool = False,
    ) -> ForecastDensity:
        """The forecast density `p(t, x)` at each of `times`, with arguments as for `simulate`."""
        return ForecastDensity(
            self.simulate(x0, times, control=control, n_paths=n_paths, rng=rng, uncertainty=uncertainty)
        )

    def forecast_interval(
        self,
        x0: Origin,
        times: ArrayLike,
        *,
        control: ControlLike = None,
        of: Subject = "individual",
        level: float = 0.9,
        n_paths: int = 10_000,
        rng: Seed = 0,
    ) -> Interval:
        """`.low` and `.high` (M, n) at each of `times`, including the model's own uncertainty.

        Parameters
        ----------
        x0, times, control, n_paths : as for `simulate`
        of : "individual", "mean", or a function `states (P, n) -> number or array`
            What the interval is for: the state of one individual, the mean of the population, or any
            other statistic of it, whose shape then takes the place of n. For a fit to snapshots, those
            of a statistic are too narrow, since they leave out its bias; see docs/uncertainty.md.
        """
        statistic, generator = as_statistic(of), np.random.default_rng(rng)
        check_level(level)
        if self.why_certain:
            raise ValueError(self.why_certain)
        check_count("n_paths", n_paths, 100)
        forecast = self.simulate(
            x0, times, control=control, n_paths=n_paths, rng=generator, uncertainty=not statistic, warn=False
        )
        warn_outside(self.outside_data(forecast), "the forecast")
        if statistic is None:
            return central(forecast.states, level)
        return statistic_interval(self, forecast, statistic, level, generator)

    def score(
        self, runs: Experiment | Iterable[Experiment], *, rng: Seed = 0, uncertainty: bool = False
    ) -> Score:
        """Forecast each of `runs` from its first observations, and measure the error. Print the result."""
        return score(self, runs, rng, uncertainty)

    def report(
        self,
        runs: Experiment | Iterable[Experiment] | None = None,
        path: PathLike = "report.html",
        *,
        refit: bool = False,
        rng: Seed = 0,
    ) -> "Diagnosis":
        """Write one HTML page: the verdict of `sdefit.diagnose`, which it returns, plots and settings."""
        from sdefit.reporting.page import write_report  # it builds on this module, and loads Matplotlib

        return write_report(self, runs, path, refit, rng)

    @property
    def sensor_noise(self) -> Array:
        """The standard deviation of measurement noise: one for each state, or one for all."""
        return self._sensor_noise

    @property
    def n_hidden(self) -> int:
        """How many states no sensor reads."""
        return 0

    @property
    def delays(self) -> Array:
        """How late each control acts (d,), in the data's time unit. A handwritten model has one zero."""
        return np.zeros(len(self.names.control) if self.names else 1)

    @property
    def full(self) -> "SDE":
        """The same equations with every state measured, hidden ones last, and controls that act at once."""
        return self

    @property
    def typical_inputs(self) -> Array | None:
        """Inputs (D, P) that give a filter the states' scales, where a short record could not."""
        return None

    def hidden_law(self, given_control: bool) -> Conditional:
        """The law of the hidden states given the measured ones, and perhaps the control."""
        raise ValueError("this model has no hidden states")

    def draw(self, rng: np.random.Generator) -> "SDE":
        """Another model that is about as plausible. A handwritten one is certain."""
        return self

    def ensemble(self, rng: np.random.Generator) -> Ensemble | None:
        """The models that `uncertainty=True` follows, or None if this is the only one."""
        return None

    @property
    def why_certain(self) -> str | None:
        """Why a model that should have an uncertainty has none, with the remedy."""
        return None

    def outside_data(self, run: Experiment) -> list[str]:
        """Each way in which simulated paths leave the training data. A handwritten model has none."""
        return []

    def save(self, path: PathLike) -> None:
        """Write a learned model to one file, which `sdefit.load` reads."""
        raise ValueError("a handwritten SDE is code, so it cannot be saved; only models from fit can")

    def coefficients(self, t: float, x: Any, u: Any) -> tuple[Any, Any]:
        """Both coefficients with the paths on the last axis, as the simulator wants them."""
        if not isinstance(x, np.ndarray):
            raise ValueError('a handwritten SDE runs on NumPy; simulate it with device="cpu"')
        b, a = self._drift(t, x.T, u.T), self._diffusion(t, x.T, u.T)
        a = a[:1] if a.strides[0] == 0 else a
        variances = np.diagonal(a, axis1=1, axis2=2).T
        if np.count_nonzero(a) == np.count_nonzero(variances):
            return b.T, variances.copy()
        if (np.abs(a[0] - a[0].T) > 1e-6 * np.sqrt(np.abs(np.outer(variances[:, 0], variances[:, 0])))).any():
            raise ValueError("the diffusion function must return the symmetric matrix a = σσᵀ, not σ itself")
        return b.T, a.transpose(1, 2, 0).copy()

    def as_filter(self, domain: Domain) -> Filter:
        """The coefficients at many times at once, and the observation model, for states within `domain`."""
        if len(self.sensor_noise) not in (1, domain.n_states):
            raise ValueError(
                f"sensor_noise must be one number, or one for each of the {domain.n_states} states"
            )
        return Filter(
            lambda z: at_each_time(self._drift, *domain.split(z)),
            lambda z: at_each_time(self._diffusion, *domain.split(z)),
            Observation.independent(np.full(domain.n_states, self.sensor_noise)),
            domain,
        )

    def _drift(self, t: Any, x: Array, u: Array) -> Array:
        b = np.array(self._drift_function(t, x, np.broadcast_to(u, (len(x), u.shape[1]))), dtype=float)
        if b.shape not in (x.shape, x.shape[1:], ()):
            raise ValueError(f"the drift function must return shape (P, n) = {x.shape}, not {b.shape}")
        return b if b.shape == x.shape else np.full(x.shape, b)

    def _diffusion(self, t: Any, x: Array, u: Array) -> Array:
        shape = (*x.shape, x.shape[1])
        a = np.asarray(self._diffusion_function(t, x, np.broadcast_to(u, (len(x), u.shape[1]))), dtype=float)
        if a.shape not in (shape, shape[1:], (1, *shape[1:])):
            raise ValueError(
                f"the diffusion function must return a = σσᵀ with shape (P, n, n) = {shape}, not {a.shape}"
            )
        return np.broadcast_to(a, shape)


def check_model(model: object) -> None:
    if not isinstance(model, SDE):
        raise ValueError(f"model is a {type(model).__name__}, not an SDE; get one from fit or load")


def warn_outside(findings: list[str], subject: str) -> None:
    """Warn the caller's caller of what `outside_data` found."""
    if findings:
        warnings.warn(f"{subject} extrapolates: {'; '.join(findings)}", ExtrapolationWarning, stacklevel=3)
