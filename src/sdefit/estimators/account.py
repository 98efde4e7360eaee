"""Putting what the search chose into a model's record."""

from dataclasses import replace
from typing import Any

import numpy as np

from sdefit.compute.arrays import Array
from sdefit.data.experiment import Names
from sdefit.estimators.rounds import Outcome
from sdefit.estimators.settings import Settings
from sdefit.estimators.sources import Rows
from sdefit.model.learned import LearnedSDE
from sdefit.regression.selection import Choice


def with_record(outcome: Outcome, rows: Rows, settings: Settings, n_experiments: int) -> LearnedSDE:
    record = replace(
        outcome.model.record,
        method=rows.method,
        diffusion=_structure_in_use(outcome.choices, settings),
        constraint=settings.constraint,
        n_experiments=n_experiments,
        n_observations=rows.count,
        settings=_settings_in_use(outcome, rows, settings),
        terms=terms_in_words(outcome.choices, outcome.model),
        sensor_noise=outcome.model.sensor_noise.tolist() if rows.paths else [],
        decisions=outcome.decisions,
    )
    return replace(outcome.model, record=record)


def terms_in_words(choices: list[Choice], model: LearnedSDE) -> dict[str, list[str]]:
    return {
        _output_name(choice.library.pattern, model.names): [
            term.describe(prior.rates, model.domain, model.names.inputs)
            for term, prior in choice.priors.items()
        ]
        for choice in choices
        if choice.priors
    }


def _output_name(pattern: Array, names: Names) -> str:
    if pattern.ndim == 1:
        return f"drift of {names.state[pattern.argmax()]}"
    states = [name for name, row in zip(names.state, pattern, strict=True) if row.any()]
    return f"{'diffusion of' if pattern.trace() else 'noise shared by'} {' and '.join(states)}"


def _structure_in_use(choices: list[Choice], settings: Settings) -> str:
    """The simplest description of the diffusion, unless the user named one."""
    kept = [choice for choice in choices if not choice.library.is_drift and choice.priors]
    if settings.diffusion != "auto":
        return settings.diffusion
    if not any(choice.inputs for choice in kept):
        return "constant"
    if any(not choice.library.pattern.trace() for choice in kept):
        return "full"
    return "scalar" if len(kept) == 1 else "diagonal"


def _settings_in_use(outcome: Outcome, rows: Rows, settings: Settings) -> dict[str, Any]:
    """Each input's shortest length scale in any kernel, and the weakest ridge on one."""
    model, rates = outcome.model, outcome.finest_rates
    scales = np.divide(model.domain.scale, rates, out=np.full(len(rates), np.inf), where=rates > 0)
    ridges = [
        rows.typical_size(library.pattern) ** 2 / (prior.variance * outcome.n_rows)
        for library, _, prior in outcome.kernels
        if prior.variance > 0
    ]
    return {
        "hidden": settings.hidden,
        "time_dependent": settings.time_dependent,
        "diffusion": settings.diffusion,
        "constraint": settings.constraint,
        "kernel": settings.kernel,
        "length_scales": scales.tolist(),
        "ridge": float(settings.ridge) if settings.ridge else min(ridges, default=None),
        "centres": max((term.size for _, term, _ in outcome.kernels), default=None),
        "floor": model.floor.tolist(),
    }
