"""First guesses from regressions on past readings: the delays, and linear models of each order."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.estimators.hidden.log import Log
from sdefit.estimators.hidden.statespace import StateSpace

_WINDOW = 16  # rows of the past and of the future
_LONGEST_DELAY = 100  # rows
_FASTEST = 0.1  # the least that a mode keeps over a row, in a first guess


@dataclass(frozen=True, eq=False)
class Grid:
    """A log's readings at even intervals of `step`, which subspace methods need."""

    log: Log
    step: float

    @cached_property
    def _rows(self) -> tuple[Array, Array, Array]:
        """The clock of each row, and how many rows of its stretch come before it and after it."""
        first = np.flatnonzero(self.log.durations == 0)
        begins, ends = self.log.clock[first], self.log.clock[np.append(first[1:], 0) - 1]
        counts = 1 + np.minimum((ends - begins) / self.step + 1e-6, 2 * len(self.log)).astype(int)
        places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        return np.repeat(begins, counts) + self.step * places, places, np.repeat(counts, counts) - 1 - places

    @cached_property
    def readings(self) -> Array:
        """(rows, n)"""
        columns = [(~np.isnan(column), column) for column in self.log.values.T]
        return np.column_stack(
            [np.interp(self._rows[0], self.log.clock[read], y[read]) for read, y in columns]
        )

    @cached_property
    def window(self) -> int:
        _, before, after = self._rows
        signals = self.readings.shape[1] + len(self.log.areas)
        return int(min(_WINDOW, np.median(before + after) // 3, len(before) // (8 * signals)))

    def controls(self, delays: Array) -> Array:
        """(rows, d), from each row to the next."""
        return self.log.controls(delays, self._rows[0], self._rows[0] + self.step).T

    def delays(self) -> Array:
        """Each control's lag at which two of its values best foretell the readings, beside their past."""
        delays, (_, before, after) = np.zeros(len(self.log.areas)), self._rows
        rows, order = np.flatnonzero((before >= self.window) & (after > 0)), max(self.window // 2, 1)
        lags = self.step * np.arange(min(_LONGEST_DELAY, int(np.median(before + after)) // 4) + 2)
        for j in range(len(delays)):
            others = _lagged(np.delete(self.controls(delays), j, axis=1), rows, range(-2, 1))
            known = np.hstack([_lagged(self.readings, rows, range(-order, 1)), others])
            shifted = np.column_stack([self.controls(delays + lag)[rows, j] for lag in lags])
            left, causes = _residuals(self.readings[rows + 1], known), _residuals(shifted, known)
            misfits = [
                np.log((_residuals(left, causes[:, k : k + 2]) ** 2).sum(0) + 1e-300).sum()
                for k in range(len(lags) - 1)
            ]
            delays[j] = lags[np.argmin(misfits)]
        return delays

    def states(self, delays: Array) -> tuple[Array, Array]:
        """Some rows, and there the combinations of the past that foretell the future best, in that order.

        This is Larimore's canonical variate analysis.
        """
        (_, before, after), window, controls = self._rows, self.window, self.controls(delays)
        rows = np.flatnonzero((before >= window) & (after >= window))
        past = _lagged(np.hstack([self.readings, controls]), rows, range(-window, 0))
        planned = _lagged(controls, rows, range(window - 1))
        future, free_past = (
            _residuals(x, planned) for x in (_lagged(self.readings, rows, range(window)), past)
        )
        to_white = _whitening(free_past)
        directions = np.linalg.svd((free_past @ to_white).T @ future @ _whitening(future), False)[0]
        return rows, past @ to_white @ directions

    def model(self, order: int, delays: Array, rows: Array, states: Array) -> StateSpace | None:
        """The linear model on the first `order` of `states`, in coordinates that begin with the readings."""
        n, chosen = self.readings.shape[1], states[:, :order] - states[:, :order].mean(0)
        follows = np.flatnonzero(np.diff(rows) == 1)
        if chosen.shape[1] < order or len(follows) < 4 * order:
            return None
        read = self.readings[rows] - _residuals(self.readings[rows], chosen)
        hidden = np.linalg.svd(_residuals(chosen, read), False)[0][:, : order - n] * len(rows) ** 0.5
        x = np.hstack([read, hidden])
        design = np.column_stack([np.ones(len(rows)), x, self.controls(delays)[rows]])[follows]
        moves = x[follows + 1] - x[follows]
        weights = np.linalg.lstsq(design, moves, rcond=1e-9)[0].T
        # The matrix logarithm, after modes that alternate, vanish at once or grow have been tamed.
        values, vectors = np.linalg.eig(weights[:, 1 : 1 + order] + 0j)
        poles = np.where((values.real < -1) & (np.abs(values.imag) < 1e-9), np.abs(1 + values), 1 + values)
        poles *= np.clip(np.abs(poles), _FASTEST, np.inf) / (np.abs(poles) + 1e-300)
        ratios = np.divide(np.log(poles), values, out=np.ones(order, complex), where=np.abs(values) > 1e-9)
        rates = (vectors * ratios @ np.linalg.pinv(vectors)).real @ weights / self.step
        errors = np.atleast_2d(np.cov((moves - design @ weights.T).T)) / self.step
        noise = np.linalg.cholesky(errors + np.diag(0.1 * errors.diagonal() + 1e-14))
        return StateSpace.linear(rates, noise, (self.readings[rows] - read).std(0) / 2 + 1e-7, delays)


def _lagged(series: Array, rows: Array, lags: range) -> Array:
    values = series[rows[:, None] + np.array(lags, int)]
    return np.asarray(values.reshape(len(rows), len(lags) * series.shape[1]))


def _residuals(values: Array, regressors: Array) -> Array:
    design = np.column_stack([np.ones(len(values)), regressors])
    return np.asarray(values - design @ np.linalg.lstsq(design, values, rcond=1e-10)[0])


def _whitening(values: Array) -> Array:
    _, sizes, directions = np.linalg.svd(values, False)
    kept = sizes > 1e-8 * sizes[0]
    return np.asarray(directions[kept].T / sizes[kept])
