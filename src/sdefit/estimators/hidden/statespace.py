"""A state-space model in standard units, and its extended Kalman filter along a log."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.compute.parallel import check_cancelled
from sdefit.data.domain import TIME, Domain, stack_inputs, state_input
from sdefit.estimators.hidden.log import Log
from sdefit.model.filtering import Gaussian, Linear, Pass, run_forward
from sdefit.model.observation import Observation
from sdefit.terms.basis import KINDS, Basis
from sdefit.terms.polynomials import CONSTANT, Monomial
from sdefit.terms.protocol import Term, is_affine
from sdefit.terms.radial import KERNELS

_MOST_SWEEPS, _TOLERANCE = 10, 0.02
_FAR = 1000.0  # standard deviations: a trajectory out here has diverged


@dataclass(frozen=True, eq=False)
class StateSpace:
    """`dX = weights @ features dt + √level noise dW` in N states, of which the first n are read.

    Attributes
    ----------
    terms : in the order of their features, the affine ones first
    weights : (N, F)
    noise : (N, N), a factor of the diffusion
    sensors : (n,), the standard deviations of the readings' errors
    delays : (d,)
    modulation : (r, 1 + N + d)
        The noise's level is one, plus the square of each of these affine functions.
    """

    terms: tuple[Term, ...]
    weights: Array
    noise: Array
    sensors: Array
    delays: Array
    modulation: Array

    @classmethod
    def linear(cls, weights: Array, noise: Array, sensors: Array, delays: Array) -> "StateSpace":
        """The columns of `weights` are for the constant, the states and the controls."""
        terms = (CONSTANT, *(Monomial((state_input(i),)) for i in range(weights.shape[1] - 1)))
        return cls(terms, weights, noise, sensors, delays, np.empty((0, weights.shape[1])))

    @property
    def order(self) -> int:
        return len(self.weights)

    @property
    def n_affine(self) -> int:
        return 1 + self.order + len(self.delays)

    @property
    def is_linear(self) -> bool:
        return all(map(is_affine, self.terms))

    @property
    def poles(self) -> Array:
        """Those of its linear part."""
        return np.linalg.eigvals(self.weights[:, 1 : 1 + self.order])

    @cached_property
    def basis(self) -> Basis:
        return self.basis_of(self.terms)

    def basis_of(self, terms: Sequence[Term]) -> Basis:
        """Controls count as states here, so that the features have derivatives along them too."""
        ones = np.ones(self.n_affine)
        return Basis.of(
            terms, Domain(self.n_affine - 1, 0 * ones, ones, -_FAR * ones, _FAR * ones), KERNELS["gaussian"]
        )

    def with_term(self, term: Term) -> "StateSpace":
        """The same model, with one more term whose weights are zero."""
        place = sum(KINDS.index(other.kind) <= KINDS.index(term.kind) for other in self.terms)
        column = sum(other.size for other in self.terms[:place])
        weights = np.insert(self.weights, [column] * term.size, 0, axis=1)
        return replace(self, terms=(*self.terms[:place], term, *self.terms[place:]), weights=weights)

    def inputs(self, log: Log, states: Array) -> Array:
        """Inputs (D, K) halfway through each step, where the states are `states` (K, N)."""
        times = np.where(log.durations > 0, (log.times + np.roll(log.times, 1)) / 2, log.times)
        return np.asarray(stack_inputs(times, states.T, log.controls(self.delays)))

    def level(self, z: Array, covariances: Array) -> tuple[Array, Array]:
        """The noise's mean level (K,) about inputs `z`, and its derivatives (r, 1 + N + d, K)."""
        affine = np.vstack([np.ones(z.shape[1]), np.delete(z, TIME, axis=0)])
        halves, states = (self.modulation @ affine)[:, None] * affine, slice(1, 1 + self.order)
        halves[:, states] += (covariances @ self.modulation[:, states].T).T
        return 1 + np.tensordot(self.modulation, halves), 2 * halves

    def along(self, log: Log, linear: Linear) -> Pass:
        """One pass over these linearised steps."""
        unread = np.zeros(self.order - len(self.sensors))
        values = np.column_stack([log.values, np.tile(unread + np.nan, (len(log), 1))])
        sensors, ones = Observation.independent(np.append(self.sensors, unread)), np.ones(self.order)
        prior = Gaussian(0 * ones, np.diag(ones))
        return run_forward(log.durations, values, linear, sensors, prior, ones)

    def diffusion(self, level: Array) -> Array:
        return np.asarray(np.multiply.outer(level, self.noise @ self.noise.T))

    def filter(self, log: Log, guess: Array | None = None, forcing: Array | float = 0.0) -> Pass | None:
        """Newton's method on the whole trajectory, from a `guess` (K, N) of it. None if that fails.

        `forcing` (K, N) adds to the drift, as one draw of the noise would.
        """
        order = self.order
        centre = np.zeros((len(log), order)) if guess is None else np.ascontiguousarray(guess)
        z, tilts = self.inputs(log, centre), log.tilts(self.delays)
        # What the controls were before a path began is not known, so their delayed effect counts as noise.
        doubts = np.sqrt(log.unlogged(self.delays).T * self.delays)
        early = np.flatnonzero(doubts.any(1))
        level = self.level(z, np.zeros((1, order, order)))[0]
        for _ in range(_MOST_SWEEPS):
            check_cancelled()
            drift, slopes = self._linearised(z)
            slope = np.ascontiguousarray(slopes[:, :, :order])
            # What a control does late in a step has had less time to decay or to spread.
            late = np.einsum("kij,kj->ki", slope, np.einsum("kij,jk->ki", slopes[:, :, order:], tilts))
            unknown = slopes[early, :, order:] * doubts[early, None]
            diffusion = self.diffusion(level)
            diffusion[early] += unknown @ unknown.mT
            filtered = self.along(
                log, Linear(centre, np.ascontiguousarray(drift.T - late + forcing), slope, diffusion)
            )
            middle = filtered.means[0]
            if not (np.abs(middle) < _FAR).all():
                return None
            if self.is_linear and not self.modulation.size:
                return filtered
            z[state_input(np.arange(order))] = middle.T
            # What the linearisation missed, beside what it had to foresee.
            change = np.einsum("kij,kj->ik", slope, middle - centre)
            defect = np.mean((self.weights @ self.basis.values(z) - drift - change) ** 2, axis=1)
            allowed = _TOLERANCE**2 * np.nanmean(filtered.innovations[0] ** 2) * np.mean(drift**2, axis=1)
            before, level = level, self.level(z, filtered.covariances[0])[0]
            if (defect <= allowed).all() and np.mean(np.abs(before / level - 1)) < _TOLERANCE / 4:
                return filtered
            centre = middle
        return None

    def _linearised(self, z: Array) -> tuple[Array, Array]:
        """The drift (N, K) and its slope (K, N, N + d)."""
        if self.is_linear:
            slope = np.tile(self.weights[:, 1:], (z.shape[1], 1, 1))
            return self.weights @ self.basis.values(z), slope
        features = self.basis.derivatives(z)
        slopes = [features.first(j).T @ self.weights.T for j in range(self.n_affine - 1)]
        return self.weights @ features.values, np.stack(slopes, axis=2)
