"""Weak rows: `Δ E g = ∫ E[(b − E b)·∇g + ½ a:∇²g] dt`, with sample means on both sides."""

from collections.abc import Sequence
from copy import copy
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from sdefit.compute.arrays import Array, Device, namespace
from sdefit.compute.limits import MAX_COUPLED_UNKNOWNS, MAX_SNAPSHOT_STATES
from sdefit.compute.parallel import Executor, map_blocks, slices
from sdefit.compute.progress import announce
from sdefit.data.controls import Control
from sdefit.data.experiment import Experiment
from sdefit.estimators.rows import Effort, TooLittleData, extremes_first, series_weight
from sdefit.estimators.snapshots.forecasts import Forecast
from sdefit.estimators.snapshots.noise import RowNoise
from sdefit.estimators.snapshots.scales import Scales, Series
from sdefit.estimators.snapshots.strays import without_strays
from sdefit.estimators.snapshots.windows import Window
from sdefit.model.learned import LearnedSDE
from sdefit.model.roots import diagonal_of
from sdefit.regression.equations import NormalEquations
from sdefit.regression.layout import Layout

_LONGEST_WINDOW = 34  # intervals
_POINTS = {Effort.FIRST_GLANCE: 250_000, Effort.GLANCE: 250_000, Effort.SAMPLE: 700_000, Effort.ALL: np.inf}
_ROWS = {Effort.FIRST_GLANCE: 10_000, Effort.GLANCE: 10_000, Effort.SAMPLE: 25_000, Effort.ALL: np.inf}
_FEWEST_WINDOWS = 8
_NOISE_BYTES = 50_000_000
_INPUT_SAMPLE = 40_000
_FORECASTS, _FORECAST_PATHS = 4, 1000


class WeakRows:
    method, couples_outputs = "weak", True

    def __init__(self, runs: Sequence[Experiment], executor: Executor | None, device: Device) -> None:
        self._executor, self._device = executor, device
        self.names, self._sampling_only = runs[0].names, False
        if runs[0].n_states > MAX_SNAPSHOT_STATES:
            raise ValueError(
                f"the snapshots have {runs[0].n_states} states, and the limit is {MAX_SNAPSHOT_STATES}, "
                "since the work grows steeply; keep fewer, such as the leading principal components"
            )
        self._series = [series for series in map(_usable, runs) if len(series[0]) > 1]
        stretches = [stretch for series in self._series for stretch in _stretches(*series)]
        if not stretches:
            raise TooLittleData(
                "the weak form needs two times with at least two individuals each in some experiment; "
                'for a single tracked path, use method="transition"'
            )
        announce("summarising the snapshots")
        shuffled = [stretches[i] for i in np.random.default_rng(0).permutation(len(stretches))]
        self._windows = windows = _summarised(shuffled, Scales.of(self._series))
        self.count = sum(window.n_points for window in windows)
        speeds = [np.diff(w.means, axis=0) / np.diff(w.times)[:, None] for w in windows]
        self._step = float(np.median(np.concatenate([np.diff(window.times) for window in windows])))
        self._widths = np.mean(
            [1 / np.linalg.norm(w.tests.directions[: runs[0].n_states], axis=0) for w in windows], 0
        )
        self._speeds = np.sqrt((np.vstack(speeds) ** 2).mean(0)) + 0.1 * self._widths / self._step

    @property
    def inputs(self) -> Array:
        rng, nodes = np.random.default_rng(0), sum(len(w.quadrature.snapshots) for w in self._windows)
        each = -(-_INPUT_SAMPLE // nodes)
        sample = np.hstack(
            [
                window.inputs(node, window.clouds[k][rng.integers(len(window.clouds[k]), size=each)])
                for window in self._windows
                for node, k in enumerate(window.quadrature.snapshots)
            ]
        )
        return extremes_first(sample[:, rng.permutation(sample.shape[1])])

    def typical_size(self, pattern: Array) -> float:
        if pattern.ndim == 1:
            return float(pattern @ self._speeds)
        sizes = np.sqrt(self._speeds * self._widths)
        return float((np.outer(sizes, sizes)[pattern != 0] / pattern[pattern != 0]).max())

    def equations(self, layout: Layout, pilot: LearnedSDE, effort: Effort) -> NormalEquations:
        if layout.size > MAX_COUPLED_UNKNOWNS:
            raise ValueError(
                f"this fit to snapshots has {layout.size:,} unknowns, and the limit is "
                f"{MAX_COUPLED_UNKNOWNS:,}, since memory grows with their square; "
                'pass diffusion="constant", or a smaller centres='
            )
        some = self._within(Effort.GLANCE)
        jacobian = (
            series_weight(pilot.drift_field, self._step) * pilot.drift_field.slope[:, pilot.domain.states]
        )
        diffusion = diagonal_of(pilot.diffusion_at(pilot.support)).mean(1)
        noise = RowNoise.of_sampling(diffusion)
        if not self._sampling_only:
            residuals = list(map_blocks(partial(_residuals, pilot, jacobian, self._device), some))
            noise = RowNoise.estimate(some, residuals, diffusion, rough=effort.is_glance)
        executor = self._executor if effort is Effort.ALL else None
        job = partial(_equations, layout, noise, jacobian, self._device)
        return reduce(add, map_blocks(job, self._within(effort), executor))

    def with_sampling_noise_only(self) -> "WeakRows":
        """The same rows, but none of a pilot's misfit is put down to noise."""
        strict = copy(self)
        strict._sampling_only = True
        return strict

    def forecasts(self) -> list[Forecast]:
        """A few of the experiments, to simulate."""
        most = _FORECASTS * (3 if self.count < _POINTS[Effort.GLANCE] else 1)
        chosen = self._series[:: -(-len(self._series) // most)]
        return [Forecast.of(*series, n_paths=_FORECAST_PATHS) for series in chosen]

    def _within(self, effort: Effort) -> list[Window]:
        points = np.cumsum([window.n_points for window in self._windows]) <= _POINTS[effort]
        rows = np.cumsum([window.changes.size for window in self._windows]) <= _ROWS[effort]
        return self._windows[: max(int((points & rows).sum()), _FEWEST_WINDOWS)]


def _usable(run: Experiment) -> Series:
    if run.control.n_paths:
        raise ValueError(
            "the weak form needs one control for all the individuals of an experiment, but these paths "
            'each have their own; use method="transition"'
        )
    usable = [k for k, cloud in enumerate(run.samples) if len(cloud) > 1]
    times, clouds = run.times[usable], [run.samples[k] for k in usable]
    return times, without_strays(times, clouds) if clouds else [], run.control


def _stretches(times: Array, clouds: list[Array], control: Control) -> list[Series]:
    intervals = len(times) - 1
    length = -(-intervals // -(-intervals // _LONGEST_WINDOW))
    spans = [slice(span.start, span.stop + 1) for span in slices(intervals, length)]
    return [(times[span], clouds[span], control) for span in spans]


def _summarised(stretches: list[Series], scales: Scales) -> list[Window]:
    """The windows. Past a budget, those that only the last pass needs give up their noise until then."""
    windows: list[Window] = []
    held = rows = 0
    for window in map_blocks(lambda stretch: Window.of(*stretch, scales), stretches):
        held, rows = held + 2 * window.level_noise.nbytes, rows + window.changes.size
        searched = len(windows) < _FEWEST_WINDOWS or rows <= _ROWS[Effort.SAMPLE]
        windows.append(window if searched or held <= _NOISE_BYTES else window.without_noise())
    return windows


def _loadings(window: Window, pattern: Array) -> Array:
    """What multiplies `g′` (drift) or `g″` (diffusion) in each test function's row, for this pattern."""
    directions = window.tests.directions
    along = directions @ pattern
    return np.asarray(along if pattern.ndim == 1 else (along * directions).sum(1) / 2)


def _targets(window: Window, jacobian: Array) -> Array:
    """The test functions' changes, plus what the trapezoid rule would add to those of a linear system.

    A mean or a covariance that obeys `y′ = K y + c` is off by `Δt² K² Δy / 12`.
    """
    tests, n = window.tests, len(jacobian)
    whitening = tests.directions[:n]
    slope = whitening @ jacobian @ np.linalg.inv(whitening)
    along = tests.directions[n : tests.first_bump] @ np.linalg.inv(whitening)
    squares = along[:, :, None] * along[:, None, :]
    rates = (slope.T @ squares + squares @ slope).reshape(len(along), -1)
    operator = block_diag(slope, rates @ np.linalg.pinv(squares.reshape(len(along), -1)))
    steps = np.diff(window.times)
    shares = window.quadrature.is_trapezoid * np.minimum(steps, 2 * np.median(steps)) ** 2 / 12
    targets = window.changes.copy()
    targets[:, : len(operator)] += shares[:, None] * (targets[:, : len(operator)] @ (operator @ operator).T)
    return targets


def _equations(
    layout: Layout, noise: RowNoise, jacobian: Array, device: Device, window: Window
) -> NormalEquations:
    sources = {layout.features_of(output) for output in layout.outputs}
    integrals = {features: window.integrals(features.values, features.size, device) for features in sources}
    rows = np.empty((*window.changes.shape, layout.size + 1))
    rows[..., -1] = _targets(window, jacobian)
    for output, span in zip(layout.outputs, layout.spans, strict=True):
        integral = integrals[layout.features_of(output)][0 if output.is_drift else 1].transpose(1, 2, 0)
        rows[..., span] = integral.take(output.columns, axis=2) * _loadings(window, output.pattern)[:, None]
    white = noise.whiten(window.with_noise(), rows).reshape(-1, layout.size + 1)
    return NormalEquations.from_rows(white[:, :-1].T, white[:, -1])


def _residuals(pilot: LearnedSDE, jacobian: Array, device: Device, window: Window) -> Array:
    n, directions = pilot.domain.n_states, window.tests.directions
    full = pilot.diffusion_at(pilot.support[:, :1]).ndim == 3
    pairs = (directions[:, :, None] * directions[:, None, :]).reshape(-1, n * n) if full else directions**2

    def coefficients(z: Any) -> Any:
        xp = namespace(z)
        a = xp.reshape(pilot.diffusion_at(z), (pairs.shape[1], -1))
        return xp.concat([pilot.drift_field(z), xp.broadcast_to(a, (pairs.shape[1], z.shape[1]))])

    first, second = window.integrals(coefficients, n + pairs.shape[1], device)
    predicted = (
        np.einsum("ilt,ti->lt", first[:n], directions) + np.einsum("ilt,ti->lt", second[n:], pairs) / 2
    )
    residuals = _targets(window, jacobian) - predicted
    residuals[window.abrupt, window.tests.first_bump :] = 0  # these rows are not used
    return np.asarray(residuals)
