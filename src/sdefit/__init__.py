"""Learn a controlled stochastic differential equation from paths or snapshots."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from sdefit import systems
from sdefit.data.controls import Feedback, Sampled
from sdefit.data.experiment import Experiment, Names
from sdefit.data.reading import read, scan
from sdefit.data.shards import Shard
from sdefit.decisions.assessment import Assessment, assess
from sdefit.decisions.measures import Estimate, cvar, value_at_risk
from sdefit.decisions.planning import Plan, plan
from sdefit.decisions.suggestion import Suggestion, suggest
from sdefit.estimators.fit import fit
from sdefit.estimators.strong.density import estimate_density
from sdefit.model.density import ForecastDensity, density_errors
from sdefit.model.hidden import load
from sdefit.model.intervals import Interval
from sdefit.model.learned import LearnedSDE
from sdefit.model.live import LiveFilter
from sdefit.model.score import Score
from sdefit.model.sde import SDE, ExtrapolationWarning
from sdefit.model.states import StateEstimate
from sdefit.model.stepping import DivergenceError
from sdefit.reporting.diagnosis import diagnose
from sdefit.reporting.findings import Diagnosis, Finding
from sdefit.reporting.pieces import hold_out

__all__ = [
    "SDE",
    "Assessment",
    "Diagnosis",
    "DivergenceError",
    "Estimate",
    "Experiment",
    "ExtrapolationWarning",
    "Feedback",
    "Finding",
    "ForecastDensity",
    "Interval",
    "LearnedSDE",
    "LiveFilter",
    "Names",
    "Plan",
    "Sampled",
    "Score",
    "Shard",
    "StateEstimate",
    "Suggestion",
    "assess",
    "cvar",
    "density_errors",
    "diagnose",
    "estimate_density",
    "fit",
    "hold_out",
    "load",
    "plan",
    "read",
    "scan",
    "suggest",
    "systems",
    "value_at_risk",
]

if TYPE_CHECKING:
    from sdefit import plots as plots
else:

    def __getattr__(name: str) -> ModuleType:
        if name == "plots":  # it loads Matplotlib
            return importlib.import_module("sdefit.plots")
        raise AttributeError(f"module 'sdefit' has no attribute {name!r}")
