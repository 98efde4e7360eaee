"""How far a model's forecasts are from the truth's. Both share their noise, so the truth scores zero."""

from dataclasses import dataclass

import numpy as np

import sdefit
from sdefit.model.distance import law_distance

TAILS = (0.5, 0.2, 0.05, 0.02)
STEPS = 100


@dataclass(frozen=True)
class Errors:
    """`law`, `l2` and `sup` are over all the controls; the others have a row for each."""

    law: float
    l2: float
    sup: float
    final_l2: np.ndarray
    cvar: np.ndarray


class Judge:
    """The true system's forecasts under some controls, kept to compare many models with."""

    def __init__(self, system, controls, *, n_paths, n_times):
        self.system, self.controls = system, controls
        self.start, self.times = system.initial(n_paths, rng=101), system.times(n_times)
        self.truths = [sdefit.ForecastDensity(run) for run in self.forecasts(system.sde)]

    def forecasts(self, model):
        step = self.system.horizon / STEPS
        return [
            model.simulate(self.start, self.times, control=control, step=step, rng=102, warn=False)
            for control in self.controls
        ]

    def errors(self, model):
        runs = self.forecasts(model)
        pairs = list(zip(runs, self.truths, strict=True))
        l2, sup = sdefit.density_errors([sdefit.ForecastDensity(run) for run in runs], self.truths)
        return Errors(
            law=np.mean([law_distance(true.forecast.samples[1:], run.samples[1:]) for run, true in pairs]),
            l2=l2,
            sup=sup,
            final_l2=np.array([sdefit.density_errors(_last(run), true).sup for run, true in pairs]),
            cvar=np.array([_cvar_errors(run.samples[-1], true.forecast.samples[-1]) for run, true in pairs]),
        )


def _last(run):
    return sdefit.ForecastDensity(sdefit.Experiment.from_paths(run.times[[0, -1]], run.states[:, [0, -1]]))


def _cvar_errors(ours, true):
    """For each of `TAILS`. Theorem 4.6 asks for a bounded loss: this one grows with the last state."""
    losses = [np.tanh((x[:, -1] - true[:, -1].mean()) / (3 * true[:, -1].std())) for x in (ours, true)]
    return [abs(sdefit.cvar(losses[0], tail=tail) - sdefit.cvar(losses[1], tail=tail)) for tail in TAILS]


def slope(x, y):
    """The least-squares slope of log y against log x, and its standard error."""
    (value, _), covariance = np.polyfit(np.log(x), np.log(y), 1, cov=True)
    return value, np.sqrt(covariance[0, 0])


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)
