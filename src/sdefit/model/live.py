"""The filter for a log that is still being written."""

import math
from bisect import bisect_right
from typing import TYPE_CHECKING, get_args

import numpy as np
from numpy.typing import ArrayLike

from sdefit.compute.arrays import Array, check_choice
from sdefit.data.controls import Hold
from sdefit.data.domain import stack_inputs
from sdefit.data.experiment import Experiment
from sdefit.model.filtering import Gaussian, Linear, run_forward
from sdefit.model.states import as_read, prepared

if TYPE_CHECKING:
    from sdefit.model.sde import SDE

_MOST_SWEEPS, _MOST_SUBSTEPS = 12, 8
_NEAR = 0.01  # of a state's spread: how far a forecast may be from where the drift was linearised
_NUDGE = 1e-4  # of a state's spread: the least distance over which the drift's slope is taken


class LiveFilter:
    """The law of one path's state, kept up to date. `SDE.live_filter` builds one.

    Attributes
    ----------
    time : of the last update, or None before the first
    """

    def __init__(self, model: "SDE", x0: ArrayLike | None, hold: Hold) -> None:
        check_choice("hold", hold, get_args(Hold))
        self._model, self._x0, self._ramps = model, x0, hold == "linear"
        self.time: float | None = None
        self._n = 0
        self._delays: list[float] = []
        self._sent_at: list[float] = []
        self._sent: list[list[float]] = []

    def update(self, t: float, reading: ArrayLike, control: ArrayLike | None = None) -> Gaussian:
        """Take one row of the log, and return `.mean` (n + n_hidden,) and `.covariance` at `t`.

        Parameters
        ----------
        reading : (n,), with NaN for a sensor that was not read
        control : (d,), optional
            The value that is set at `t`. By default the last one stays.
        """
        t, values = float(t), np.array(reading, float, ndmin=1)
        if not (math.isfinite(t) and (self.time is None or t > self.time)):
            raise ValueError(f"t must be finite and later than the last update's, {self.time}, not {t}")
        if self.time is None:
            self._begin(t, values, control)
        if values.shape != (self._n,) or np.isinf(values).any():
            raise ValueError(f"reading must be {self._n} finite or NaN values, not {values.tolist()}")
        sent = self._sent[-1] if control is None else self._checked(control)
        if self.time is None:
            edges = [t, t]
        else:
            self._sent_at.append(t)
            self._sent.append(sent)
            edges = self._edges(self.time, t)
        self._law, self.time = self._advanced(edges, values), t
        old = max(bisect_right(self._sent_at, t - max(self._delays, default=0)) - 1, 0)
        del self._sent_at[:old], self._sent[:old]
        return Gaussian(self._law.mean.copy(), self._law.covariance.copy())

    def set_control(self, control: ArrayLike) -> None:
        """Replace the control from the last update on, for a controller that needs the estimate first."""
        if self.time is None:
            raise ValueError("there is no reading yet; give the first control to update")
        self._sent[-1] = self._checked(control)

    def _begin(self, t: float, values: Array, control: ArrayLike | None) -> None:
        first = Experiment.from_paths([t], values.reshape(1, 1, -1), control=control)
        self._filter, self._law, self._longest = prepared(
            self._model, as_read(self._model, first)[0], self._x0
        )
        self._n, self._delays = first.n_states, np.resize(self._model.delays, first.n_controls).tolist()
        self._sent_at, self._sent = [t], [first.control.at(t, values[None])[0].tolist()]
        identity = np.eye(len(self._filter.scale))
        self._offsets = 3**0.5 * np.vstack([0 * identity[0], identity, -identity])
        self._weights = np.append(1 - len(identity) / 3, np.full(2 * len(identity), 1 / 6))
        self._least = np.diag(_NUDGE * self._filter.scale) ** 2

    def _checked(self, control: ArrayLike) -> list[float]:
        values: list[float] = np.array(control, float).ravel().tolist()
        if len(values) != len(self._delays) or not all(map(math.isfinite, values)):
            raise ValueError(f"control must be {len(self._delays)} finite values, not {values}")
        return values

    def _edges(self, begin: float, end: float) -> list[float]:
        """`begin` twice, then the ends of steps in which no control jumps or bends."""
        slack, stops, edges = 1e-9 * (end - begin), {end}, [begin, begin]
        for j, delay in enumerate(self._delays):
            first, last = (bisect_right(self._sent_at, t - delay) for t in (begin + slack, end - slack))
            for k in range(max(first, 1), last):
                if self._ramps or self._sent[k][j] != self._sent[k - 1][j]:
                    stops.add(self._sent_at[k] + delay)
        for stop in sorted(stops):
            span = stop - edges[-1]
            count = min(max(math.ceil(span / self._longest), 1), _MOST_SUBSTEPS)
            edges += [stop - span * k / count for k in range(count - 1, -1, -1)]
        return edges

    def _sent_value(self, t: float, channel: int) -> float:
        times, k = self._sent_at, bisect_right(self._sent_at, t)
        value = self._sent[max(k - 1, 0)][channel]
        if self._ramps and 0 < k < len(times):
            value += (self._sent[k][channel] - value) * (t - times[k - 1]) / (times[k] - times[k - 1])
        return value

    def _advanced(self, edges: list[float], values: Array) -> Gaussian:
        """The filter along a path that starts from the present law, and is read at its last node."""
        filter, ends = self._filter, np.array(edges)
        durations, times, n = ends[1:] - ends[:-1], (ends[1:] + ends[:-1]) / 2, len(filter.scale)
        acting = [
            [self._sent_value(t - lag, j) for t in times.tolist()] for j, lag in enumerate(self._delays)
        ]
        readings = np.full((len(times), n), np.nan)
        readings[-1, : self._n] = values
        centre, covariance = (part[None].repeat(len(times), 0) for part in self._law)
        controls = np.array(acting).reshape(-1, len(times))
        for _ in range(_MOST_SWEEPS):
            linear = self._linearised(times, controls, centre, covariance)
            along = run_forward(durations, readings, linear, filter.observation, self._law, filter.scale)
            if (np.abs(along.means[0] - centre) < _NEAR * filter.scale).all():
                break
            centre, covariance = along.means[0], along.covariances[0]
        if not np.isfinite(along.covariances[2, -1].sum() + along.means[2, -1].sum()):
            raise ValueError(f"the drift or the diffusion is not finite near t = {edges[-1]:g}")
        return Gaussian(along.means[2, -1], along.covariances[2, -1])

    def _linearised(self, times: Array, controls: Array, centre: Array, covariance: Array) -> Linear:
        """As `Filter` does it, but with every point in one call: here the calls are the whole cost."""
        (count, n), points, scale = centre.shape, len(self._offsets), self._filter.scale
        shrink = scale / np.sqrt(np.maximum(covariance.diagonal(0, 1, 2), scale * scale))
        factor = np.linalg.cholesky(covariance * shrink[:, None] * shrink[:, :, None] + self._least).mT
        x = (centre[:, None] + self._offsets @ factor).reshape(-1, n)
        z = stack_inputs(times.repeat(points), x.T, controls.repeat(points, 1))
        drift = self._filter.drift(z).reshape(count, points, n)
        slope = np.linalg.solve(factor, (drift[:, 1 : n + 1] - drift[:, n + 1 :]) / 12**0.5).mT.copy()
        # The centre's weight is negative beyond three states, which a diffusion could not bear.
        a = self._filter.diffusion(z).reshape(count, points, n, n)
        share = min(n / 3, 1)
        diffusion = (1 - share) * a[:, 0] + a[:, 1:].sum(1) * (share / (2 * n))
        return Linear(centre, self._weights @ drift, slope, np.ascontiguousarray(diffusion))
