"""The demonstration: learn a steered vehicle, and forecast it under steering that it has not seen."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from sdefit.compute.files import replacing
from sdefit.compute.progress import announce
from sdefit.data.experiment import Experiment, Names
from sdefit.estimators.fit import fit
from sdefit.model.learned import LearnedSDE
from sdefit.reporting.axes import DATA, FAINT, FAMILY
from sdefit.reporting.findings import Diagnosis
from sdefit.reporting.panels import house_style
from sdefit.systems import CONTROLLED_DUBINS, arc

_NAMES = Names("t", ("x", "y"), ("heading",))
_UNSEEN = (0.85, 0.15, -0.6)
_PATHS, _TIMES = 400, 51
_DRAWN = 12


def demonstrate(picture: Path, report: Path) -> tuple[LearnedSDE, Diagnosis]:
    announce("simulating the vehicle")
    rng = np.random.default_rng(0)
    training = [_drive(amplitude, rng) for amplitude in np.linspace(-1.2, 1.2, CONTROLLED_DUBINS.n_controls)]
    tests = [_drive(amplitude, rng) for amplitude in _UNSEEN]
    model = fit(training)
    announce("drawing the paths")
    with house_style(), replacing(picture) as scratch:
        _figure(model, training, tests).savefig(scratch, dpi=130)
    return model, model.report(tests, report)


def _drive(amplitude: float, rng: np.random.Generator) -> Experiment:
    run = CONTROLLED_DUBINS.experiment(arc(amplitude), n_paths=_PATHS, n_times=_TIMES, rng=rng)
    return Experiment(run.times, run.states, run.control, _NAMES, f"heading = {amplitude:.2f} sin(πt/10)")


def _figure(model: LearnedSDE, training: list[Experiment], tests: list[Experiment]) -> Figure:
    figure = Figure((10.5, 4.4), layout="constrained")
    left, *compared = figure.subplots(1, 3, sharex=True, sharey=True)
    for run in training:
        left.plot(*run.states[:2].T, color=FAINT, lw=0.6, alpha=0.8)
    for test, colour in zip(tests, FAMILY, strict=True):
        forecast = model.simulate(test.states[:, 0], test.times, control=test.control, rng=1)
        for ax, run in zip(compared, (test, forecast), strict=True):
            ax.plot(*run.states[:_DRAWN].T, color=colour, lw=0.7, alpha=0.6)
            ax.plot(*run.states[:, -1].T, ".", color=colour, ms=3, mew=0, alpha=0.6)
            ax.plot(*test.states.mean(0).T, "--", color=DATA, lw=1.1)
    compared[1].legend(compared[1].lines[-1:], ["true mean path"], loc="lower left", frameon=False)
    titles = (
        f"Training: {len(training)} controls",
        "Unseen controls: true paths",
        "Unseen controls: learned paths",
    )
    for ax, title in zip((left, *compared), titles, strict=True):
        ax.set_title(title, loc="left", fontweight="bold")
        ax.set_xlabel(_NAMES.state[0])
    left.set_ylabel(_NAMES.state[1])
    return figure
