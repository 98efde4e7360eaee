"""The model of the measured states alone, scored on the same log as those with hidden states."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.domain import TIME
from sdefit.data.readings import Readings
from sdefit.estimators.hidden.free_runs import CLEARLY, as_free_run, rms_errors
from sdefit.estimators.hidden.log import Log
from sdefit.estimators.hidden.one_step import Candidate
from sdefit.model.filtering import Filter, Filtered, Gaussian
from sdefit.model.learned import LearnedSDE
from sdefit.model.observation import Observation
from sdefit.terms.protocol import Term

_EXACT = 0.005  # in standard deviations: a free run's error that leaves nothing to explain
_MIMICKED = 0.25  # the share of a control's variance from which terms in time could stand in for it
_MEMORISED = 3.0  # the factor in the error by which such terms must win, since they can memorise a record


def in_a_control(wave: Term, log: Log) -> bool:
    """Whether a control's spectrum has a line at the wave's frequency, which could have its effect."""
    controls = log.controls(np.zeros(len(log.areas)))
    frequencies = 2 * wave.least_rate + 2 * np.pi / np.ptp(log.times) * np.array([0, -2.5, -1.5, 1.5, 2.5])
    sizes = np.abs(
        (controls - controls.mean(1, keepdims=True)) @ np.exp(1j * np.outer(log.times, frequencies))
    )
    return bool((sizes[:, 0] > 3 * sizes[:, 1:].mean(1)).any())


@dataclass(frozen=True, eq=False)
class Rival:
    """`shares_a_wave` says whether a control holds the frequency of one of the model's waves."""

    plain: LearnedSDE
    log: Log
    shares_a_wave: bool

    @property
    def is_exact(self) -> bool:
        return not self._may_memorise and bool((self._free_run_errors < _EXACT).all())

    def loses_to(self, best: Candidate, *, is_free: bool) -> bool:
        """By held-out errors if `best` was fitted to free runs, else by Schwarz's criterion.

        Where noise drives the runs apart, a wrong model runs free as well as the true one: a tie is no win.
        """
        if is_free or self._may_memorise:
            if not (run := best if is_free else as_free_run(best)):
                return True
            own = rms_errors(run.log, run.fit.filtered.means[1], run.log.held_out)
            margin = -np.log(_MEMORISED) if self._may_memorise else CLEARLY
            return not np.log(self._free_run_errors / own).mean() < margin
        if best.model.order == self.plain.domain.n_states and not best.model.delays.any():
            return False
        densities = self._along(self._filter, self._log).innovations[2] + np.log(self._filter.scale)
        penalty = sum(map(len, self.plain.record.terms.values())) * np.log(self.log.count) / 2
        return bool(best.score < penalty - np.nansum(densities))

    @cached_property
    def _may_memorise(self) -> bool:
        """Whether its terms in time could be the controls' effect, as where one signal was repeated."""
        drift, domain, z = self.plain.drift_field, self.plain.domain, self.plain.support
        of_time = drift.features.inputs[:, TIME] & drift.weights.any(0)
        clock = np.tile(domain.mean[:, None], z.shape[1])
        clock[TIME] = z[TIME]
        design = np.vstack([np.ones(z.shape[1]), drift.features.values(clock)[of_time]]).T
        controls = domain.standardise(z)[domain.controls].T
        fitted = design @ np.linalg.lstsq(design, controls, rcond=1e-6)[0]
        return self.shares_a_wave or bool((fitted.var(0) > _MIMICKED).any())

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
