"""The paper's estimator: estimate the density, then match the Fokker-Planck equation at points."""

from sdefit.fitting.strong.density import estimate_density
from sdefit.fitting.strong.fit import fit_strong
from sdefit.fitting.strong.options import StrongOptions

__all__ = ["StrongOptions", "estimate_density", "fit_strong"]
