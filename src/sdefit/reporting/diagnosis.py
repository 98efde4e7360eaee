"""`diagnose`: whether to trust a model, in plain words."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from sdefit.compute.arrays import Seed
from sdefit.data.experiment import Experiment, as_experiments
from sdefit.estimators.fit import fit
from sdefit.model.learned import LearnedSDE
from sdefit.model.sde import SDE, check_model
from sdefit.reporting.accuracy import forecast_checks
from sdefit.reporting.checks import quick_checks
from sdefit.reporting.dynamics import Dynamics
from sdefit.reporting.findings import LEVELS, Basis, Diagnosis, Finding
from sdefit.reporting.overlap import fairest
from sdefit.reporting.pieces import hold_out
from sdefit.reporting.residuals import Residuals
from sdefit.reporting.trials import Trials

_KEPT_IN_A_REFIT = ("diffusion", "constraint", "kernel", "hidden", "time_dependent", "frame", "sampling")
_REFIT = (
    "Give runs that the fit has not seen, or pass refit=True (--refit on the command line) "
    "to fit again without a fifth of these and test on that."
)
_BASES: dict[Basis, Finding] = {
    "training": Finding(
        "held-out data",
        "note",
        "These runs, or part of each, are the training data, so the errors here flatter the model.",
        _REFIT,
    ),
    "unknown": Finding(
        "held-out data",
        "note",
        "These runs are too small, or too coarsely rounded, to tell whether they were in the training data.",
        "If they were, the errors here flatter the model.",
    ),
    "none": Finding(
        "held-out data",
        "note",
        "No runs were given, so forecasts, residuals and sampling were not checked.",
        "Give some, preferably ones that the fit has not seen.",
    ),
}


def diagnose(
    model: SDE, runs: Experiment | Iterable[Experiment] | None = None, *, refit: bool = False, rng: Seed = 0
) -> Diagnosis:
    """Check a model against data. Print the result.

    Parameters
    ----------
    runs : experiments, optional
        Best if the fit has not seen them. Training runs are recognised, and forecast only if there are
        no others. Without runs, only the model's own record is checked.
    refit : bool
        Whether to judge the forecasts of a second fit, which leaves out a fifth of `runs` to test on.
    """
    return examine(model, runs, refit, rng).diagnosis


@dataclass(frozen=True, eq=False)
class Examination:
    """A diagnosis of `dynamics` and its `residuals`. Its forecasts were those of `forecaster` on `tests`."""

    diagnosis: Diagnosis
    dynamics: Dynamics
    residuals: Residuals | None
    forecaster: Dynamics
    tests: list[Experiment]


def examine(
    model: SDE, runs: Experiment | Iterable[Experiment] | None, refit: bool, rng: Seed
) -> Examination:
    check_model(model)  # before the runs, in case the two were swapped
    given = [] if runs is None else as_experiments(runs)
    given = [run if run.label else replace(run, label=f"#{i + 1}") for i, run in enumerate(given)]
    forecaster = dynamics = Dynamics.of(model, given)
    residuals = Residuals.of(dynamics, given)
    findings, score = list(quick_checks(dynamics, given, residuals)), None
    basis: Basis
    if refit:
        if not (given and isinstance(model, LearnedSDE)):
            raise ValueError("refit needs a learned model and its training data; give both, or leave it out")
        training, tests = hold_out(given)
        forecaster, basis = Dynamics.of(fit(training, **_options(model)), tests), "held-out"
        sentence = (
            "The forecasts are those of a second fit, which did not see the data that they are tested on."
        )
        findings.append(Finding("held-out data", "note", sentence))
    else:
        tests, basis = fairest(model, given) if given else ([], "none")
        if basis != "held-out":
            findings.append(_BASES[basis])
        elif len(tests) < len(given):
            sentence = (
                f"Only the {len(tests):,} of {len(given):,} runs that are new to the model were forecast."
            )
            findings.append(Finding("held-out data", "note", sentence))
    if tests:
        trials = Trials.choose(forecaster, tests)
        score = forecaster.model.score(trials.pieces, rng=rng)
        findings[:0] = forecast_checks(forecaster, trials, score, basis)
    findings.sort(key=lambda finding: LEVELS.index(finding.level))
    return Examination(Diagnosis(tuple(findings), basis, score), dynamics, residuals, forecaster, tests)


def alarms(model: SDE, runs: list[Experiment]) -> list[Finding]:
    """What is wrong with a fresh fit, as far as that can be told without simulating."""
    dynamics = Dynamics.of(model, runs)
    findings = quick_checks(dynamics, runs, Residuals.of(dynamics, runs))
    return [finding for finding in findings if finding.alarming]


def _options(model: LearnedSDE) -> dict[str, Any]:
    """The choices that do not come from the data. Scales and ridges do, so they would leak the test."""
    record = model.record
    options = {name: record.settings[name] for name in _KEPT_IN_A_REFIT if name in record.settings}
    return options | {"method": "auto" if record.from_paths else record.method}
