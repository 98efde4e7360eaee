"""The library of candidate terms for each output, at each round of the search."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.domain import TIME, Domain
from sdefit.estimators.settings import Settings
from sdefit.regression.layout import entry_patterns
from sdefit.regression.library import Library
from sdefit.regression.selection import Choice
from sdefit.terms.kernels import NystromFeatures, has_length_scales, is_joint
from sdefit.terms.polynomials import CONSTANT, Monomial
from sdefit.terms.protocol import Term, is_affine
from sdefit.terms.radial import KERNELS
from sdefit.terms.waves import Wave

_CURVE_DETAIL = 10.0  # length scales across the range of one input, to begin with
_DETAILS = (1.25, 2.5, 5.0, 10.0, 20.0, 40.0)
_FIRST_CENTRES, _SECOND_CENTRES = 100, 150
_MOST_CENTRES = 250
_SHORTEST_FIRST_RATE = 5.0
_MOST_JOINT_INPUTS = 6
_MOST_CUBIC_INPUTS = 5
_MOST_COUPLED_STATES = 3  # above it, a diffusion's off-diagonal entries get the short library


class Libraries:
    """Builds terms over a sample of the inputs, and shares each between the outputs."""

    def __init__(self, domain: Domain, support: Array, settings: Settings) -> None:
        self.domain, self.settings, self.kernel = domain, settings, KERNELS[settings.kernel]
        self.points = domain.standardise(support).T
        self.inputs = [
            i for i in np.flatnonzero(domain.varies).tolist() if i != TIME or settings.time_dependent
        ]
        self._waves: list[Wave] = []
        self._finest = np.full(domain.size, np.inf)  # the largest rate of each input
        self._curves: dict[tuple[int, float], NystromFeatures] = {}
        self._joint: dict[tuple[bytes, int], NystromFeatures] = {}

    def for_paths(self, frequencies: Iterable[float], blur: Array) -> "Libraries":
        """With waves of these angular frequencies, and no kernel that the states' `blur` (n,) would hide."""
        other, states = copy(self), self.domain.states
        other._finest = np.full(self.domain.size, np.inf)
        other._finest[states] = self.domain.scale[states] / (2 * blur + 1e-300)
        other._waves = [
            Wave(frequency * float(self.domain.scale[TIME]))
            for frequency in frequencies
            if TIME in self.inputs
        ]
        return other

    def without(self, index: int) -> "Libraries":
        """The same, without the input at this index."""
        other = copy(self)
        other.inputs = [i for i in self.inputs if i != index]
        return other

    def affine(self) -> list[Library]:
        """A linear drift and a constant diffusion: enough to measure the noise."""
        n, structure = self.domain.n_states, self.settings.diffusion
        linear = (CONSTANT, *self._linear())
        patterns = [np.eye(n)] if structure == "scalar" else entry_patterns(n, full=structure != "diagonal")
        return [
            *(Library(pattern, linear, (CONSTANT,)) for pattern in np.eye(n)),
            *(
                Library(pattern, (CONSTANT,), (CONSTANT,) if pattern.trace() or structure != "auto" else ())
                for pattern in patterns
            ),
        ]

    def polynomial(self, choices: Sequence[Choice]) -> list[Library]:
        """A drift of monomials, beside the diffusion's present candidates."""
        terms = [term for term in self._simple(self.inputs, []) if term.kind.is_polynomial]
        return [self._offer(c.library, terms) if c.library.is_drift else c.library for c in choices]

    def parabolic(self, choices: Sequence[Choice]) -> list[Library]:
        """Variances that may grow with each input or its square, which a few far points cannot bend."""
        terms = [Monomial(term.inputs * degree) for term in self._linear() for degree in (1, 2)]
        return [self._offer(c.library, terms) if c.library.pattern.trace() else c.library for c in choices]

    def fixed(self, rates: Array) -> list[Library]:
        """One kernel with the pinned length scales, beside the affine terms."""
        kernel = (self._covering(rates, _MOST_CENTRES),) if rates.any() else ()
        return [
            replace(library, terms=(*library.terms, *kernel), required=(*library.terms, *kernel))
            if library.is_drift or (self.settings.diffusion != "constant" and library.required)
            else library
            for library in self.affine()
        ]

    def wide(self, choices: Sequence[Choice]) -> list[Library]:
        """Every simple term of every input."""
        terms = [
            *self._simple(self.inputs, [c for c in choices if wants_detail([c])]),
            *self._waves,
        ]
        if 1 < len(self.inputs) <= _MOST_JOINT_INPUTS:
            terms.append(self._covering(self._first_rates(self.inputs, None), _FIRST_CENTRES))
        return [self._offer(choice.library, terms) for choice in choices]

    def finer(self, choices: Sequence[Choice], *, every_input: bool) -> list[Library]:
        """For each output, the terms of the inputs that it uses, with finer kernels where it wants them."""
        libraries = []
        for choice in choices:
            inputs = self.inputs if every_input else self._used(choice)
            terms = self._own(choice, inputs)
            if len(inputs) > 1 and any(map(is_joint, choice.priors)):
                terms.append(self._finer_joint(choice, choices, inputs))
            elif 1 < len(inputs) <= _MOST_JOINT_INPUTS and not all(map(is_affine, choice.priors)):
                limit = _SECOND_CENTRES if choice.library.is_drift else _FIRST_CENTRES
                terms.append(self._covering(self._first_rates(inputs, choice), limit))
            libraries.append(self._offer(choice.library, terms))
        return libraries

    def settled(self, choices: Sequence[Choice]) -> list[Library]:
        """The terms that were chosen, and the same inputs' simple ones, which more data may call for."""
        return [
            self._offer(c.library, [*self._own(c, self._used(c)), *filter(is_joint, c.priors)])
            for c in choices
        ]

    def _used(self, choice: Choice) -> list[int]:
        return sorted(choice.inputs.intersection(self.inputs))

    def _own(self, choice: Choice, inputs: Sequence[int]) -> list[Term]:
        return [*self._simple(inputs, [choice]), *(self._waves if TIME in choice.inputs else ())]

    def _offer(self, library: Library, terms: Sequence[Term]) -> Library:
        if not library.is_drift:
            if self.settings.diffusion == "constant":
                return library
            if not library.pattern.trace() and self.domain.n_states > _MOST_COUPLED_STATES:
                terms = terms if self.settings.diffusion == "full" else []
            # Noise seldom grows faster than linearly, and a cube that fits goes far wrong off the data.
            terms = [term for term in terms if not 2 < term.degree < np.inf]
        linear = self._linear() if library.is_drift else []
        return replace(library, terms=tuple(dict.fromkeys([CONSTANT, *linear, *terms])))

    def _linear(self) -> list[Term]:
        return [Monomial((i,)) for i in self.inputs if i != TIME]

    def _simple(self, inputs: Sequence[int], choices: Sequence[Choice]) -> list[Term]:
        """Monomials up to degree three, and a curve in each input."""
        plain = [i for i in inputs if i != TIME]
        factors = [f for degree in (1, 2, 3) for f in combinations_with_replacement(plain, degree)]
        if len(plain) > _MOST_CUBIC_INPUTS:
            factors = [f for f in factors if len(f) < 3 or len(set(f)) == 1]
        return [*map(Monomial, factors), *(self._curve(i, choices) for i in inputs)]

    def _curve(self, i: int, choices: Sequence[Choice]) -> NystromFeatures:
        """A kernel on input `i` alone, somewhat finer than any of `choices` has wanted so far."""
        width = float((self.domain.high - self.domain.low)[i] / self.domain.scale[i])
        wanted = [
            float(prior.rates[i]) * width
            for choice in choices
            for term, prior in choice.priors.items()
            if prior.rates is not None and term.inputs == (i,)
        ]
        detail = _CURVE_DETAIL
        if wanted:
            detail = next((d for d in _DETAILS if d >= 1.4 * max(wanted)), _DETAILS[-1])
        detail = min(detail, self._finest[i] * width)
        if (i, detail) not in self._curves:
            # A smooth curve says something about the margins too, so its centres cover them.
            ends = self.domain.box if detail < _CURVE_DETAIL else (self.domain.low, self.domain.high)
            low, high = self.domain.standardise(np.column_stack(ends))[i]
            along = np.eye(self.domain.size)[i]
            grid = np.linspace(low, high, round(8 * detail) + 20)[:, None] * along
            limit = self.settings.centres or max(round(1.6 * detail), 16)
            rates = detail / width * along
            self._curves[i, detail] = NystromFeatures.covering(self.kernel, grid, rates, limit)
        return self._curves[i, detail]

    def _first_rates(self, inputs: Sequence[int], choice: Choice | None) -> Array:
        """Rates for a joint kernel, short enough for the detail that the output has in single inputs."""
        rates = np.zeros(self.domain.size)
        rates[inputs] = 1.5 / len(inputs) ** 0.5
        for term, prior in choice.priors.items() if choice else ():
            if len(term.inputs) == 1 and rates[i := term.inputs[0]]:
                rates[i] = max(rates[i], term.least_rate if prior.rates is None else 0.7 * prior.rates[i])
        return rates.clip(max=self._finest.clip(max=_SHORTEST_FIRST_RATE))

    def _finer_joint(self, choice: Choice, choices: Sequence[Choice], inputs: list[int]) -> NystromFeatures:
        """Room for shorter scales than those found, shared by like outputs with the same inputs."""
        alike = [
            np.where(prior.rates > 0.9 * kept.rates, 1.8, 1.2) * prior.rates
            for other in choices
            if other.inputs == choice.inputs and other.library.is_drift == choice.library.is_drift
            for kept, prior in other.priors.items()
            if has_length_scales(kept) and is_joint(kept) and prior.rates is not None
        ]
        rates = np.minimum(np.max(alike, axis=0), self._finest)
        if len(inputs) <= _MOST_JOINT_INPUTS:  # an input that was dropped too early gets another chance
            rates[inputs] = np.where(
                rates[inputs] > 0, rates[inputs], self._first_rates(inputs, choice)[inputs]
            )
        return self._covering(rates, _MOST_CENTRES if choice.library.is_drift else _MOST_CENTRES // 2)

    def _covering(self, rates: Array, limit: int) -> NystromFeatures:
        key = rates.tobytes(), self.settings.centres or limit
        if key not in self._joint:
            self._joint[key] = NystromFeatures.covering(self.kernel, self.points, rates, key[1])
        return self._joint[key]


def wants_detail(choices: Sequence[Choice]) -> bool:
    """Whether some kernel was chosen at the shortest length scale on offer, and has room for more centres."""
    return any(
        has_length_scales(term)
        and prior.rates is not None
        and (prior.rates > 0.9 * term.rates).any()
        and term.size < (_MOST_CENTRES if is_joint(term) else 1.5 * _DETAILS[-1])
        for choice in choices
        for term, prior in choice.priors.items()
    )
