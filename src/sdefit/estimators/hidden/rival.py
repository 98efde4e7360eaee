"""The model of the measured states alone, scored on the same log as those with hidden states."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.domain import TIME
from sdefit.data.readings import Readings
from sdefit.estimators.hidden.horizon import Candidate, rms_errors
from sdefit.estimators.hidden.log import Log
from sdefit.model.filtering import Filter, Filtered, Gaussian
from sdefit.model.learned import LearnedSDE
from sdefit.model.observation import Observation

_EXACT = 0.005  # in standard deviations: a free run's error that leaves nothing to explain
# Terms in time can memorise a record, so they must win by this log likelihood a reading, or this factor.
_TIME_LOSS, _TIME_FACTOR = 0.05, 3.0


@dataclass(frozen=True, eq=False)
class Rival:
    plain: LearnedSDE
    log: Log

    @property
    def is_exact(self) -> bool:
        return not self._uses_time and bool((self._free_run_errors < _EXACT).all())

    def loses_to(self, best: Candidate, *, is_free: bool) -> bool:
        """By held-out errors if `best` was fitted to free runs, else by Schwarz's criterion."""
        if is_free:
            own = rms_errors(best.log, best.fit.filtered.means[1], best.log.held_out)
            return not np.log(self._free_run_errors * _TIME_FACTOR**self._uses_time / own).mean() < 0
        if best.model.order == self.plain.domain.n_states and not (
            best.model.delays.any() or self._uses_time
        ):
            return False
        densities = self._along(self._filter, self._log).innovations[2] + np.log(self._filter.scale)
        penalty = sum(map(len, self.plain.record.terms.values())) * np.log(self.log.count) / 2
        return bool(
            best.score < penalty + self._uses_time * _TIME_LOSS * self.log.count - np.nansum(densities)
        )

    @property
    def _uses_time(self) -> bool:
        return bool(self.plain.drift_field.inputs[:, TIME].any()) and len(self.log.areas) > 0

    @cached_property
    def _filter(self) -> Filter:
        return self.plain.as_filter(self.plain.domain)

    @cached_property
    def _log(self) -> Log:
        return self.log.refined(self._filter.longest_step(self.plain.support[:, -100:]) / self.log.step)

    @cached_property
    def _free_run_errors(self) -> Array:
        domain, log, scale = self.plain.domain, self._log, self._filter.scale
        quiet = replace(
            self._filter,
            diffusion=lambda z: np.zeros((z.shape[1], len(scale), len(scale))),
            observation=Observation.independent(2 * _EXACT * scale),
        )
        forecasts = self._along(quiet, log.without(log.held_out)).means[1]
        return rms_errors(log, (forecasts - domain.mean[domain.states]) / scale, log.held_out)

    def _along(self, filter: Filter, log: Log) -> Filtered:
        """The filter's pass along the log, in the data's units."""
        domain = self.plain.domain
        (epoch, mean, offset), (span, scale, size) = (
            domain.split(p[:, None]) for p in (domain.mean, domain.scale)
        )
        controls = offset + size * log.controls(np.zeros(len(log.areas))).T
        times, values, logged = epoch + span * log.times, mean + scale * log.values, np.zeros(len(log), bool)
        readings = Readings(times, log.step * log.durations, values, controls, logged, ())
        with np.errstate(all="ignore"):
            return filter.plain(readings, Gaussian(mean[0], np.diag(scale[0] ** 2)))
