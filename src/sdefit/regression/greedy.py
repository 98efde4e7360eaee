"""A forward and backward search over terms, on the marginal likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sdefit.regression.conditioning import Conditioning
from sdefit.regression.equations import NormalEquations
from sdefit.regression.evidence import VARIANCES, Prior, best_prior, fixed_shape, gain_of, scalar_gains
from sdefit.terms.kernels import has_length_scales, is_joint
from sdefit.terms.protocol import Term, is_affine

_LARGEST_SIZE = 20.0  # of a term's weights, relative to the output's typical size
_MOST_MOVES = 60
_WORTH_RETUNING = 0.5


@dataclass(frozen=True, eq=False)
class Slot:
    """One term of one output. `hint` is its prior in the round before, if it was kept."""

    output: int
    term: Term
    span: slice
    log_prior: float
    size: float
    required: bool
    hint: Prior | None

    @property
    def largest(self) -> float:
        return (_LARGEST_SIZE * self.size) ** 2


class GreedySearch:
    """The terms kept so far, and the moves that change them."""

    def __init__(self, equations: NormalEquations, required: list[Slot], ridge: float | None) -> None:
        self.equations, self.ridge = equations, ridge
        self.joint: dict[Slot, Prior] = {}
        self._set({s: Prior.of_size(s.largest**0.5) for s in required if s.term.size == 1})
        for slot in required:
            if has_length_scales(slot.term):
                self._reconsider(slot)

    @property
    def evidence(self) -> float:
        return self._given_joint.evidence + self._given.evidence + sum(s.log_prior for s in self.priors)

    def start_with(self, priors: dict[Slot, Prior]) -> None:
        self._set(self.priors | priors)
        for slot in sorted(priors, key=lambda slot: not is_joint(slot.term)):
            self._reconsider(slot)

    def grow(self, offered: Sequence[Slot], most: float = np.inf) -> None:
        """Add the best of `offered`, and retune or drop the rest, until no move raises the evidence."""
        promising = offered
        for _ in range(_MOST_MOVES):
            net_gains = self._net_gains([slot for slot in promising if slot not in self.priors])
            if (not net_gains and promising is offered) or len(self.priors) >= most:
                break
            leaders = {slot.output: slot for slot in reversed(net_gains)}
            top = max(net_gains.values(), default=0)
            leaders = {k: slot for k, slot in leaders.items() if net_gains[slot] > 0.2 * top}
            for slot in sorted(leaders.values(), key=lambda slot: -net_gains[slot]):
                self._reconsider(slot)
            for slot in [s for s in self.priors if not is_joint(s.term) and s not in leaders.values()]:
                if slot.output in leaders or not net_gains:
                    self._reconsider(slot)
            # Kernels are slow to score, so those with no net gain wait until no other term has one.
            promising = (
                [slot for slot in offered if slot.term.size == 1 or slot in net_gains]
                if net_gains
                else offered
            )

    def try_kernels(self, offered: Sequence[Slot], simple: Sequence[Slot]) -> None:
        for slot in offered:
            if has_length_scales(slot.term):
                self._try_instead(slot, simple)

    def _try_instead(self, slot: Slot, simple: Sequence[Slot]) -> None:
        """Offer a kernel in place of the terms that it could stand for, then in place of all the others."""
        inputs, joint = set(slot.term.inputs), is_joint(slot.term)
        others = [s for s in self.priors if s.output == slot.output and s is not slot and not s.required]
        bent = [s for s in others if not is_affine(s.term)]
        alike = [s for s in bent if inputs.issuperset(s.term.inputs)]
        if joint and slot not in self.priors:
            self._swap(slot, [], simple)
            alike = [s for s in alike if s in self.priors] if slot in self.priors or len(alike) > 1 else []
        elif joint and len(alike) < 3:
            alike = []
        if alike:
            self._swap(slot, alike, simple)
        # Along one path, time and each state can mimic one another.
        if not joint and len(bent) > len(alike) and not any(s in self.joint for s in bent):
            self._swap(slot, others, simple)

    def _swap(self, slot: Slot, rivals: list[Slot], simple: Sequence[Slot]) -> None:
        before, evidence = self.priors, self.evidence
        self._set({s: prior for s, prior in before.items() if s not in rivals})
        self._reconsider(slot)
        if slot in self.priors and self.evidence > evidence - 0.1 * self.priors[slot].gain - 10:
            for other in [s for s in self.priors if s.output == slot.output and not is_joint(s.term)]:
                self._reconsider(other)
            self.grow([s for s in simple if s.output == slot.output])
        if self.evidence < evidence + 1e-3:
            self._set(before)

    def _net_gains(self, offered: Sequence[Slot]) -> dict[Slot, float]:
        """The terms whose gain plus log prior is positive, with the best first."""
        gains = {slot: self._best(slot)[0].gain for slot in offered if slot.term.size > 1}
        if singles := [slot for slot in offered if slot.term.size == 1]:
            gram, moment = self._given.of_each(np.array([slot.span.start for slot in singles]))
            _, each = scalar_gains(gram, moment, np.array([slot.largest for slot in singles]))
            gains.update(zip(singles, each.tolist(), strict=True))
        net_gains = {slot: float(f"{gains[slot] + slot.log_prior:.7g}") for slot in offered}  # ties stay ties
        return {
            slot: net_gains[slot]
            for slot in sorted(offered, key=lambda s: -net_gains[s])
            if net_gains[slot] > 0
        }

    def _reconsider(self, slot: Slot) -> None:
        if slot.required and not has_length_scales(slot.term):
            return
        prior, present_gain = self._best(slot)
        if not slot.required and prior.gain <= -slot.log_prior:
            if slot in self.priors:
                self._set({s: kept for s, kept in self.priors.items() if s is not slot})
        elif prior.gain > present_gain + _WORTH_RETUNING or is_joint(slot.term):
            self._set(self.priors | {slot: prior})

    def _best(self, slot: Slot) -> tuple[Prior, float]:
        """The best prior given the other kept terms, and the gain of the present one."""
        others = {other: prior for other, prior in self.priors.items() if other is not slot}
        given = _conditioning(self.equations, others) if slot in self.joint else self._given
        gram, moment = given.of_span(slot.span, ignoring=slot)
        present = self.priors.get(slot)
        if slot.required and self.ridge is not None:
            prior = fixed_shape(gram, moment, np.array([slot.size**2 / (self.ridge * self.equations.count)]))
        elif slot.required:
            prior = fixed_shape(gram, moment, slot.largest * VARIANCES)
        else:
            prior = best_prior(slot.term, gram, moment, slot.largest, present or slot.hint)
        if present is None or is_joint(slot.term):
            return prior, -np.inf
        return prior, gain_of(present.factor, gram, moment)

    def _set(self, priors: dict[Slot, Prior]) -> None:
        joint = {slot: prior for slot, prior in priors.items() if is_joint(slot.term)}
        if joint != self.joint:
            self.__dict__.pop("_given_joint", None)
        self.priors, self.joint = priors, joint
        self.__dict__.pop("_given", None)

    @cached_property
    def _given_joint(self) -> Conditioning:
        """Joint kernels are large and seldom change, so they are taken out first."""
        return _conditioning(self.equations, self.joint)

    @cached_property
    def _given(self) -> Conditioning:
        simple = {slot: prior for slot, prior in self.priors.items() if slot not in self.joint}
        return _conditioning(self._given_joint.remaining, simple)


def _conditioning(equations: NormalEquations, priors: dict[Slot, Prior]) -> Conditioning:
    return Conditioning(equations, {slot: (slot.span, prior.factor) for slot, prior in priors.items()})
