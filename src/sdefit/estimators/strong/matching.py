"""One Fokker-Planck matching problem: its points, and the unknowns and solution for given hyperparameters."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from sdefit.compute.arrays import Array
from sdefit.compute.parallel import Executor, map_blocks
from sdefit.data.domain import TIME
from sdefit.data.experiment import Experiment
from sdefit.data.survey import survey
from sdefit.estimators.settings import Settings
from sdefit.estimators.strong.frame import Clouds
from sdefit.estimators.strong.options import StrongOptions
from sdefit.estimators.strong.points import Points, Sites
from sdefit.estimators.strong.smoothing import Bandwidths
from sdefit.model.learned import LearnedSDE
from sdefit.model.record import Record
from sdefit.regression.equations import NormalEquations
from sdefit.regression.layout import Layout, Output, entry_patterns
from sdefit.regression.solve import constrain_softly, solve_ridge
from sdefit.terms.basis import Basis
from sdefit.terms.kernels import NystromFeatures
from sdefit.terms.polynomials import CONSTANT, Monomial
from sdefit.terms.radial import KERNELS

_POINTS, _FEWEST_PER_EXPERIMENT = 16_000, 50
_SAMPLE = 2500  # points that may become centres, and at which the diffusion is constrained
_CENTRES, _TOLERANCE = 200, 1e-6
_CENTRES_IN_ALL, _OBSERVATIONS_PER_CENTRE = (400, 900), 50  # over all functions: more as the data grow
_LINEAR_PRIOR = 10.0  # how much larger than a kernel term the constant and linear terms may be
_FLOOR = 1e-6  # of the diffusion that would fill a cloud's width over the experiment


@dataclass(frozen=True)
class Candidate:
    """A complete choice of hyperparameters. Length scales are in the data's units."""

    bandwidths: Bandwidths
    length_scales: tuple[float, ...]
    diffusion: str
    ridge: float


@dataclass(frozen=True, eq=False)
class Unknowns:
    """A layout, and the factor for which the penalty is `λ ‖v‖²` where the weights are `prior @ v`."""

    layout: Layout
    prior: Array
    kernel: NystromFeatures

    def reduced(self, equations: NormalEquations) -> NormalEquations:
        """The equations for `v`. The prior has one block for each output, which saves most of the work."""

        def reduce(rows: Array) -> Array:
            return np.concatenate([self.prior[span, span].T @ rows[span] for span in self.layout.spans])

        return NormalEquations(reduce(reduce(equations.gram).T), reduce(equations.moment), equations.count)


class Matching:
    """What stays the same while hyperparameters vary: the clouds, and where their points are.

    Priors and floors are in the units of a typical cloud's `width` (n,) and a typical `duration`.
    """

    def __init__(
        self, runs: list[Experiment], settings: Settings, options: StrongOptions, executor: Executor | None
    ) -> None:
        self.runs, self.settings, self.executor, self.moving = runs, settings, executor, options.moving
        self.clouds = [Clouds.of(run, moving=self.moving, name=f"runs[{i}]") for i, run in enumerate(runs)]
        self.observations = sum(int(clouds.sizes.sum()) for clouds in self.clouds)
        self.domain, self.support = survey(runs)
        self.count = int(options.points or max(_POINTS, _FEWEST_PER_EXPERIMENT * len(runs)))
        if self.count < len(runs):
            raise ValueError(
                f"points must be at least {len(runs)}, one for each experiment, not {self.count}"
            )
        self.sampling = options.sampling or "near"
        shares = np.cumsum([0, *(len(clouds.times) - 1 for clouds in self.clouds)])
        counts = 1 + np.diff(shares * (self.count - len(runs)) // shares[-1])
        self.sites = [
            Sites.draw(clouds, int(count), self.sampling, self.domain, seed)
            for seed, (clouds, count) in enumerate(zip(self.clouds, counts, strict=True))
        ]
        self.inside = [(self.domain.clip(sites.z) == sites.z).all(0) for sites in self.sites]
        z = np.hstack([sites.z[:, inside] for sites, inside in zip(self.sites, self.inside, strict=True)])
        self.sample = np.random.default_rng(0).permutation(z, axis=1)[:, :_SAMPLE]
        self.duration = float(np.mean([np.ptp(clouds.times) for clouds in self.clouds])) / 4
        self.width = np.exp(np.mean([np.log(clouds.widths).mean(0) for clouds in self.clouds], 0))

    def points(self, bandwidths: Bandwidths) -> list[Points]:
        """Each experiment's points, without the few that fall well outside the data."""
        found = map_blocks(lambda sites: sites.points(bandwidths), self.sites)
        parts = [points[inside] for points, inside in zip(found, self.inside, strict=True)]
        if not self.moving:
            return parts
        factor = self.duration / density_level(parts)
        return [points.weighted(factor) for points in parts]

    def unknowns(self, length_scales: tuple[float, ...], diffusion: str) -> Unknowns:
        domain, n = self.domain, self.domain.n_states
        patterns = [np.eye(n)] if diffusion == "scalar" else entry_patterns(n, full=diffusion != "diagonal")
        basis, term = self._basis(length_scales, n + (diffusion != "constant") * len(patterns))
        linear, centres = np.split(np.arange(basis.size), [-term.size])
        outputs, priors = [], []

        def add(pattern: Array, size: float, monomials: Array, *, kernel: bool) -> None:
            if not self.moving:  # as published
                size, monomials = 1.0, monomials[: 0 if kernel else 1]
            outputs.append(Output(pattern, np.r_[monomials, centres] if kernel else monomials))
            priors.append(size * _LINEAR_PRIOR * np.eye(len(monomials)))
            if kernel:
                priors.append(size * term.whitening)

        for direction, scale in zip(np.eye(n), domain.scale[domain.states], strict=True):
            add(direction, scale / self.duration, linear, kernel=True)
        for pattern in patterns:
            size = self.width @ pattern @ self.width / pattern.sum() / self.duration
            add(pattern, size, linear[:1], kernel=diffusion != "constant")
        noise = basis.without_unused(np.arange(basis.size) == 0)[0] if diffusion == "constant" else basis
        return Unknowns(Layout(basis, noise, tuple(outputs)), block_diag(*priors), term)

    def _basis(self, length_scales: tuple[float, ...], functions: int) -> tuple[Basis, NystromFeatures]:
        domain, kernel, pinned = self.domain, KERNELS[self.settings.kernel], self.settings.centres
        rates = domain.varies * domain.scale / length_scales
        in_all = int(np.clip(self.observations // _OBSERVATIONS_PER_CENTRE, *_CENTRES_IN_ALL))
        limit = pinned or max(min(_CENTRES, in_all // functions), 4)
        points, tolerance = domain.standardise(self.sample).T, 1e-10 if pinned else _TOLERANCE
        term = NystromFeatures.covering(kernel, points, rates, limit, tolerance)
        linear = [Monomial((i,)) for i in range(domain.size) if domain.varies[i] and i != TIME]
        return Basis.of([CONSTANT, *linear, term], domain, kernel), term

    def floor(self, diffusion: str) -> Array:
        pinned = self.settings.per_state("floor", self.runs[0].names)
        if diffusion == "scalar":
            least = _FLOOR * self.width.min() ** 2 / self.duration if pinned is None else pinned.max()
            return np.full(len(self.width), least)
        return _FLOOR * self.width**2 / self.duration if pinned is None else pinned

    def solve_softly(self, candidate: Candidate, unknowns: Unknowns, equations: NormalEquations) -> Array:
        """The weights that minimise Eq. 291."""
        posterior = solve_ridge(equations, unknowns.prior / np.sqrt(equations.count * candidate.ridge))
        where = self.sample[:, :1] if candidate.diffusion == "constant" else self.sample
        return constrain_softly(posterior, unknowns.layout, where, self.floor(candidate.diffusion))

    def model(self, candidate: Candidate, unknowns: Unknowns, weights: Array) -> LearnedSDE:
        # Neighbouring rows share their noise, so the ridge's posterior would overstate what is known.
        factor, layout = np.empty((len(weights), 0)), unknowns.layout
        return LearnedSDE(
            names=self.runs[0].names,
            drift_field=layout.drift_field(weights, factor, self.support),
            diffusion_field=layout.diffusion_field(weights, factor),
            floor=self.floor(candidate.diffusion),
            support=self.support,
            record=self._record(candidate, unknowns.kernel),
        )

    def _record(self, candidate: Candidate, term: NystromFeatures) -> Record:
        names = self.runs[0].names
        settings: dict[str, Any] = {
            "diffusion": candidate.diffusion,
            "constraint": self.settings.constraint,
            "kernel": self.settings.kernel,
            "length_scales": list(candidate.length_scales),
            "ridge": candidate.ridge,
            "centres": term.size,
            "floor": self.floor(candidate.diffusion).tolist(),
            "frame": "moving" if self.moving else "fixed",
            **vars(candidate.bandwidths),
            "points": self.count,
            "sampling": self.sampling,
        }
        used = [names.inputs[i] for i in term.inputs]
        kernel = [f"kernel in ({', '.join(used)})"] if used else []
        terms = {
            "drift": ["linear", *kernel] if self.moving else kernel or ["constant"],
            "diffusion": kernel if kernel and candidate.diffusion != "constant" else ["constant"],
        }
        constraint = self.settings.constraint
        return Record(
            "strong", candidate.diffusion, constraint, len(self.runs), self.observations, settings, terms
        )


def density_level(points: list[Points]) -> float:
    """The root mean square of the weighted density."""
    return float(np.sqrt(np.mean(np.concatenate([part.density.value for part in points]) ** 2)))
