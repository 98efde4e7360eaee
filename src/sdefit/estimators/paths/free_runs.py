"""Judging and tuning a drift by long forecasts, for records that a hidden state has shaped.

Then no SDE in the observed states is right. The best fit to single steps can forecast badly, and flexible
terms learn the particular inputs that were tried. A linear drift tuned on free runs is the safe choice.
"""

from dataclasses import dataclass, replace

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.domain import TIME
from sdefit.data.steps import Steps
from sdefit.model.field import Field

FREE_RUN_STEPS, _LONGEST = 12_000, 1000  # in all, and in one run
_FEWEST_RUNS = 6
_FOLDS = 4
_ITERATIONS = 5


@dataclass(frozen=True, eq=False)
class FreeRuns:
    """Stretches of the record side by side: `start` and `end` (steps, D, runs), `live` (steps, runs)."""

    start: Array
    end: Array
    live: Array
    bar: float  # the share of a linear drift's squared error that a flexible one must get below

    @classmethod
    def along(cls, steps: Steps, trusted: Array, bar: float) -> "FreeRuns":
        """Cut steps that are in path order into runs, also at each step that is not `trusted`."""
        kept = np.flatnonzero(trusted)
        begins = np.append(True, (np.diff(kept) > 1) | (steps.places[kept[1:]] == 0))
        place = np.arange(len(kept)) - np.flatnonzero(begins)[np.cumsum(begins) - 1]
        place %= int(np.clip(-(-len(kept) // _FEWEST_RUNS), 1, _LONGEST))
        run = np.cumsum(place == 0) - 1
        table = np.tile(kept[place == 0], (place.max() + 1, 1))
        live = np.zeros(table.shape, bool)
        table[place, run], live[place, run] = kept, True
        return cls(steps.start[:, table].swapaxes(0, 1), steps.end[:, table].swapaxes(0, 1), live, bar)

    def prefers(self, flexible: Field, linear: Field) -> bool:
        """Whether the flexible drift forecasts clearly better. It has seen the runs, which favours it."""
        counts = np.cumsum(self.live.sum(1))
        ours, theirs = (np.cumsum(self._errors(drift).sum(1)) / counts for drift in (flexible, linear))
        # Where noise or chaos wipes out the start, the mean is the best guess and even the truth looks poor.
        forgets = theirs[-1] > 0.4 * linear.features.domain.n_states or (ours < 0.05 * theirs)[9:].any()
        return bool(ours[-1] < (3 if forgets else self.bar) * theirs[-1])

    def tuned(self, linear: Field) -> Field:
        """The linear drift with the least free-run error, if runs that were left out confirm the gain."""
        runs = np.arange(self.live.shape[1])
        if len(runs) < _FOLDS:
            return linear
        folds = runs % _FOLDS
        weights = self._descend(linear, np.array([*(folds != k for k in range(_FOLDS)), runs >= 0]))
        held_out = [
            self._errors(_with_weights(linear, weights[k]))[:, folds == k].sum() for k in range(_FOLDS)
        ]
        confirmed = sum(held_out) < 0.9 * self._errors(linear).sum()
        return _with_weights(linear, weights[-1]) if confirmed else linear

    def _errors(self, drift: Field) -> Array:
        """Squared errors (steps, runs) of the noise-free forecast, in standard deviations."""
        domain = drift.features.domain
        x, errors = self.start[0, domain.states], np.zeros(self.live.shape)
        with np.errstate(over="ignore", invalid="ignore"):
            for k, (start, end) in enumerate(zip(self.start, self.end, strict=True)):
                z, h = (start + end) / 2, (end[TIME] - start[TIME]) * self.live[k]
                slope, total = np.zeros_like(x), np.zeros_like(x)
                for reach, share in ((0, 1), (0.5, 2), (0.5, 2), (1, 1)):  # the classical Runge-Kutta rule
                    z[domain.states] = x + reach * h * slope
                    slope = drift(z)
                    total += share / 6 * slope
                x = x + h * total
                errors[k] = (((x - end[domain.states]) / domain.scale[domain.states, None]) ** 2).sum(0)
        return np.asarray(np.fmin(errors, 1e100) * self.live)

    def _descend(self, linear: Field, uses: Array) -> Array:
        """Damped Gauss-Newton steps on the nonzero weights, for each subset of the runs in `uses` at once."""
        free = np.nonzero(linear.weights)
        best = np.tile(linear.weights, (len(uses), 1, 1))
        trial, least = best.copy(), np.full(len(uses), np.inf)
        for _ in range(_ITERATIONS + 1):
            with np.errstate(over="ignore", invalid="ignore"):
                products = self._linearised(linear, trial, free, uses)
            for k, product in enumerate(products):
                if np.isfinite(product).all() and product[-1, -1] < least[k]:
                    best[k], least[k] = trial[k], product[-1, -1]
                    gram = product[:-1, :-1] + np.diag(1e-6 * product.diagonal()[:-1] + 1e-300)
                    trial[k][free] -= np.linalg.solve(gram, product[:-1, -1])
                else:
                    trial[k] = (trial[k] + best[k]) / 2
        return best

    def _linearised(self, linear: Field, weights: Array, free: tuple[Array, ...], uses: Array) -> Array:
        """For each set of `weights`: the products of the errors and their derivatives in the weights."""
        domain, (outputs, columns) = linear.features.domain, free
        x, scale = domain.states, domain.scale[domain.states]
        middles = ((self.start + self.end) / 2).swapaxes(0, 1)
        features = linear.features.values(middles.reshape(domain.size, -1)).reshape(-1, *self.live.shape)
        gradients = linear.features.inputs[:, x] / scale
        jacobians = (weights @ gradients)[:, None]
        durations = ((self.end - self.start)[:, TIME] * self.live)[:, :, None, None]
        moves = (self.end - self.start)[:, x] * self.live[:, None]
        state = np.zeros((len(weights), self.live.shape[1], len(scale), len(outputs) + 1))
        products, identity = np.zeros((len(weights), len(outputs) + 1, len(outputs) + 1)), np.eye(len(scale))
        for k, h in enumerate(durations):
            # The error obeys the drift's own linear equation, forced by each step's residual.
            push = np.zeros_like(state)
            forecast = features[columns, k].T + state[..., -1] @ gradients[columns].T
            push[:, :, outputs, np.arange(len(outputs))] = h[:, 0] * forecast
            push[..., -1] = h[:, 0] * (weights @ features[:, k]).mT - moves[k].T
            state += np.linalg.solve(identity - h / 2 * jacobians, h * (jacobians @ state) + push)
            rows = state / scale[:, None] * (uses * self.live[k])[:, :, None, None]
            rows = rows.reshape(len(weights), -1, rows.shape[-1])
            products += rows.mT @ rows
        return products


def _with_weights(linear: Field, weights: Array) -> Field:
    return replace(
        linear, weights=weights, slope=weights @ linear.features.inputs / linear.features.domain.scale
    )
