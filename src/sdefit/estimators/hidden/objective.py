"""What a state-space model is fitted to, and the Levenberg-Marquardt steps that fit it."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve

from sdefit.compute.arrays import Array
from sdefit.estimators.hidden.derivatives import Parameters, products, through_factors
from sdefit.estimators.hidden.log import Log
from sdefit.estimators.hidden.statespace import StateSpace
from sdefit.model.filtering import Pass

_STEEPEST = 10.0  # the prior's standard deviation for a ridge's coefficients
_SETTLED = 0.1  # the fall in the loss below which steps are not worth taking
_ALLOWANCE = 3.0  # on a free run's errors, since they are correlated
_DAMPING = 1e-8, 1e-2, 1e5  # the least, the first and the most


@dataclass(frozen=True, eq=False)
class Fit:
    """A model, its filter's pass, and its negative log posterior."""

    model: StateSpace
    filtered: Pass
    loss: float


@dataclass(frozen=True, eq=False)
class OneStep:
    """The filter's likelihood. `speeds` (N,) are the states' typical rates, which scale the prior."""

    log: Log
    speeds: Array
    learns_drift: bool = True
    learns_delays: Array | bool = True
    learns_sensors: bool = True

    @property
    def independent(self) -> float:
        """How many independent readings the rows are worth."""
        return self.log.count

    def on(self, log: Log) -> "OneStep":
        return replace(self, log=log)

    def fit(self, model: StateSpace, guess: Array | None = None) -> Fit | None:
        """The model as it is, or None if its filter diverges. A `guess` of its trajectory helps."""
        with np.errstate(all="ignore"):
            filtered = model.filter(self.log, guess)
        if filtered is None:
            return None
        loss = self._misfit(filtered) + self.precisions(model) @ Parameters(model).vector ** 2 / 2
        return Fit(model, filtered, float(loss)) if np.isfinite(loss) else None

    def improve(self, fit: Fit, steps: int) -> Fit:
        least, damping, most = _DAMPING
        for _ in range(steps):
            parameters, (curvature, score) = Parameters(fit.model), self.equations(fit)
            vector, free = parameters.vector, self.free(fit.model, score)
            curvature = curvature[np.ix_(free, free)]
            scales, before, moved = self._scales(fit.model, curvature, free), fit, vector.copy()
            while fit is before and damping < most:
                try:
                    move = cho_solve(cho_factor(curvature + np.diag(damping * scales)), score[free])
                except (LinAlgError, ValueError):
                    damping *= 10
                    continue
                if score[free] @ move < _SETTLED**2:
                    return fit
                moved[free] = vector[free] + move
                trial = self.fit(parameters.at(moved), fit.filtered.means[0])
                if trial and trial.loss < fit.loss:
                    fit, damping = trial, max(damping / 5, least)
                else:
                    damping *= 6
            if before.loss - fit.loss < _SETTLED * min(1, 1e-5 / damping) or fit is before:
                break
        return fit

    def _scales(self, model: StateSpace, curvature: Array, free: Array) -> Array:
        """What the damping multiplies.

        Weights are damped alike, in units of their state's speed. Otherwise those of a state that hardly
        shows in the readings would take huge steps, and carry it far away.
        """
        uniform = not (model.is_linear and self._learns_noise[0])
        natural = uniform * Parameters(model).each(weights=self.speeds[:, None] ** -2)[free]
        own = curvature.diagonal()
        typical = np.median(own[natural > 0] / natural[natural > 0]) if natural.any() else 0
        return np.asarray(np.where(natural > 0, typical * natural, own + 1e-12 * own.max()))

    def equations(self, fit: Fit) -> tuple[Array, Array]:
        """The curvature and the score of the log posterior in the `Parameters`."""
        curvature, score = self._rows(fit)
        precisions = self.precisions(fit.model)
        return curvature + np.diag(precisions), score - precisions * Parameters(fit.model).vector

    def precisions(self, model: StateSpace) -> Array:
        """Of the prior, which is flat but for the nonlinear terms."""
        weights = (np.arange(model.weights.shape[1]) >= model.n_affine) / self.speeds[:, None] ** 2
        return Parameters(model).each(ridges=_STEEPEST**-2, weights=weights, modulation=_STEEPEST**-2)

    def free(self, model: StateSpace, score: Array) -> Array:
        """Which parameters a step may move. A delay rests at zero unless its score points up."""
        delays = (
            self.learns_delays & self.learns_drift & ((model.delays > 0) | (score[: len(model.delays)] > 0))
        )
        drift, (noise, sensors) = self.learns_drift, self._learns_noise
        free = Parameters(model).each(
            delays=delays, ridges=drift, weights=drift, modulation=noise, noise=noise, sensors=sensors
        )
        return free > 0

    def settled(self, fit: Fit) -> Fit:
        return fit

    def weight(self, fit: Fit) -> float:
        """What scales the rows to unit noise."""
        return 1.0

    @property
    def _learns_noise(self) -> tuple[bool, bool]:
        return True, self.learns_sensors

    def _misfit(self, filtered: Pass) -> float:
        return -float(np.nansum(filtered.innovations[2]))

    def _rows(self, fit: Fit) -> tuple[Array, Array]:
        return through_factors(fit.model, products(fit.model, self.log, fit.filtered, variances=True))


@dataclass(frozen=True, eq=False)
class FreeRun(OneStep):
    """The error of free runs: the same filter with no diffusion, so that it only finds where a run starts.

    The errors are strongly correlated, so they count as `count` independent ones, of an unknown size.
    """

    count: float = 1.0

    @property
    def independent(self) -> float:
        return self.count

    def on(self, log: Log) -> "FreeRun":
        return replace(self, log=log, count=self.count * log.count / self.log.count)

    def settled(self, fit: Fit) -> Fit:
        """With a filter that allows for errors of the present size, lest the start's prior dominate."""
        for _ in range(2):
            innovations, variances, _ = fit.filtered.innovations[:, :, : len(fit.model.sensors)]
            sensors = _ALLOWANCE * fit.model.sensors * np.sqrt(np.nanmean(innovations**2 / variances, axis=0))
            fit = self.fit(replace(fit.model, sensors=sensors.clip(1e-5, 1)), fit.filtered.means[0]) or fit
        return fit

    def weight(self, fit: Fit) -> float:
        return self.count / self._squares(fit.filtered)

    @property
    def _learns_noise(self) -> tuple[bool, bool]:
        return False, False

    def _squares(self, filtered: Pass) -> float:
        return float(np.nansum(filtered.innovations[0] ** 2 / filtered.innovations[1])) + 1e-300

    def _misfit(self, filtered: Pass) -> float:
        return self.count / 2 * float(np.log(self._squares(filtered)))

    def _rows(self, fit: Fit) -> tuple[Array, Array]:
        total = self.weight(fit) * products(fit.model, self.log, fit.filtered, variances=False)
        return total[:-1, :-1], total[:-1, -1]
