"""Whether a model of the measured states leaves signs of hidden states or delays."""

from dataclasses import replace

import numpy as np
from scipy.special import chdtri

from sdefit.compute.arrays import Array
from sdefit.data.domain import TIME
from sdefit.estimators.paths.rows import PathRows
from sdefit.estimators.rounds import Outcome
from sdefit.estimators.settings import Settings
from sdefit.model.learned import LearnedSDE

_SPANS = (1, 4, 16, 64)  # steps of the past that are averaged
_STEPS = 12_000
_CHANCE, _LEAST_SHARE = 1e-3, 0.01  # of a false sign; and of an innovation's variance, for one to matter
_MOST_MEASURED = 6  # the search's work grows with the fifth power of the states
_SUBJECT = "search for hidden states"


def with_hidden_if_needed(
    paths: PathRows, plain: LearnedSDE, outcome: Outcome, settings: Settings
) -> LearnedSDE:
    """The `plain` model of the measured states, unless one with hidden states or delays is better."""
    count = None if settings.hidden == "auto" else settings.hidden
    if not (reason := "they were asked for" if count else _why_more(paths, plain, outcome, settings)):
        return noting(plain, _SUBJECT, "not needed, since nothing in the past foretells the innovations")
    if not count and plain.domain.n_states > _MOST_MEASURED:
        return noting(plain, _SUBJECT, f"left out for so many states, though {reason}; hidden= asks for it")
    from sdefit.estimators.hidden.fit import fit_hidden  # it loads Numba

    waves = [term for choice in outcome.choices for term in choice.priors if term.kind.is_periodic]
    better = fit_hidden(
        paths,
        noting(plain, _SUBJECT, f"made, since {reason}"),
        count,
        list(dict.fromkeys(waves)),
        settings,
        outcome.glitches,
    )
    return better or noting(plain, _SUBJECT, f"made in vain, since {reason}")


def _why_more(paths: PathRows, model: LearnedSDE, outcome: Outcome, settings: Settings) -> str | None:
    """The right Markov model leaves innovations that nothing in the past foretells."""
    domain = model.domain
    if (
        settings.time_dependent == "auto"
        and any(TIME in choice.inputs for choice in outcome.choices if choice.library.is_drift)
        and domain.varies[domain.controls].any()
    ):
        return "time may stand in for a slow answer to the controls"
    z, innovations = (part[:, :_STEPS] for part in paths.innovations(model))
    # Inputs are taken as each step begins, since a controller may answer to its noise later in it.
    read = np.flatnonzero(~np.isnan(innovations).all(0))
    y, innovations = domain.affine_design(z)[:, read[:-1] + 1], innovations[:, read[1:]]
    past = recent_means(np.vstack([np.nan_to_num(innovations), y[domain.controls]]))
    return (
        "the past foretells the innovations"
        if foretells(past, innovations, y) or paths.has_memory(model)
        else None
    )


def recent_means(series: Array) -> Array:
    """For each column of `series` (k, P), the means of a few spans of those before it."""
    sums, now = np.cumulative_sum(series, axis=1, include_initial=True), np.arange(series.shape[1])
    return np.vstack([(sums[:, now] - sums[:, np.maximum(now - span, 0)]) / span for span in _SPANS])


def foretells(causes: Array, targets: Array, known: Array) -> bool:
    """Whether `causes` (k, P) explain a clear share of some row of `targets`, beyond what `known` does."""
    for target in targets:
        read = ~np.isnan(target)
        columns = np.vstack([known, causes, target]).compress(read, axis=1)
        products, count = columns @ columns.T, int(read.sum())
        before, after = (
            products[-1, -1]
            - products[-1, :k] @ np.linalg.lstsq(products[:k, :k], products[:k, -1], rcond=1e-10)[0]
            for k in (len(known), len(columns) - 1)
        )
        freedom = count - len(columns)
        least = max(chdtri(len(causes), _CHANCE / len(targets)), len(causes) + _LEAST_SHARE * count)
        if freedom > len(causes) and (before - after) * freedom > least * after:
            return True
    return False


def noting(model: LearnedSDE, subject: str, decision: str) -> LearnedSDE:
    return replace(
        model, record=replace(model.record, decisions=model.record.decisions | {subject: decision})
    )
