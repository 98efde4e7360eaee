"""A pilot model's errors on steps, by a time rule of high order that does not mistake noise for drift."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sdefit.compute.arrays import Array, namespace
from sdefit.data.domain import TIME, stack_inputs
from sdefit.data.steps import Steps
from sdefit.estimators.paths.loops import Loop
from sdefit.estimators.paths.steps import Pace
from sdefit.estimators.rows import series_weight
from sdefit.model.learned import LearnedSDE


@dataclass(frozen=True, eq=False)
class Residuals:
    """Each property is (n, P) or, for inputs, (D, P), in the array API library of the steps."""

    steps: Steps
    pilot: LearnedSDE
    pace: Pace

    @cached_property
    def trust(self) -> Any:
        """A weight that fades on gaps, and on the longer steps if the drift is fast for them."""
        xp, usual = namespace(self._reach), series_weight(self.pilot, self.pace.typical)
        share = xp.where(self._reach < usual, self._reach / usual, 1.0)
        return self.pace.trust(self.steps.durations) * share * share * share

    @cached_property
    def follows(self) -> Any:
        """Whether a step comes directly after another one, and not after a gap."""
        return self.steps.has_previous & (self._before[0] < self.pace.gap)

    @cached_property
    def paired_trust(self) -> Any:
        """`trust`, for what also needs the step before."""
        return namespace(self.trust).where(self.follows, self.trust, 0.0)

    @cached_property
    def drift_at_start(self) -> Any:
        return self.pilot.drift_field(self.steps.start)

    @cached_property
    def _drift_at_end(self) -> Any:
        return self.pilot.drift_field(self.steps.end)

    @cached_property
    def _reach(self) -> Any:
        return series_weight(self.pilot, self.steps.durations)

    @cached_property
    def expected_middle(self) -> Any:
        """The inputs halfway through each step, as forecast from its start."""
        return self._halfway(self.steps.start, self.drift_at_start)

    @cached_property
    def mirrored_middle(self) -> Any:
        """As far beyond the middle of a cubic through the step's ends as `expected_middle` falls short.

        The two differ by the step's noise, so together they spread as widely as the true middle does.
        """
        steps, bend = self.steps, self.drift_at_start - self._drift_at_end
        across = steps.start + steps.end - self.expected_middle
        return self._moved(across, 0.0, self._reach * steps.durations / 4 * bend)

    @cached_property
    def drift_at_middle(self) -> Any:
        return self.pilot.drift_field(self.expected_middle)

    @cached_property
    def current(self) -> Any:
        """`ΔX − ∫ b dt`, (n, P), by Simpson's rule."""
        steps, x = self.steps, self.pilot.domain.states
        ends = (self.drift_at_start + self._drift_at_end) / 2
        middle = (self.drift_at_middle + self.pilot.drift_field(self.mirrored_middle)) / 2
        return steps.end[x, :] - steps.start[x, :] - steps.durations * (ends + 2 * middle) / 3

    @cached_property
    def carried(self) -> Any:
        """`Δt J r` (n, P): how far the drift carries a step's noise, also into other states."""
        kicked = self.pilot.drift_field(self._moved(self.expected_middle, 0.0, self.current))
        return self._reach * self.steps.durations * (kicked - self.drift_at_middle)

    @cached_property
    def _before(self) -> tuple[Any, Any]:
        """The previous step's duration, and the drift at its start."""
        steps = self.steps
        return steps.start[TIME, :] - steps.before[TIME, :], self.pilot.drift_field(steps.before)

    @cached_property
    def innovation(self) -> Any:
        """The previous step's error by Euler's rule, which does not involve the present control."""
        (duration, drift), x = self._before, self.pilot.domain.states
        return self.steps.start[x, :] - self.steps.before[x, :] - duration * drift

    @cached_property
    def previous(self) -> Any:
        """The previous step's error, scaled so that a reading's error in it cancels that in `current`."""
        steps, domain, xp = self.steps, self.pilot.domain, namespace(self.innovation)
        before, start, end = (z[domain.controls, :] for z in (steps.before, steps.start, steps.end))
        u = xp.where(start == end, before, start)  # a held control changes only after the reading
        drift = self.pilot.drift_field(stack_inputs(steps.start[TIME, :], steps.start[domain.states, :], u))
        return xp.where(self.follows, self.innovation - steps.durations * (drift - self._before[1]) / 2, 0.0)

    def middle_from_opening(self, loop: Loop) -> Any:
        """As `expected_middle`, but free of the control's answers to the step's own noise."""
        steps, domain = self.steps, self.pilot.domain
        u = loop.before_step(steps.start[domain.controls, :], steps.opening)
        z = stack_inputs(steps.start[TIME, :], steps.start[domain.states, :], u)
        return self._halfway(z, self.pilot.drift_field(z))

    def middle_from_before(self, loop: Loop, noisy: Array) -> Any:
        """The same, and also free of the errors in the latest readings of the `noisy` states."""
        steps, domain, (duration, drift) = self.steps, self.pilot.domain, self._before
        xp = namespace(drift)
        earlier = steps.before[domain.states, :] + series_weight(self.pilot, duration) * duration * drift
        x = xp.where(xp.asarray(noisy[:, None]), earlier, steps.start[domain.states, :])
        u = loop.before_step(steps.start[domain.controls, :], steps.opening)
        u = loop.before_readings(noisy, u, steps.before[domain.controls, :], self.innovation)
        return self._halfway(stack_inputs(steps.start[TIME, :], x, u), drift)

    def _halfway(self, z: Any, drift: Any) -> Any:
        half = self.steps.durations / 2
        return self._moved(z, half, self._reach * half * drift)

    def _moved(self, z: Any, time: Any, move: Any) -> Any:
        domain = self.pilot.domain
        return stack_inputs(z[TIME, :] + time, z[domain.states, :] + move, z[domain.controls, :])
