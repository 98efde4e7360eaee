"""Learn a controlled stochastic differential equation from paths or snapshots."""

from sdefit.data.controls import Feedback, Sampled
from sdefit.data.experiment import Experiment, Names
from sdefit.model.learned import LearnedSDE, load
from sdefit.model.score import Score
from sdefit.model.sde import SDE, ExtrapolationWarning
from sdefit.model.stepping import DivergenceError

__all__ = [
    "SDE",
    "DivergenceError",
    "Experiment",
    "ExtrapolationWarning",
    "Feedback",
    "LearnedSDE",
    "Names",
    "Sampled",
    "Score",
    "load",
]
