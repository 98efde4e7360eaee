"""`fit_strong`: estimate each experiment's density, then match the Fokker-Planck equation at points."""

import math
import warnings
from dataclasses import replace
from functools import partial

from sdefit.compute.parallel import Executor, serial_blas
from sdefit.compute.progress import announce
from sdefit.data.experiment import Experiment
from sdefit.estimators.hard.fit import harden
from sdefit.estimators.settings import Settings
from sdefit.estimators.strong.bandwidths import choose_bandwidths
from sdefit.estimators.strong.matching import Candidate, Matching
from sdefit.estimators.strong.options import StrongOptions
from sdefit.estimators.strong.points import Points
from sdefit.estimators.strong.rows import strong_equations
from sdefit.estimators.strong.selection import Search
from sdefit.estimators.strong.trials import Trials
from sdefit.model.learned import LearnedSDE
from sdefit.regression.equations import NormalEquations
from sdefit.regression.layout import Layout

_MISSES_THE_CLOUD = 1.0  # law distance


def fit_strong(
    runs: list[Experiment], settings: Settings, options: StrongOptions, *, executor: Executor | None = None
) -> LearnedSDE:
    """The paper's estimator. With all of `record.settings` pinned, there is no search."""
    if settings.sensor_noise is not None:
        raise ValueError('method="strong" does not model sensor_noise; leave it out, or use method="auto"')
    scales = settings.scales_for(runs[0].names)
    with serial_blas():
        announce("estimating densities")
        matching = Matching(runs, settings, options, executor)
        bandwidths = choose_bandwidths(matching.clouds, options)
        if scales is not None and settings.ridge and settings.diffusion != "auto" and options.bandwidth:
            candidate = Candidate(
                bandwidths, tuple(scales.tolist()), settings.diffusion, float(settings.ridge)
            )
            return _solve(matching, candidate, matching.points(bandwidths))
        trials = Trials(matching)
        search = Search(trials, options, bandwidths)
        # The search judged fits to part of the data, so the fit to all of it is checked too.
        checked = []
        for candidate in search.ranking():
            model = _solve(matching, candidate, trials.points(candidate.bandwidths))
            checked.append((trials.training_error(model), model))
            if checked[-1][0] < min(2 * search.errors[candidate], _MISSES_THE_CLOUD):
                break
    error, model = min(checked, key=lambda pair: pair[0])
    if not math.isfinite(error):
        raise ValueError(
            'every model that method="strong" found diverges on the training experiments; '
            'pin fewer hyperparameters, or use method="auto"'
        )
    if error > _MISSES_THE_CLOUD:
        warnings.warn(
            f"the best strong-form fit misses its own training data by {error:.2g} standard deviations; "
            'method="auto" is more reliable',
            stacklevel=4,
        )
    return model


def _solve(matching: Matching, candidate: Candidate, points: list[Points]) -> LearnedSDE:
    announce("matching the Fokker-Planck equation")
    equations_for = partial(strong_equations, points=points, executor=matching.executor)
    unknowns = matching.unknowns(candidate.length_scales, candidate.diffusion)
    weights = matching.solve_softly(candidate, unknowns, equations_for(unknowns.layout))
    model = matching.model(candidate, unknowns, weights)
    if matching.settings.constraint == "soft":
        return model

    def over_ridge(layout: Layout) -> NormalEquations:
        found = equations_for(layout)
        penalty = found.count * candidate.ridge
        return replace(found, gram=found.gram / penalty, moment=found.moment / penalty)

    drift = replace(unknowns.layout, outputs=unknowns.layout.outputs[: model.domain.n_states])
    prior = unknowns.prior[: drift.size, : drift.size]
    return harden(model, drift, prior, over_ridge, matching.settings.centres, uncertain=False)
