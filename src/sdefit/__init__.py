"""Learn a controlled stochastic differential equation from paths or snapshots."""

from sdefit import systems
from sdefit.data.controls import Feedback, Sampled
from sdefit.data.experiment import Experiment, Names
from sdefit.data.reading import read, scan
from sdefit.data.shards import Shard
from sdefit.decisions.assessment import Assessment, Estimate, assess
from sdefit.decisions.measures import cvar, value_at_risk
from sdefit.decisions.planning import Plan, plan
from sdefit.fitting.fit import fit
from sdefit.fitting.strong.density import estimate_density
from sdefit.model.density import ForecastDensity, density_errors
from sdefit.model.learned import LearnedSDE, load
from sdefit.model.score import Score
from sdefit.model.sde import SDE, ExtrapolationWarning
from sdefit.model.stepping import DivergenceError

__all__ = [
    "SDE",
    "Assessment",
    "DivergenceError",
    "Estimate",
    "Experiment",
    "ExtrapolationWarning",
    "Feedback",
    "ForecastDensity",
    "LearnedSDE",
    "Names",
    "Plan",
    "Sampled",
    "Score",
    "Shard",
    "assess",
    "cvar",
    "density_errors",
    "estimate_density",
    "fit",
    "load",
    "plan",
    "read",
    "scan",
    "systems",
    "value_at_risk",
]
